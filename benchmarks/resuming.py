"""Continuing a `write` that has 20,000 partitions finished: Parquet files, a step, and Parquet."""

import os
import tempfile
import time
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
from distributed import Client
from harness import medians, parse_arguments, print_table, sized

from dask_rig import LocalRigCluster, map_batches, write

PARTITIONS = sized(20_000, 20)


def double(batch):
    return batch * 2


def run(folder):
    began = time.perf_counter()
    table = dd.read_parquet(folder / "in")
    built = time.perf_counter()
    report = write(map_batches(table, double, on="cpu", meta=table), folder / "out", progress=False)
    return report, {"read_parquet": built - began, "write": time.perf_counter() - built}


def resume(folder, parts_missing):
    missing = 0
    for part in sorted((folder / "out").glob("part-*"), reverse=True)[:parts_missing]:
        missing += len(pd.read_parquet(part))  # A partition has one row.
        part.unlink()
    report, figures = run(folder)
    assert report.resumed + missing == report.partitions == report.rows == PARTITIONS
    return figures


def main(folder):
    arguments = parse_arguments(__doc__)
    (folder / "in").mkdir()
    pd.DataFrame({"x": [1]}).to_parquet(first := folder / "in" / "0.parquet")
    for number in range(1, PARTITIONS):
        os.link(first, folder / "in" / f"{number}.parquet")
    settings = {"gpus": "none", "host": "127.0.0.1", "dashboard_address": None}
    with LocalRigCluster(2, **settings) as cluster, Client(cluster):
        run(folder)
        contenders = {f"{n} parts missing": lambda n=n: resume(folder, n) for n in (0, 2)}
        figures = medians(contenders, arguments.repeat, warm_up=False)
    print_table(f"Resuming {PARTITIONS:,} partitions", figures, {"read_parquet": "s", "write": "s"})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
