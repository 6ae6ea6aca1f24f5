"""What the benchmarks share: their arguments, and running a case beside the peer's."""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
GPUSIM = HERE.parent / "tests" / "gpusim" / "gpusim"


def parse_arguments(description, **own):
    """Every benchmark takes the same flags, so `make bench` can give all of them to each."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peer-python", help="an interpreter with dask-cuda; else it is left out")
    parser.add_argument("--ray-python", help="an interpreter with Ray; else it is left out")
    parser.add_argument("--daft-python", help="an interpreter with Daft; else it is left out")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="once and small, to check that it runs")
    parser.add_argument("--real-gpus", type=int, metavar="N", help="use this host's N GPUs")
    parser.add_argument("--library", choices=["numba", "cupy"], help="whose arrays are spilled")
    parser.add_argument("--mebibytes", type=int, help="the size of each array that is spilled")
    parser.add_argument("--only", default="", help="run the sections whose titles contain this")
    for name, settings in own.items():
        parser.add_argument(f"--{name}", **settings)
    arguments, _ = parser.parse_known_args()
    arguments.repeat = 1 if arguments.tiny else arguments.repeat
    return arguments


IS_TINY = "--tiny" in sys.argv


def sized(full, tiny):
    return tiny if IS_TINY else full


def python_for(tool, arguments):
    """None for a peer whose interpreter was not given."""
    given = {"dask-cuda": arguments.peer_python, "Ray": arguments.ray_python}
    python = {**given, "Daft": arguments.daft_python}.get(tool, sys.executable)
    return python and Path(python).absolute()


def environment(machine=None, *simulator_flags):
    env = dict(os.environ)
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    if machine:
        command = [sys.executable, GPUSIM, "env", machine, "--json", *simulator_flags]
        env.update(json.loads(subprocess.check_output(command)))
    return env


def private_environment(home):
    """For Ray and Daft, which then stay on loopback, and neither report nor look anything up."""
    # Without this file it asks the clouds' metadata services where it is, even with reports off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    ray = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    quiet = {"DO_NOT_TRACK": "1", "DAFT_ANALYTICS_ENABLED": "0", "DAFT_PROGRESS_BAR": "0"}
    return {**environment(), **ray, **quiet, "HOME": str(home), "AWS_EC2_METADATA_DISABLED": "true"}


def contender(script, python, case, env):
    """What `medians` calls for one measurement, or None if there is no interpreter for it."""
    return python and functools.partial(_run_case, script, python, case, env)


def _run_case(script, python, case, env):
    case = {**case, "tiny": IS_TINY, "launched_at": time.time()}
    command = [python, HERE / script, json.dumps(case)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    if done.returncode:
        sys.exit(f"{case} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def medians(contenders, repeat, warm_up=True):
    """Each contender's figures. They take turns, after one run each to warm the caches."""
    contenders = {name: measure for name, measure in contenders.items() if measure}
    runs = {name: [] for name in contenders}
    for turn in range(IS_TINY or not warm_up, repeat + 1):
        for name, measure in contenders.items():
            figures = measure()
            if turn:
                runs[name].append(figures)
    return {
        name: {key: statistics.median(run[key] for run in own) for key in own[0]}
        for name, own in runs.items()
    }


def print_table(title, figures, units, higher_is_better=()):
    """The first contender is the baseline for the ratios."""
    baseline = next(iter(figures.values()))
    print(f"\n{title}")
    for name, own in figures.items():
        cells = []
        for key, value in own.items():
            over, under = (value, baseline[key])[:: 1 if key in higher_is_better else -1]
            ratio = over / under if under else float("nan")
            digits = 2 if value < 100 else 0
            cells.append(f"{key} {value:7.{digits}f} {units[key]} ({ratio:5.2f}x)")
        print(f"  {name:38}{'   '.join(cells)}", flush=True)


SWITCHES = "keep_freed_memory", "same_host_transfers", "shuffle_in_memory"
SIDES = sized(("LocalCluster", "dask-rig"), ("dask-rig",))
BESIDE_LOCAL_CLUSTER = {
    "without": {"nargs": "+", "choices": SWITCHES, "default": (), "help": "also with each off"},
    "sides": {"nargs": "+", "default": SIDES, "help": "run only these"},
}


def compare_with_local_cluster(title, script, names, arguments, **details):
    """`--only` picks some of the programs that `names` lists, with commas between them."""
    names = [name for name in names if not arguments.only or name in arguments.only.split(",")]
    if not names:
        return

    def side(tool, **options):
        case = {"tool": tool, "options": options, "only": names, **details}
        env = {**environment(), "CUDA_VISIBLE_DEVICES": ""}
        return contender(script, sys.executable, case, env)

    sides = {tool: side(tool) for tool in arguments.sides}
    sides |= {f"no {switch}": side("dask-rig", **{switch: False}) for switch in arguments.without}
    figures = medians(sides, arguments.repeat, warm_up=False)
    peer = next(iter(figures.values()))

    def row(label, cell):
        print(f"{label:10}" + "".join(f"{cell(own):>24}" for own in figures.values()))

    def speed_up(own, among):
        return statistics.geometric_mean(peer[name] / own[name] for name in among)

    print(f"\n{title}, on two workers of one thread. Medians of {arguments.repeat}.")
    print(f"{'':10}" + "".join(f"{name:>24}" for name in figures))
    for own in figures.values():
        own["total"] = sum(own[name] for name in names)
    for key in (*names, "total", "cpu"):
        row(key, lambda own, key=key: f"{own[key]:.2f} s ({speed_up(own, [key]):.2f}x)")
    row("mean", lambda own: f"{speed_up(own, names):.2f}x")
    for key in filter(peer.__contains__, ("peak", "rest")):
        row(key, lambda own, key=key: f"{own[key]:.0f} MiB ({own[key] / peer[key]:.2f} of it)")
