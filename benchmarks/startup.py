"""Start-up, restart and memory, beside dask-cuda and LocalCluster."""

import functools
import subprocess
import sys
import time

from harness import contender, environment, medians, parse_arguments, print_table, python_for, sized

UNITS = {"start": "s", "restart": "s", "memory": "MiB"}
NO_DASHBOARD = {"dashboard_address": None}


def help_seconds(with_rig):
    """`dask --help`, with our entry point and with it filtered out."""
    program = (
        "import importlib_metadata as m, sys; every = m.entry_points\n"
        f"m.entry_points = lambda **k: [e for e in every(**k) if {with_rig} or e.name != 'rig']\n"
        "sys.argv = ['dask', '--help']; from dask.__main__ import main; main()"
    )
    started = time.perf_counter()
    shown = subprocess.check_output([sys.executable, "-c", program], env=environment(), text=True)
    assert ("  rig " in shown) == with_rig
    return {"start": time.perf_counter() - started}


def main():
    arguments = parse_arguments(__doc__)
    gpus = arguments.real_gpus or sized(8, 2)
    gpu_env = environment(None if arguments.real_gpus else sized("eight", "two"))
    cpu_env = {**environment(), "CUDA_VISIBLE_DEVICES": ""}

    def on_gpus(tool, options, **case):
        case = {"tool": tool, "workers": gpus, "options": options, **case}
        return contender("startup_case.py", python_for(tool, arguments), case, gpu_env)

    def on_cpus(tool, count):
        options = {"n_workers": count, "threads_per_worker": 1, **NO_DASHBOARD}
        case = {"tool": tool, "workers": count, "options": options}
        return contender("startup_case.py", sys.executable, case, cpu_env)

    def beside_peer(options, **case):
        return {
            "dask-cuda": on_gpus("dask-cuda", options, **case),
            "dask-rig": on_gpus("dask-rig", options, **case),
            "dask-rig, distributed imported first": on_gpus(
                "dask-rig", options, distributed_first=True, **case
            ),
        }

    where = f"{gpus} {'real' if arguments.real_gpus else 'simulated'} GPUs"
    sections = {
        f"Plain, {where}": beside_peer(NO_DASHBOARD, restart=True),
        f"With torch pre-imported, {where}": beside_peer({**NO_DASHBOARD, "pre_import": "torch"}),
        f"With the dashboard, {where}": beside_peer({"dashboard_address": "127.0.0.1:0"}),
        "Many CPU workers": {
            f"{n} workers": on_cpus("dask-rig-cpu", n) for n in sized((8, 80), (2,))
        },
        "4 CPU workers": {
            "LocalCluster": on_cpus("local", 4),
            "dask-rig": on_cpus("dask-rig-cpu", 4),
        },
        "dask --help": {
            "without dask-rig": functools.partial(help_seconds, False),
            "with dask-rig": functools.partial(help_seconds, True),
        },
    }
    print(f"Medians of {arguments.repeat}. Ratios are to each first row; higher is better.")
    for title, contenders in sections.items():
        if arguments.only.lower() in title.lower():
            print_table(title, medians(contenders, arguments.repeat), UNITS)


if __name__ == "__main__":
    main()
