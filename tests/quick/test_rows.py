"""Assigning rows to ranks, and making batches of them."""

import numpy
import pandas
import pyarrow
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_rig import rows
from dask_rig.gang.epochs import Epochs
from dask_rig.gang.placement import RankSlot
from dask_rig.gang.sharding import CollectionInfo, TooLittleDataError, plan_shards

examples = settings(max_examples=150, derandomize=True, deadline=None, database=None)
LENGTHS = st.lists(st.integers(0, 40), min_size=1, max_size=9).filter(lambda ns: sum(ns) >= 6)


def source(name, lengths, can_cut=True):
    """A partition's key ends with the number of its first row."""
    return CollectionInfo(
        [(name, n, sum(lengths[:n])) for n in range(len(lengths))], lengths, can_cut
    )


def sharded(sources, size, split="rows", holder=lambda key: []):
    slots = [RankSlot(f"node{n // 2}", "host", (str(n),)) for n in range(size)]
    holders = {key: holder(key) for each in sources for key in each.keys}
    return plan_shards(sources, split, slots, holders, {str(n): f"node{n // 2}" for n in range(8)})


def numbers(plan):
    return [
        [p.key[2] + n for p in pieces for n in range(p.start, p.stop)] for pieces in plan.partitions
    ]


@examples
@given(st.integers(1, 6), LENGTHS, st.integers(1, 20), st.sampled_from(["rows", "ordered"]))
def test_every_row_is_assigned_once_evenly_and_with_its_label(size, lengths, chunk, split):
    total = sum(lengths)
    labels = source("y", [chunk] * (total // chunk) + [total % chunk])
    sources = [source("x", lengths), labels]
    plans = sharded(sources, size, split, lambda key: [str(key[2] % 8)])
    own = [[n for part in numbers(x) for n in part] for x, _ in plans]
    in_turn = [n for each in own for n in each]
    assert (in_turn if split == "ordered" else sorted(in_turn)) == list(range(total))
    assert max(map(len, own)) - min(map(len, own)) <= 1
    for x, y in plans:
        assert numbers(x) == numbers(y) and x.rows == y.rows == list(map(len, own))
    most = max(len(each.keys) for each in sources)
    assert sum(len(x.partitions) for x, _ in plans) < most + size, "cut more than is needed"


def test_a_ranks_own_worker_comes_first_and_then_its_host():
    places = ["3", "2", "7", "1", "0", "1"]
    plans = sharded([source("x", [5] * 6)], 3, holder=lambda key: [places[key[1]]])
    assert [[p.key[1] for (p,) in x.partitions] for (x,) in plans] == [[2, 4], [3, 5], [0, 1]]


def test_partitions_that_cannot_be_cut_are_assigned_whole():
    for data, split in [
        (source("x", [9, 1, 1], False), "rows"),
        (source("x", [9, 1, 1]), "partitions"),
    ]:
        assert [list(map(len, numbers(x))) for (x,) in sharded([data], 2, split)] == [[9, 1], [1]]
    with pytest.raises(TooLittleDataError, match="2 rows in 3 partitions for 3 ranks"):
        sharded([source("x", [1, 0, 1])], 3)
    for whole in (
        "a.parquet",
        {"path": "a", "n": [1]},
        ([1], [1, 2]),
        {1, 2},
        numpy.float64(1),
        (),
    ):
        assert not rows.can_slice(whole)


@examples
@given(
    LENGTHS, st.integers(1, 12), st.integers(1, 4), st.sampled_from([None, 7]), st.integers(0, 9)
)
def test_an_epoch_has_each_row_once_and_goes_on_from_any_batch(lengths, size, window, seed, skip):
    total, window = sum(lengths), 1 if seed is None else window
    parts = numpy.split(numpy.arange(total), numpy.cumsum(lengths)[:-1])
    epochs = Epochs(lambda ns: (parts[n] for n in ns), lengths, 0, [total], size, seed, window)
    batches = [batch.tolist() for batch in epochs.batches(3)]
    assert len(batches) == len(epochs) and set(map(len, batches[:-1])) <= {size}
    seen = [n for batch in batches for n in batch]
    assert (seen if seed is None else sorted(seen)) == list(range(total))
    assert [batch.tolist() for batch in epochs.batches(3, skip)] == batches[skip:]


KINDS = {
    "list": (list, list),
    "frame": (lambda ns: pandas.DataFrame({"n": ns}, index=ns[::-1]), lambda part: list(part.n)),
    "table": (lambda ns: pyarrow.table({"n": ns}), lambda part: part["n"].to_pylist()),
    "columns": (lambda ns: {"a": (ns, list(ns))}, lambda part: part["a"][1]),
    "xarray": (
        lambda ns: xarray.Dataset({"n": ("row", ns), "fixed": ("band", [1, 2])}),
        lambda part: part.fixed.dims == ("band",) and list(part.n.values),
    ),
}


@pytest.mark.parametrize(("make", "read"), KINDS.values(), ids=KINDS)
def test_each_kind_of_partition_is_cut_joined_and_shuffled(make, read):
    first, second = make(numpy.arange(3)), make(numpy.arange(3, 7))
    assert rows.can_slice(first) and rows.count_rows(second) == 4
    assert list(map(read, rows.in_batches([first, second], 4, 6))) == [[0, 1, 2, 3], [4, 5]]
    assert read(rows.take_rows(second, numpy.array([2, 0]))) == [5, 3]
