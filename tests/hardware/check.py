"""Check dask-rig on this host's GPU within ten minutes, and write one report.

It runs from the source tree with the wheels from pack.py, installs nothing, and needs no
network once they are there. The exit status is 1 if anything failed or ran out of time.
"""

import argparse
import collections
import contextlib
import importlib.metadata
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from pack import ROOT, THIS_PYTHON, folder_for, pack

SECONDS = 570
SIMULATORS = [ROOT / "tests/gpusim/gpusim", ROOT / "tests/gpusim-runtime/gpusim-runtime"]
# The host's GPU libraries are tied to their own versions of these.
HOSTS_OWN = ("cuda_bindings", "cuda_core", "cuda_pathfinder", "pandas")
LIBRARIES = re.compile(r"(torch|cupy.*|numba.*|jax|rmm.*|cudf.*|numpy|cuda-bindings)$")
OUTCOME = re.compile(
    r"^tests/gpu/\w+\.py::(\S.*?) (PASSED|FAILED|ERROR|SKIPPED)(?: \((.*)\))?", re.M
)


def unpack(scratch):
    """The folders for dask-rig's needs, and for dask-cuda, which the drop-in would hide."""
    installed = {each.name.replace("-", "_") for each in importlib.metadata.distributions()}
    site, peer = scratch / "site", scratch / "peer"
    for wheel in folder_for(THIS_PYTHON).glob("*.whl"):
        name = wheel.name.partition("-")[0]
        if not (name in HOSTS_OWN and name in installed):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(peer if name.startswith(("dask_cuda", "rapids")) else site)
    return site, peer


def run(command, paths, seconds):
    """Its exit status, which is None if its time ran out, and its output."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
    env.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", COLUMNS="160")
    with tempfile.TemporaryFile("w+") as log:
        output = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, **output)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(1, seconds))
            status = process.poll()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return status, log.read()


def fenced(text):
    return f"````text\n{text.strip()}\n````"


def table_of_tests(output):
    """From pytest's running output, so that it is there even if the run was cut short."""
    rows = OUTCOME.findall(output)
    counts = collections.Counter(outcome.lower() for _, outcome, _ in rows)
    lines = [", ".join(f"{n} {outcome}" for outcome, n in counts.items()) or "None ran", ""]
    lines += ["| Test | Outcome | Why |", "| --- | --- | --- |"]
    lines += [f"| `{name}` | {outcome.lower()} | {why} |" for name, outcome, why in rows]
    failures = re.search(r"^=+ (FAILURES|ERRORS) =+$", output, re.M)
    details = output[failures.start() :] if failures else "" if rows else output
    return "\n".join(lines + (["", fenced(details[:60_000])] if details else []))


def describe_host(probed, is_simulated):
    try:
        gpus = [
            f"{gpu['name']} ({gpu.get('memory', 0) / 2**30:.0f} GiB)"
            for gpu in json.loads(probed)["gpus"]
        ]
    except (ValueError, KeyError):
        gpus = []
    if not gpus:
        sys.exit(f"{probed}\nno GPU was found; `make hardware-rehearsal` uses the simulator")
    found = {each.name: each.version for each in importlib.metadata.distributions()}
    libraries = [f"{name} {found[name]}" for name in sorted(found) if LIBRARIES.match(name)]
    return [
        f"# dask-rig on {'**the simulator**' if is_simulated else gpus[0]}",
        f"- GPUs: {', '.join(gpus)}\n- Host: {platform.machine()}, "
        f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}\n"
        f"- Libraries: {', '.join(libraries)}\n- Date: {time.strftime('%Y-%m-%d')}",
    ]


def check(report, is_simulated, site, peer):
    started, python, ours = time.monotonic(), [sys.executable], [ROOT / "src", site]
    on_gpu, pytest_flags, bench_flags = python, [], ["--real-gpus=1", "--mebibytes=128"]
    if is_simulated:
        on_gpu = [*python, SIMULATORS[0], "run", "two", "--", *python, SIMULATORS[1], *python]
        pytest_flags, bench_flags = ["--simulated-cuda"], ["--library=cupy", "--mebibytes=16"]
    pytest = [*on_gpu, "-m", "pytest", "-v", "--tb=short", "-p", "pytest_timeout", "-m", "gpu"]
    pytest += ["-p", "no:cacheprovider", "--show-capture=stderr", *pytest_flags]
    assumptions = "tests/gpu/test_assumptions.py"
    bench = [*on_gpu, "benchmarks/spilling.py", "--peer-python", *python, "--repeat=1"]
    bench += ["--only=limit", *bench_flags]
    # The simulator runs no kernels, so there a wait stands for the model.
    pipeline = [*on_gpu, "benchmarks/pipeline.py", "--real-gpus=1", "--repeat=1"]
    pipeline += ["--programs", "write", "to_parquet", *(["--tiny"] if is_simulated else [])]
    capture = "tests/gpu/test_capture.py"
    others = [*pytest, "tests/gpu", "--ignore", assumptions, "--ignore", capture]
    # Each has a limit of its own, so that one which hangs leaves time for the next.
    steps = {
        "The simulators' assumptions": ([*pytest, assumptions], ours, 120, table_of_tests),
        "CUDA graph capture": ([*pytest, capture], ours, 120, table_of_tests),
        "Spilling beside dask-cuda": (bench, [*ours, peer], 180, fenced),
        "JPEG files through ResNet-50": (pipeline, ours, 120, fenced),
        "The GPU tests": (others, ours, SECONDS, table_of_tests),
    }
    sections = describe_host(run([*on_gpu, "-m", "dask_rig", "probe"], ours, 60)[1], is_simulated)
    has_passed = True
    for title, (command, paths, limit, render) in steps.items():
        began = time.monotonic()
        status, output = run(command, paths, min(limit, started + SECONDS - began))
        verdict = {0: "passed", None: "ran out of time"}.get(status, "failed")
        has_passed &= status == 0
        heading = f"{title}: {verdict} ({time.monotonic() - began:.0f} s)"
        print(heading, flush=True)
        sections += [f"## {heading}", render(output)]
        report.write_text("\n\n".join(sections) + "\n")
    print(f"the report is in {report}, after {time.monotonic() - started:.0f} s")
    return has_passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", type=Path, default=Path("hardware-report.md"))
    parser.add_argument("--simulated", action="store_true", help="rehearse, in .venv-cuda")
    arguments = parser.parse_args()
    if not os.access(arguments.report.parent, os.W_OK):
        parser.error(f"cannot write in {arguments.report.parent}; give another --report")
    if not folder_for(THIS_PYTHON).exists():
        try:
            pack(THIS_PYTHON)
        except subprocess.SubprocessError:
            sys.exit(
                f"there are no wheels for Python {THIS_PYTHON}; on a host with a network, run "
                f"`make hardware-pack HOST_PYTHON={THIS_PYTHON}`, and bring .hardware along"
            )
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not check(arguments.report, arguments.simulated, *unpack(Path(scratch))))


if __name__ == "__main__":
    main()
