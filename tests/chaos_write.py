"""A script that uses `write` is killed at seeded moments, and run again until it finishes.

The kills hit the driver, a worker, a step's process or the whole job. Some rows raise, and one may
crash its process. After each kill every file must be whole. At the end the output must be exactly
a plain loop's rows, and the bad rows exactly the others. `make soak` does 200 runs.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import psutil

from dask_rig import bad_rows, read_report

ROWS, PARTITIONS, HANG_SECONDS = 240, 24, 900
KINDS = ("frame", "shuffled frame", "bag", "array")
VICTIMS = ("driver", "driver", "job", "worker", "step")
SCRIPT = f"""
import json, os, sys, time
from pathlib import Path
from dask_rig import LocalRigCluster, map_batches, write
from distributed import Client
import numpy as np

KIND, BAD, CRASH = json.loads(sys.argv[1])

def square(batch):
    numbers = [int(n) for n in (batch.n if "frame" in KIND else batch)]
    Path("step.pid").write_text(str(os.getpid()))
    time.sleep(0.01)
    if CRASH in numbers:
        os.abort()
    if set(BAD) & set(numbers):
        raise ValueError("a bad row")
    if KIND == "array":
        return np.square(numbers)
    return [{{"n": n, "square": n * n}} for n in numbers]

options = {{"batch_size": 4, "on": "cpu", "max_bad_rows": 10}}
if "frame" in KIND:
    import dask.dataframe as dd, pandas as pd
    data = dd.from_pandas(pd.DataFrame({{"n": range({ROWS})}}), {PARTITIONS})
    result = map_batches(data, square, meta={{"n": int, "square": int}}, **options)
    result = result.shuffle("n") if "shuffled" in KIND else result
elif KIND == "bag":
    import dask.bag as db
    result = map_batches(db.range({ROWS}, {PARTITIONS}), square, **options)
else:
    import dask.array as da
    data = da.arange({ROWS}, chunks={ROWS // PARTITIONS})
    result = map_batches(data, square, meta=int, fill_value=-1, **options)
settings = {{"gpus": "none", "nthreads": 1, "host": "127.0.0.1", "dashboard_address": None}}
with LocalRigCluster(int(sys.argv[2]), **settings) as cluster, Client(cluster) as client:
    Path("worker.pid").write_text(str(min(client.run(os.getpid).values())))
    write(result, "out")
"""


def rows_in(out, kind):
    """As (n, square), read as a user would. It raises if a file is not whole."""
    if kind == "array":
        import zarr

        return list(enumerate(zarr.open_array(out)[:].tolist())) if finished(out) else []
    if kind == "bag":
        lines = (line for f in sorted(out.glob("*.jsonl")) for line in f.read_text().splitlines())
        return [tuple(json.loads(line).values()) for line in lines]
    if not any(out.glob("*.parquet")):
        return []
    return list(pd.read_parquet(out).itertuples(index=False, name=None))


def finished(out):
    bounds = (marker.name.split("-") for marker in out.glob("_dask_rig/parts/*"))
    return sum(int(stop) - int(start) for start, stop, *_ in bounds)


def wait_for_moment(driver, out, count, deadline):
    """Until that many partitions are there, or with 0 until the folder is."""
    while driver.poll() is None and (finished(out) < count or not out.exists()):
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.002)


def kill(driver, folder, victim):
    with contextlib.suppress(psutil.Error, FileNotFoundError, ValueError):
        family = [driver, *driver.children(recursive=True)]
        if victim in ("worker", "step"):
            pid = int((folder / f"{victim}.pid").read_text())
            family = [each for each in family if each.pid == pid]
        for process in family[:1] if victim == "driver" else family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return bool(family)
    return False


def one_run(seed, folder, figures):
    chance, out = random.Random(seed), folder / "out"
    kind, (crash, *bad) = KINDS[seed % len(KINDS)], chance.sample(range(ROWS), 4)
    crash = crash if chance.random() < 0.2 else None
    (folder / "script.py").write_text(SCRIPT)
    moments = sorted(chance.randrange(PARTITIONS) for _ in range(chance.choice([1, 1, 2])))
    kills = [(at, chance.choice(VICTIMS), chance.random() * 0.02) for at in moments]
    deadline, has_ended = time.monotonic() + HANG_SECONDS, False
    while not has_ended:
        command = [sys.executable, "script.py", json.dumps([kind, bad, crash])]
        with open(folder / "log", "a") as log:
            settings = {"cwd": folder, "stdout": log, "stderr": subprocess.STDOUT}
            driver = psutil.Popen([*command, str(chance.choice([1, 1, 2]))], **settings)
        try:
            was_killed = False
            while kills and not was_killed:
                count, victim, delay = kills.pop(0)
                wait_for_moment(driver, out, count, deadline)
                time.sleep(delay)
                if driver.poll() is None and kill(driver, folder, victim):
                    figures[f"kills of the {victim}"] += 1
                    was_killed = victim in ("driver", "job")
            code = driver.wait(max(1, deadline - time.monotonic()))
        finally:
            kill(driver, folder, "job")
        assert was_killed or code == 0, f"the script exited with {code}"
        has_ended = code == 0
        rows_in(out, kind)

    left_out = sorted({*bad, crash} - {None})
    expected = [(n, -1 if n in left_out else n * n) for n in range(ROWS)]
    expected = [row for row in expected if kind == "array" or row[1] >= 0]
    found, report = rows_in(out, kind), read_report(out)
    assert (sorted(found) if "shuffled" in kind else found) == expected
    inputs = [row.input["n"] if "frame" in kind else row.input for row in bad_rows(out)]
    assert inputs == left_out, (inputs, left_out)
    assert (report.complete, report.rows, report.bad_rows) == (True, len(expected), len(left_out))
    figures.update({"right outputs": 1, "partitions resumed": report.resumed})
    figures["bad rows"] += report.bad_rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="that of the first run")
    arguments, figures = parser.parse_args(), Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.runs):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                one_run(seed, Path(folder), figures)
            except BaseException:
                print(
                    f"seed {seed} failed:\n{Path(folder, 'log').read_text()[-20000:]}", flush=True
                )
                raise
        print(seed, json.dumps(figures, sort_keys=True), flush=True)


if __name__ == "__main__":
    main()
