"""Continuing a `write` that has 20,000 partitions finished: Parquet files, a step, and Parquet."""

import os
import tempfile
import time
from pathlib import Path

import dask
import dask.dataframe as dd
import pandas as pd
from distributed import Client
from harness import medians, parse_arguments, print_table, sized

from dask_rig import LocalRigCluster, map_batches, write

FINISHED, MISSING = sized(20_000, 20), 10


def double(batch):
    return batch * 2


def run(folder):
    began = time.perf_counter()
    table = dd.read_parquet(folder / "in")
    built = time.perf_counter()
    report = write(map_batches(table, double, on="cpu", meta=table), folder / "out", progress=False)
    return report, {"read_parquet": built - began, "write": time.perf_counter() - built}


def resume(folder, missing):
    for part in sorted((folder / "out").glob("part-*"))[:missing]:
        part.unlink()
    report, figures = run(folder)
    assert report.resumed + missing == report.partitions == report.rows == FINISHED + MISSING
    return figures


def main(folder):
    arguments = parse_arguments(__doc__)
    (folder / "in").mkdir()
    pd.DataFrame({"x": [1]}).to_parquet(first := folder / "in" / "0.parquet")
    for number in range(1, FINISHED + MISSING):
        os.link(first, folder / "in" / f"{number}.parquet")
    with dask.config.set(scheduler="sync"):
        run(folder)
    settings = {"gpus": "none", "host": "127.0.0.1", "dashboard_address": None}
    with LocalRigCluster(2, **settings) as cluster, Client(cluster):
        contenders = {f"{n} missing": lambda n=n: resume(folder, n) for n in (0, MISSING)}
        figures = medians(contenders, arguments.repeat, warm_up=False)
    print_table(
        f"Resuming {FINISHED + MISSING:,} partitions",
        figures,
        dict.fromkeys(["read_parquet", "write"], "s"),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
