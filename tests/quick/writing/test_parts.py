"""`write` puts many partitions into one part, which no function and no later run may notice."""

import json
import os
import shutil
from pathlib import Path

import dask
import dask.bag as db
import dask.dataframe as dd
import pandas as pd
import pytest

from dask_rig import WriteError, map_batches, write
from dask_rig._upstream.collection_graphs import task_graph
from dask_rig.writing import graph, sizing


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(graph, "BLOCK", 20)
    # So that sizes do not depend on how busy this machine is.
    monkeypatch.setattr(sizing, "_LEAST_SECONDS", 60)
    monkeypatch.setattr(sizing, "_MOST_SECONDS", 60)
    monkeypatch.setattr(sizing, "_LEAST_AT_THE_END", 0)
    with dask.config.set(scheduler="sync"):
        yield


def read(number, rows=3):
    if Path(f"fail-{number}").exists():
        raise ValueError("it failed")
    with open("reads", "a") as log:
        print(number, file=log)
    return pd.DataFrame({"number": [number] * rows})


def reads():
    numbers = list(map(int, Path("reads").read_text().split()))
    os.remove("reads")
    return sorted(numbers)


def with_length(rows, name="given"):
    return rows.assign(**{name: len(rows)})


def starts():
    return sorted(int(part.stem[5:]) for part in Path("out").glob("part-*"))


def pipeline():
    frame = dd.from_map(read, range(80), meta={"number": int})
    before = frame.map_partitions(with_length, "before")
    stepped = map_batches(before, with_length, meta=before.assign(given=0))
    return stepped.map_partitions(with_length, "after")


def test_each_function_is_still_given_one_partition():
    write(pipeline(), "out")
    found = pd.read_parquet("out")
    assert len(starts()) < 40 and reads() == list(range(80))
    assert found.number.tolist() == sorted([*range(80)] * 3)
    assert (found[["before", "given", "after"]] == 3).all(axis=None)


def test_a_run_continues_with_whole_parts_whatever_size_it_would_choose(monkeypatch):
    Path("fail-50").touch()
    with pytest.raises(ValueError, match="it failed"):
        write(pipeline(), "out")
    written = set(pd.read_parquet("out").number)
    assert len(written) > len(starts()) and reads()
    os.remove("fail-50")
    monkeypatch.setattr(sizing, "_MOST_PARTITIONS", 7)
    assert write(pipeline(), "out").resumed == len(written)
    assert reads() == sorted(set(range(80)) - written)
    assert pd.read_parquet("out").number.tolist() == sorted([*range(80)] * 3)


def test_a_part_that_turns_out_too_large_is_done_a_partition_at_a_time(monkeypatch):
    def uneven(number):
        return read(number, 3 if number < 40 else 20_000)

    monkeypatch.setattr(sizing, "_MOST_BYTES", 400_000)
    write(dd.from_map(uneven, range(60), meta={"number": int}), "out")
    counts = pd.read_parquet("out").number.value_counts(sort=False)
    assert counts.to_dict() == {n: 3 if n < 40 else 20_000 for n in range(60)}
    assert max(len(pd.read_parquet(part)) for part in Path("out").glob("part-*")) < 100_000


def test_a_late_file_of_a_part_that_was_split_does_not_repeat_rows():
    """A task of a killed run may commit a part that the next run has given up."""
    write(pipeline(), "out")
    start, stop = max(zip(starts(), [*starts()[1:], 80], strict=True), key=lambda p: p[1] - p[0])
    shutil.move(file := f"out/part-{start:05}.parquet", "late")
    Path(f"out/_dask_rig/bounds/{start}-{stop}-1").touch()
    write(pipeline(), "out")
    shutil.move("late", file)
    assert write(pipeline(), "out").resumed == 79
    assert pd.read_parquet("out").number.tolist() == sorted([*range(80)] * 3)


@pytest.mark.parametrize("changed", [3, 70])
def test_a_change_to_any_finished_partition_is_seen(changed):
    write(db.from_sequence(range(80), 1), "out")
    assert len(os.listdir("out/_dask_rig/fingerprints")) == 4
    with pytest.raises(WriteError, match="from a different run"):
        write(db.from_sequence([-1 if n == changed else n for n in range(80)], 1), "out")


def test_the_tasks_of_a_bag_are_made_only_as_the_run_reaches_them():
    def huge(numbers):
        """Unless Dask's optimiser has made it lazy, this is made into a list."""
        yield from numbers
        raise AssertionError("it was read to its end")

    numbers = db.from_sequence(range(60), 2)
    firsts = numbers.map_partitions(huge).map(abs).map_partitions(lambda own: [next(iter(own))])
    result = db.zip(map_batches(firsts, sorted), firsts.map(pow, dask.delayed(2)))
    assert not isinstance(task_graph([result])[0], dict)
    write(result, "out")
    found = db.read_text("out/*.jsonl").map(json.loads).compute()
    assert found == [[n, n * n] for n in range(0, 60, 2)]
    assert isinstance(task_graph([numbers.map(max, numbers.sum())])[0], dict)
