"""JPEG files to a step to Parquet: `map_batches` beside Ray Data and plain Dask.

Each program is timed whole, with its start and its end, in a network namespace of its own.
"""

import contextlib
import functools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from harness import HERE, parse_arguments, private_environment, python_for, sized
from PIL import Image

CASES = {
    "A small torch model": {"partitions": 100, "rows": 64, "seconds": None},
    "A step of 50 ms, for a GPU": {"partitions": 200, "rows": 16, "seconds": 0.05},
    "A step of 200 ms, for a GPU": {"partitions": 50, "rows": 64, "seconds": 0.2},
}
TINY_CASES = {"A tiny case": {"partitions": 4, "rows": 4, "seconds": None}}
UNITS = {"program": "s", "pipeline": "s", "busy": "%", "waiting": "at most", "memory": "MiB"}
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


def write_images(folder):
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(sized(500, 8)):
        blots = Image.fromarray(random.integers(0, 256, (16, 16, 3), "uint8"))
        blots.resize((256, 256), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg")


def memory_of(process):
    """The proportional set size of its tree, which counts shared pages once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def run(python, program, images, case):
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w+") as log:
        given = {**case, "program": program, "images": str(images), "out": f"{scratch}/out"}
        command = [*ISOLATED, python, HERE / "pipeline_case.py", json.dumps(given)]
        env, began, peak = private_environment(scratch), time.time(), 0
        process = psutil.Popen(command, env=env, stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, memory_of(process))
            if time.time() - began > 300:
                process.terminate()
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(1)
        seconds = time.time() - began
        if process.returncode:
            sys.exit(f"{program} failed:\n{Path(log.name).read_text()}")
        result = pd.read_parquet(given["out"])
    if len(result) != case["partitions"] * case["rows"]:
        sys.exit(f"{program} wrote {len(result)} rows")
    return {"program": seconds, **timings_in(result), "memory": peak / 2**20}, result.label.sum()


def timings_in(result):
    """From the step's first call to its last. Partitions wait from being decoded to their call."""
    calls = result.drop_duplicates("began")
    span = calls.ended.max() - calls.began.min()
    parts = result.groupby("decoded").began.min()
    waiting = max(((parts.index <= at) & (parts > at)).sum() for at in parts.index)
    busy = 100 * (calls.ended - calls.began).sum() / span
    return {"pipeline": span, "busy": busy, "waiting": waiting}


def compare(title, contenders, repeat):
    runs = {name: [] for name in contenders}
    for _ in range(repeat):
        for name, measure in contenders.items():
            runs[name].append(measure())
    print(f"\n{title}")
    for name, own in runs.items():
        medians = {key: statistics.median(figures[key] for figures, _ in own) for key in UNITS}
        cells = (f"{key} {medians[key]:6.1f} {unit}" for key, unit in UNITS.items())
        print(f"  {name:18}{'   '.join(cells)}", flush=True)
    return {labels for own in runs.values() for _, labels in own}


def main():
    arguments = parse_arguments(__doc__)
    programs = {
        "Ray Data": (python_for("Ray", arguments), "with_ray_data"),
        "plain Dask": (sys.executable, "with_plain_dask"),
        "to_parquet": (sys.executable, "with_to_parquet"),
        "write": (sys.executable, "with_write"),
    }
    programs = {name: each for name, each in programs.items() if each[0]}
    with tempfile.TemporaryDirectory() as scratch:
        write_images(images := Path(scratch, "images"))

        def measure(program, case):
            return functools.partial(run, *program, images, case)

        for title, case in sized(CASES, TINY_CASES).items():
            if arguments.only.lower() in title.lower():
                contenders = {name: measure(each, case) for name, each in programs.items()}
                if len(compare(title, contenders, arguments.repeat)) > 1:
                    sys.exit("the programs' labels differ")
        if arguments.only.lower() in (title := "map_batches by size, with a step of 10 ms").lower():
            cases = {
                n: {"partitions": n, "rows": 4, "seconds": 0.01} for n in sized((200, 2000), (4,))
            }
            ours = programs["to_parquet"]
            sizes = {f"{n} partitions": measure(ours, case) for n, case in cases.items()}
            compare(title, sizes, arguments.repeat)


if __name__ == "__main__":
    main()
