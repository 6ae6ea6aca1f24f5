"""The step contract, against a plain loop: any partitioning, batch size, index and result form."""

import copy
import dataclasses
import itertools
import pickle
import re
import threading

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dask_rig import RigError, map_batches
from dask_rig._upstream.collection_graphs import task_graph
from dask_rig.pipeline.batching import run_partitions
from dask_rig.pipeline.layer import placement_in

examples = settings(max_examples=120, derandomize=True, deadline=None, database=None)
LENGTHS = st.lists(st.integers(0, 7), min_size=1, max_size=4).filter(sum)
BATCH_SIZES = st.none() | st.integers(1, 5)


@pytest.fixture(autouse=True, scope="module")
def no_cluster():
    with dask.config.set({"scheduler": "sync", "dataframe.convert-string": False}):
        yield


def split(rows, lengths):
    edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [getattr(rows, "iloc", rows)[start:stop] for start, stop in edges]


def frame_of(parts):
    return dd.from_map(lambda n: parts[n], range(len(parts)), meta=parts[0].iloc[:0])


INDEXES = {
    "default": pd.RangeIndex,
    "named": lambda n: pd.RangeIndex(n, name="doc"),
    "offset": lambda n: pd.Index(np.arange(n) + 100),
    "large": lambda n: pd.Index(np.arange(n) * 3 + 2**60, name="doc"),
    "text": lambda n: pd.Index([f"row {i}" for i in range(n)]),
    "time": lambda n: pd.date_range("2020", periods=n, name="time"),
    "levels": lambda n: pd.MultiIndex.from_arrays([np.arange(n) // 2, np.arange(n) % 2]),
}
CHANGES = {
    "none": lambda batch: batch,
    "filter": lambda batch: batch[batch.id % 3 != 0],
    "sort": lambda batch: batch.sort_values("id"),
    "repeat": lambda batch: batch.iloc[np.arange(len(batch)).repeat(2)],
}
FORMS = {
    "frame": lambda table: table,
    "reset": lambda table: table.reset_index(drop=True),
    "series": lambda table: dict(table.items()),
    "mixed": lambda table: {"id": table.id, "z": pd.Series(table.z.to_numpy())},
    "arrays": lambda table: {name: column.to_numpy() for name, column in table.items()},
    "lists": lambda table: table.to_dict("list"),
    "records": lambda table: table.to_dict("records"),
    "new frame": lambda table: pd.DataFrame(table.to_dict("records")),
    "matrix": lambda table: table.to_numpy(),
}


@examples
@given(LENGTHS, BATCH_SIZES, *map(st.sampled_from, map(list, (INDEXES, CHANGES, FORMS))), st.data())
def test_a_frame_equals_a_plain_loop(lengths, batch_size, index, change, form, data):
    ids = data.draw(st.permutations(range(1000, 1000 + sum(lengths))))
    source = pd.DataFrame({"id": ids}, index=INDEXES[index](len(ids)))
    parts = split(source, lengths)

    def labelled(batch):
        return CHANGES[change](batch).assign(z=lambda table: table.id / 2)

    def step(batch):
        return FORMS[form](labelled(batch))

    meta = {"id": "int64", "z": "float64"}
    found = map_batches(frame_of(parts), step, batch_size=batch_size, meta=meta).compute()
    size = batch_size or len(source)
    batches = [part.iloc[at : at + size] for part in parts for at in range(0, len(part), size)]
    expected = pd.concat(map(labelled, batches))
    pd.testing.assert_frame_equal(found.reset_index(drop=True), expected.reset_index(drop=True))
    # Two plain values that have changed places are taken by position.
    if not (
        change == "sort" and form not in ("frame", "reset", "series", "mixed") and 2 in lengths
    ):
        assert list(found.index) == list(expected.index)


def in_one_task(result, parts):
    """Each output partition, as when the scheduler or `write` has put them all together."""
    (factory,) = filter(placement_in, task_graph([result])[0].values())
    return run_partitions(factory(), list(range(len(parts))), parts)


@examples
@given(
    LENGTHS,
    st.integers(2, 9),
    *map(st.sampled_from, ([*INDEXES, "each file", "repeated"], list(CHANGES), list(FORMS))),
    st.booleans(),
)
def test_rows_that_share_batches_go_back_to_their_partitions(
    lengths, batch_size, index, change, form, keeps
):
    ids = np.random.default_rng(sum(lengths)).permutation(sum(lengths)) + 1000
    source = pd.DataFrame({"id": ids, "kept": -ids}, index=INDEXES.get(index, range)(len(ids)))
    parts = split(source, lengths)
    if index not in INDEXES:
        name = "doc" if index == "repeated" else None
        parts = [part.reset_index(drop=True).rename_axis(name) for part in parts]

    def labelled(batch):
        return CHANGES[change](batch[["id"]]).assign(z=lambda table: table.id / 2)

    def step(batch):
        assert batch.index.is_unique
        open_log().append(len(batch))
        return FORMS[form](labelled(batch))

    open_log().clear()
    options = {"meta": {"id": "int64", "z": "float64"}, "keep": ["kept"] if keeps else None}
    result = map_batches(frame_of(parts), step, batch_size=batch_size, **options)
    found, sizes = in_one_task(result, parts), open_log()
    assert index == "repeated" or set(sizes[:-1]) <= {batch_size}
    # Two plain values that have changed places are taken by position.
    if change == "sort" and form not in ("frame", "reset", "series", "mixed"):
        assume(2 not in lengths and sum(lengths) != 2 and index != "repeated")
    for own, part in zip(found, parts, strict=True):
        expected = labelled(part)
        assert sorted(own.id.items()) == sorted(expected.id.items())
        assert change == "sort" or list(own.id) == list(expected.id)
        assert not keeps or list(own.kept) == list(-own.id)


def open_log(log=[]):  # noqa: B006
    return log


@pytest.mark.parametrize("kind", ["array", "xarray", "bag", "bag of more items"])
def test_other_collections_share_batches_too(kind):
    lengths, values = [3, 0, 2, 4], np.arange(9)
    parts, data = split(values, lengths), da.arange(9, chunks=3)
    if kind == "xarray":
        data = xr.DataArray(data, dims="t")
        parts = [xr.Dataset({"dask-rig-values": ("t", part)}) for part in parts]
    elif "bag" in kind:
        data, parts = db.range(9, 4), [part.tolist() for part in parts]
    times = 2 if "more" in kind else 1

    def step(batch):
        return np.repeat(np.asarray(batch) * 10 + len(batch), times)

    found = in_one_task(map_batches(data, step, batch_size=4, meta=int), parts)
    found = [list(each["dask-rig-values"] if kind == "xarray" else each) for each in found]
    expected = np.repeat(values * 10 + [*[4] * 8, 1], times)
    assert found == [list(each) for each in split(expected, np.array(lengths) * times)]


def test_partitions_of_other_dtypes_share_no_batch():
    parts = [pd.DataFrame({"x": [2**60 + 1]}), pd.DataFrame({"x": [0.5]})]
    result = map_batches(frame_of(parts), lambda b: b.x.map(str), batch_size=2, meta=("x", str))
    assert [each.item() for each in in_one_task(result, parts)] == [str(2**60 + 1), "0.5"]


@examples
@given(LENGTHS, BATCH_SIZES, *map(st.sampled_from, map(list, (INDEXES, CHANGES))), st.data())
def test_a_label_is_the_rows_own_or_missing(lengths, batch_size, index, change, data):
    """Here the index is reset, and no column is left to say which row is which."""
    ids = data.draw(st.permutations(range(sum(lengths))))
    source = pd.DataFrame({"id": ids}, index=INDEXES[index](len(ids)))

    def step(batch):
        return (CHANGES[change](batch).reset_index(drop=True).id + 0.5).rename("z")

    frame = frame_of(split(source, lengths))
    found = map_batches(frame, step, batch_size=batch_size, meta=("z", float)).compute()
    assert sorted(found) == sorted(CHANGES[change](source).id + 0.5)
    for label, z in found.items():
        assert np.all(pd.isna(np.array(label))) or source.id[label] + 0.5 == z


@examples
@given(LENGTHS, BATCH_SIZES, st.sampled_from(["array", "bag", "xarray", "frame"]))
def test_a_step_owns_its_batch_and_its_buffer(lengths, batch_size, kind):
    matrix = np.arange(sum(lengths) * 2.0).reshape(-1, 2)
    buffer = np.empty((7, 2))

    def step(batch):
        rows = {"bag": lambda: [r["v"] for r in batch], "frame": lambda: batch.v}.get(
            kind, lambda: np.asarray(batch)
        )()
        for row, out in zip(rows, buffer, strict=False):
            row *= 2
            out[:] = row
        return {"v": buffer[: len(batch)]} if kind == "frame" else buffer[: len(batch)]

    parts = split(matrix.copy(), lengths)
    if kind == "bag":
        data = db.from_delayed([dask.delayed(list)([{"v": row} for row in p]) for p in parts])
    elif kind == "frame":
        data = frame_of([pd.DataFrame({"v": pd.Series(list(p), dtype=object)}) for p in parts])
    else:
        data = da.concatenate([da.from_delayed(dask.delayed(p), p.shape, float) for p in parts])
        data = xr.DataArray(data, dims=("row", "band")) if kind == "xarray" else data
    result = map_batches(data, step, batch_size=batch_size, meta=data)
    for _ in range(2):
        found = result.compute()
        np.testing.assert_array_equal(list(found.v if kind == "frame" else found), matrix * 2)
    np.testing.assert_array_equal(np.concatenate(parts), matrix)


NUMBERS = ["bool", "int8", "uint8", "int64", "uint64", "float16", "float32", "float64"]
VALUES = [0, 1, -1, 127, 255, 300, 2**24 + 1, 2**53 + 1, 2**63, 0.1, 1e300, np.nan, np.inf]


@examples
@given(*[st.sampled_from(NUMBERS)] * 2, st.sampled_from(VALUES), st.sampled_from("afo"))
def test_a_cast_keeps_the_value_or_is_refused(source, target, value, kind):
    with np.errstate(all="ignore"):
        values = np.array([value]).astype(source)
        cast = values.astype(target)
    before, after = values.item(), cast.item()
    is_rounding = "float" in source and "float" in target and np.isinf(before) == np.isinf(after)
    if kind == "a":
        result = map_batches(da.zeros(1), lambda _: values, meta=target)
    else:
        returned = values if kind == "f" else values.tolist()
        result = map_batches(frame_of([pd.Series([0])]), lambda _: returned, meta=("v", target))
    if before == after or is_rounding:
        np.testing.assert_array_equal(np.asarray(result.compute()), cast, strict=True)
    else:
        with pytest.raises(RigError, match=f"where meta has {target}"):
            result.compute()


def test_halves_get_the_rows_as_they_were():
    def step(batch):
        for record in batch:
            record["tags"].append("seen")
        if len(batch) > 1:
            raise RuntimeError("CUDA out of memory")
        return batch

    with pytest.warns(UserWarning, match="halved"):
        found = map_batches(db.from_sequence([{"tags": []} for _ in range(4)], 4), step).compute()
    assert found == [{"tags": ["seen"]}] * 4


def test_items_that_pickle_cannot_take_are_still_copied_around():
    @dataclasses.dataclass
    class Local:
        numbers: list
        lock: object
        parent: object = None

    item = Local([1], threading.Lock())
    item.parent = item
    data = db.from_delayed([dask.delayed(lambda: [item], name="items")()])
    (found,) = map_batches(data, lambda b: [b[0].numbers.append(2) or b[0]]).compute()
    assert (item.numbers, found.numbers, found.lock) == ([1], [1, 2], item.lock)
    assert found.parent is found


@pytest.fixture
def frame():
    return dd.from_pandas(pd.DataFrame({"x": range(6)}, index=pd.Index(range(6), name="doc")), 2)


@pytest.mark.parametrize(
    ("cell", "dtype"),
    [
        (0.5, "int64"),
        (300, "uint8"),
        (None, "int64"),
        ("7", "int64"),
        (7, "string"),
        (b"\xff", "string"),
        ("b", pd.CategoricalDtype(["a"])),
        (np.ones(1, "f4"), "float32"),
        (np.ones((2, 2), "f4"), pd.ArrowDtype(pa.list_(pa.float32()))),
        ([0.5], pd.ArrowDtype(pa.list_(pa.int64()))),
        (["1"], pd.ArrowDtype(pa.list_(pa.int64()))),
        ({"a": 1, "b": [True]}, pd.ArrowDtype(pa.struct({"a": pa.int64()}))),
        (pd.Timestamp("2020-01-01 00:00:00.5"), "datetime64[s]"),
        (pd.Timestamp("2020-01-01").date(), "int64"),
    ],
    ids=repr,
)
def test_the_meta_in_the_error_works_for_parquet(frame, cell, dtype, tmp_path):
    def step(batch):
        return {"x": batch.x, "v": [cell] * len(batch)}

    with pytest.raises(RigError, match=r"the column 'v' as .*, where meta has") as raised:
        map_batches(frame, step, meta={"x": "int32", "v": dtype}).compute()
    meta = eval(re.search(r"give meta=(.*) \(in the step", str(raised.value))[1])
    map_batches(frame, step, meta=meta).to_parquet(tmp_path)
    assert meta["x"] == "int32" and len(pd.read_parquet(tmp_path)) == 6
    assert pq.read_table(tmp_path)["v"].to_pylist() == [getattr(cell, "tolist", lambda: cell)()] * 6


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        ([2**60 + 1, None, 3], "Int64"),
        ([1.0, 2.0, 3.0], "int8"),
        (["a", None, "c"], "string"),
        (["a", "b", "a"], "category"),
        ([0.5, None, 2], "Float32"),
        ([[1], None, []], pd.ArrowDtype(pa.list_(pa.float32()))),
        ([{"a": 1}, None, {"a": 2}], pd.ArrowDtype(pa.struct({"a": pa.int8()}))),
    ],
    ids=repr,
)
def test_a_cast_that_keeps_the_values_is_made(frame, cells, dtype):
    found = map_batches(frame, lambda _: cells, meta=("v", dtype)).compute()
    assert found.dtype == (object if isinstance(dtype, pd.ArrowDtype) else dtype)
    assert pa.array(found).to_pylist() == cells * 2


def test_vectors_of_unlike_dtypes(frame):
    cells = [np.ones(1, "f4"), np.ones(2), np.ones(0, int)]
    meta = ("v", pd.ArrowDtype(pa.list_(pa.float32())))
    found = map_batches(frame, lambda _: cells, meta=meta).compute()
    assert [cell.tolist() for cell in found] == [[1], [1, 1], []] * 2


def test_columns_that_cannot_be_matched_by_position_are_refused(frame):
    meta = {"a": int, "b": int}
    with pytest.raises(RigError, match="indexes differ"):
        map_batches(frame, lambda b: {"a": b.x, "b": b.x.iloc[::-1]}, meta=meta).compute()
    with pytest.raises(RigError, match="different lengths"):
        map_batches(frame, lambda b: {"a": b.x, "b": [1]}, meta=meta).compute()


def test_a_prediction_named_like_an_input_column_is_matched_by_position():
    table = dd.from_pandas(pd.DataFrame({"label": [0, 1, 1, 0, 0, 1, 0, 1]}), 2)
    flipped = map_batches(table, lambda b: {"label": 1 - b.label.to_numpy()}, meta={"label": int})
    both = table.assign(flipped=flipped.label).compute()
    assert (both.label + both.flipped).tolist() == [1] * 8


def test_a_reset_index_is_restored_if_a_column_shows_the_order(frame):
    table = frame.assign(x=frame.x % 2)
    result = map_batches(table, lambda b: b.reset_index(drop=True), meta=table)
    pd.testing.assert_frame_equal(result.compute(), table.compute())
    assert not result.compute().attrs


def test_rows_without_labels_are_written_and_never_dropped(frame, tmp_path):
    words = map_batches(frame, lambda b: {"word": ["a", "b"]}, meta={"word": "string"})
    words.to_parquet(tmp_path)
    assert pq.read_table(tmp_path).to_pydict() == {"word": ["a", "b"] * 2, "doc": [None] * 4}
    assert len(words.clear_divisions().repartition(npartitions=4).compute()) == 4
    for kept in words, words[words.word == "a"].persist():
        with pytest.raises(RigError, match="clear_divisions"):
            kept.repartition(npartitions=4).compute()
    part = words.partitions[0].compute()
    for same in pickle.loads(pickle.dumps(part)), copy.deepcopy(part):
        pd.testing.assert_frame_equal(same, part)


def test_tensors_nested_in_results(frame, tmp_path):
    import torch

    def records(batch):
        rows = getattr(batch, "x", batch)
        weight = torch.ones((), requires_grad=True)
        return [{"score": weight * n, "box": {"ends": [torch.arange(n + 1)]}} for n in rows]

    box = pa.struct({"ends": pa.list_(pa.list_(pa.int32()))})
    meta = {"score": "float32", "box": pd.ArrowDtype(box)}
    map_batches(frame, records, meta=meta).to_parquet(tmp_path, write_index=False)
    expected = [{"score": n, "box": {"ends": [list(range(n + 1))]}} for n in range(6)]
    assert pq.read_table(tmp_path).to_pylist() == expected
    items = map_batches(db.range(6, 2), records).compute()
    assert torch.stack([item["score"] for item in items]).numpy().tolist() == list(range(6))
    halves = map_batches(
        da.arange(4), lambda b: [torch.tensor(n / 2).bfloat16() for n in b], meta="f4"
    )
    assert halves.compute().tolist() == [0, 0.5, 1, 1.5]


def test_strings_are_not_cut():
    names = np.array(["cat", "cormorant"])
    with pytest.raises(RigError, match=r"<U9.*<U1.*np.empty\(\(0,\), 'object'\)"):
        map_batches(da.arange(2), names.take, meta=np.empty(0, str)).compute()
    for meta in str, object, "U12":
        assert map_batches(da.arange(2, chunks=1), names.take, meta=meta).compute().tolist() == [
            *names
        ]


def test_a_lost_axis_is_refused():
    def squeezed(batch):
        return np.ones((len(batch), 3)).squeeze()

    for data, meta in (db.range(3, 1), None), (da.arange(3), np.empty((0, 3))):
        with pytest.raises(RigError, match=r"\(3,\)"):
            map_batches(data, squeezed, batch_size=2, meta=meta).compute()


@pytest.mark.parametrize("sparse", [scipy.sparse.csr_matrix, scipy.sparse.coo_matrix])
def test_sparse_blocks_in_and_out(sparse):
    dense = np.arange(60.0).reshape(12, 5) % 4
    rows = da.from_array(dense, chunks=(5, 5)).map_blocks(sparse)
    summed = map_batches(rows, lambda b: b @ np.ones(5), batch_size=2, meta=np.empty(0))
    np.testing.assert_array_equal(summed, dense.sum(axis=1))
    doubled = map_batches(rows, lambda b: b * 2, batch_size=2, meta=rows)
    np.testing.assert_array_equal(doubled.compute().toarray(), dense * 2)


def test_masks_are_kept():
    rows = da.ma.masked_equal(da.arange(6, chunks=3), 4)
    found = map_batches(rows, lambda b: b + 1, batch_size=2, meta=int).compute()
    assert found.tolist() == [1, 2, 3, 4, None, 6]


@pytest.mark.parametrize("boundary", ["none", "reflect"])
def test_tiles_can_be_trimmed(boundary):
    def blur(block):
        return (np.roll(block, 1, 0) + np.roll(block, -1, 1)).sum(axis=2)

    image, depth = np.random.default_rng(0).random((20, 33, 3)), {0: 2, 1: 2}
    tiles = da.overlap.overlap(da.from_array(image, chunks=(8, 12, 3)), depth, boundary)
    result = map_batches(tiles, blur, meta=np.empty((0, tiles.shape[1])))
    found = da.overlap.trim_internal(result, depth, boundary).compute()
    assert found.shape == (20, 33)
    np.testing.assert_array_equal(found[1:, :-1], blur(image)[1:, :-1])


def test_xarray_labels_stay_with_their_values():
    coords = {"time": [3, 1, 2, 0], "band": ["b", "a"]}
    cube = xr.DataArray(np.arange(8).reshape(4, 2), coords).chunk(time=3)
    result = map_batches(cube, lambda batch: batch.sortby(["time", "band"]), meta=cube)
    xr.testing.assert_equal(result.compute(), cube.compute())
    with pytest.raises(RigError, match="changed the labels in the index 'band'"):
        map_batches(cube, lambda batch: batch.assign_coords(band=["x", "y"]), meta=cube).compute()
