"""Pictures or text, through a step, to Parquet: dask-rig beside Daft, Ray Data and a plain loop.

"flow" is from the step's first call to the last write, and "program" is the whole process.
"""

import contextlib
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

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CASES = {
    "A small torch model": {"partitions": 150, "rows": 64, "model": "small"},
    "A step of 5 ms": {"partitions": 800, "rows": 8, "model": 0.005},
    "A step of 50 ms": {"partitions": 150, "rows": 32, "model": 0.05},
    "Text to MiniLM embeddings": {"partitions": 40, "rows": 32, "model": MINILM, "is_text": True},
}
TINY_CASES = {"A tiny case": {"partitions": 4, "rows": 4, "model": 0.001}}
GPU_CASES = {
    "ResNet-50": {"partitions": 200, "rows": 64, "model": "resnet-50", "side": 224},
}
USUAL = {"side": 64, "is_text": False, "is_on_gpu": False}
PROGRAMS = {
    "write": "with_write",
    "to_parquet": "with_to_parquet",
    "Daft": "with_daft",
    "Ray": "with_ray_data",
    "loop": "with_loop",
}
UNITS = {"flow": "s", "program": "s", "in the step": "%", "GPU busy": "%", "memory": "MiB"}
# The peers listen on ports of their own choosing.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


def write_pictures(folder):
    random = np.random.default_rng(0)
    for number in range(sized(500, 8)):
        blots = Image.fromarray(random.integers(0, 256, (16, 16, 3), "uint8"))
        blots.resize((256, 256), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg")


def write_texts(folder, partitions, rows):
    """Runs of 12 to 24 words from the licence."""
    random, words = np.random.default_rng(0), (HERE.parent / "LICENSE").read_text().split()
    for number in range(partitions):
        starts, lengths = random.integers([0, 12], [len(words) - 24, 25], (rows, 2)).T
        texts = [" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)]
        frame = pd.DataFrame({"id": number * rows + np.arange(rows), "text": texts})
        frame.to_parquet(folder / f"{number:04}.parquet")


def memory_of(process):
    """The proportional set size of its tree, which counts shared pages once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def gpu_use():
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByIndex(0)).gpu


def run(name, python, case):
    """Its figures, and its answer."""
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w+") as log:
        given = {**case, "program": PROGRAMS[name], "out": f"{scratch}/out"}
        command = [python, HERE / "pipeline_case.py", json.dumps(given)]
        command = command if name not in ("Daft", "Ray") else [*ISOLATED, *command]
        env, began, peak, uses = private_environment(scratch), time.time(), 0, {}
        env["OMP_NUM_THREADS"] = "1"
        process = psutil.Popen(command, cwd=HERE, env=env, stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, memory_of(process))
            if case["is_on_gpu"]:
                uses[time.time()] = gpu_use()
            if time.time() - began > 300:
                process.terminate()
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.2 if case["is_on_gpu"] else 2)
        seconds = time.time() - began
        if process.returncode:
            sys.exit(f"{name} failed:\n{Path(log.name).read_text()}")
        files = sorted(Path(given["out"]).glob("*.parquet"))
        result, ended = pd.read_parquet(files), max(file.stat().st_mtime for file in files)
    if len(result) != case["partitions"] * case["rows"]:
        sys.exit(f"{name} wrote {len(result)} rows")
    calls = result.drop_duplicates("began")
    first, in_step = calls.began.min(), (calls.ended - calls.began).sum()
    figures = {"flow": ended - first, "program": seconds, "memory": peak / 2**20}
    figures["in the step"] = 100 * in_step / figures["flow"]
    if during := [use for at, use in uses.items() if first <= at <= ended]:
        figures["GPU busy"] = statistics.fmean(during)
    if case["is_text"]:
        return figures, np.stack(result.sort_values("id").embedding)
    return figures, np.bincount(result.label, minlength=1000) / len(result)


def compare(title, case, pythons, repeat):
    runs = {name: [] for name in pythons}
    for _ in range(repeat):
        for name, python in pythons.items():
            runs[name].append(run(name, python, case))
    print(f"\n{title}; {case['partitions']} partitions of {case['rows']}. Medians of {repeat}.")
    for name, own in runs.items():
        keys = [key for key in UNITS if all(key in figures for figures, _ in own)]
        medians = {key: statistics.median(figures[key] for figures, _ in own) for key in keys}
        cells = (f"{key} {value:6.1f} {UNITS[key]}" for key, value in medians.items())
        print(f"  {name:12}{'   '.join(cells)}", flush=True)
    first, *others = (answer for own in runs.values() for _, answer in own)
    # A GPU's rounding may change a label whose score is tied.
    if not all(np.allclose(each, first, 0, 1e-2 if case["is_on_gpu"] else 1e-5) for each in others):
        sys.exit("the programs' answers differ")


def main():
    choice = {"nargs": "+", "choices": PROGRAMS, "default": PROGRAMS, "help": "run only these"}
    arguments = parse_arguments(__doc__, programs=choice)
    pythons = {name: python_for(name, arguments) for name in arguments.programs}
    pythons = {name: python for name, python in pythons.items() if python}
    cases = sized(GPU_CASES if arguments.real_gpus else CASES, TINY_CASES)
    for title, own in cases.items():
        if arguments.only.lower() not in title.lower():
            continue
        with tempfile.TemporaryDirectory() as source:
            case = {**USUAL, **own, "source": source, "is_on_gpu": bool(arguments.real_gpus)}
            if case["is_text"]:
                from huggingface_hub import snapshot_download

                case["model"] = snapshot_download(MINILM, allow_patterns=["*.json", "model.saf*"])
                write_texts(Path(source), case["partitions"], case["rows"])
            else:
                write_pictures(Path(source))
            compare(title, case, pythons, arguments.repeat)


if __name__ == "__main__":
    main()
