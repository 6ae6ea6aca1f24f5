"""CPU workers prepare a write's inputs while its model loads."""

import os
import time
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import get_worker
from support.clusters import running

from dask_rig import map_batches, write
from dask_rig.writing import read_ahead

WORKERS = [{"resources": {"GPU": 1}}, {}]


@pytest.fixture(scope="module")
def client():
    with running(workers=WORKERS, nthreads=1, host="127.0.0.1") as (_, client):
        yield client


@pytest.fixture
def no_time_limit(monkeypatch):
    """How many partitions fit into it depends on how busy the host is."""
    monkeypatch.setattr(read_ahead, "AHEAD_SECONDS", float("inf"))


def read(number, log, padding=0, failing=None, seconds=0):
    time.sleep(seconds)
    with open(log, "a") as file:
        print(number, "GPU" in get_worker().state.total_resources, file=file)
    if number == failing:
        raise ValueError("unreadable")
    return pd.DataFrame({"x": [2 * number, 2 * number + 1], "padding": "." * padding})


def reads(log):
    return [line.split() for line in Path(log).read_text().splitlines()]


class Double:
    """It loads until so many partitions have been read, and a second more."""

    def __init__(self, log, count):
        deadline = time.monotonic() + 60
        while not (os.path.exists(log) and len(reads(log)) >= count):
            assert time.monotonic() < deadline, "nothing was read ahead"
            time.sleep(0.05)
        time.sleep(1)
        self.read_before = len(reads(log))

    def __call__(self, batch):
        return batch[["x"]].assign(x=2 * batch.x, rows=len(batch), read_before=self.read_before)


def doubled(folder, partitions, count, **how):
    log, meta = str(folder / "log"), {"x": int, "rows": int, "read_before": int}
    frame = dd.from_map(read, range(partitions), log=log, meta={"x": int, "padding": str}, **how)
    return map_batches(frame, Double, init_args=[log, count], batch_size=16, meta=meta)


def test_what_is_read_ahead_is_used_once_and_in_full_batches(client, tmp_path, no_time_limit):
    write(doubled(tmp_path, 300, 100), tmp_path / "out")
    result = pd.read_parquet(tmp_path / "out")
    assert result.x.tolist() == list(range(0, 1200, 2)) and (result.rows == 16).mean() > 0.8
    assert sorted(reads(tmp_path / "log")) == sorted([str(n), "False"] for n in range(300))


def test_large_partitions_are_not_read_far_ahead(client, tmp_path, no_time_limit):
    write(doubled(tmp_path, 30, 7, padding=4 << 20), tmp_path / "out")
    # Four in the first parts, and 32 MiB.
    assert pd.read_parquet(tmp_path / "out").read_before.max() <= 4 + 4


def test_slow_partitions_are_not_read_far_ahead(client, tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "AHEAD_SECONDS", 0.1)
    write(doubled(tmp_path, 12, 5, seconds=0.1), tmp_path / "out")
    assert pd.read_parquet(tmp_path / "out").read_before.max() == 4 + 1


def test_a_failure_is_raised_in_its_turn(client, tmp_path, no_time_limit):
    with pytest.raises(ValueError, match="unreadable"):
        write(doubled(tmp_path, 100, 61, failing=60), tmp_path / "out")
    assert pd.read_parquet(tmp_path / "out").x.min() == 0
