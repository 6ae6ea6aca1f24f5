"""A step with no `meta`, kept columns, and results in other forms, on the synchronous scheduler."""

import asyncio
import functools

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

from dask_rig import OptionError, RigError, StepTimeoutError, bad_rows, map_batches, write

TABLE = pd.DataFrame({"id": np.arange(12) + 100, "text": list("abcdefghijkl"), "x": np.arange(12)})
VECTORS = np.arange(36, dtype="f4").reshape(12, 3)

pytestmark = pytest.mark.filterwarnings("ignore:the step .* has set aside")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture
def frame():
    return dd.from_pandas(TABLE, 3)


def in_parts(batch):
    buffer = np.empty((1, 3), "f4")
    for x in batch.x:
        buffer[:] = VECTORS[x]
        yield {"v": buffer}


async def async_parts(batch):
    for at in range(0, len(batch), 2):
        await asyncio.sleep(0)
        yield pd.DataFrame({"v": list(VECTORS[batch.x.iloc[at : at + 2]])})


@pytest.mark.parametrize(
    "step",
    [
        lambda batch: {"v": VECTORS[batch.x]},
        lambda batch: {"v": list(VECTORS[batch.x])},
        lambda batch: [{"v": row} for row in VECTORS[batch.x]],
        lambda batch: pa.table({"v": list(VECTORS[batch.x])}),
        lambda batch: pd.Series(list(VECTORS[batch.x]), name="v"),
        in_parts,
        async_parts,
    ],
)
@pytest.mark.parametrize("meta", [None, "arrow"])
def test_vectors_become_a_list_column(frame, step, meta):
    kind = pa.list_(pa.float32())
    if meta:
        meta = ("v", kind) if "Series" in step.__code__.co_names else pa.schema({"v": kind})
    result = map_batches(frame, step, batch_size=3, meta=meta, keep=["id", "text"])
    write(result, "written")
    result.to_parquet("dask", write_index=False)
    for path in "written", "dask":
        table = pq.read_table(path)
        assert table.column_names == ["id", "text", "v"] and table["v"].type == kind
        found = pd.read_parquet(path)
        assert (list(found.id), list(found.text)) == (list(TABLE.id), list(TABLE.text))
        np.testing.assert_array_equal(np.stack(found.v), VECTORS)


def test_types_are_found_past_empty_partitions_and_missing_values(frame):
    def step(batch):
        x = batch.x.item()
        return (
            []
            if x < 7
            else [{"n": x, "late": x if x > 7 else None, "tags": ["a"] * (x - 7), "none": None}]
        )

    result = map_batches(frame[frame.x > 4], step, batch_size=1)
    assert list(map(str, result.dtypes)) == [
        "int64",
        "Int64",
        "list<item: string>[pyarrow]",
        "string",
    ]
    assert result.compute().late.to_dict() == {7: None, 8: 8, 9: 9, 10: 10, 11: 11}
    with pytest.raises(OptionError, match="gave no rows"):
        map_batches(frame[frame.x > 99], step)


def test_a_later_batch_that_differs_names_a_meta(frame):
    result = map_batches(frame, lambda b: {"y": [x if x < 8 else x / 2 for x in b.x]})
    with pytest.raises(RigError, match=r"give meta=\{'y': 'float64'\}"):
        result.compute()


def test_images_reach_the_next_step_as_they_were_made(frame):
    images = map_batches(frame, lambda b: b.assign(image=[np.full((2, 2), x, "u1") for x in b.x]))
    sums = map_batches(images, lambda b: np.stack(b.image).sum(axis=(1, 2), dtype=int))
    assert sums.compute().tolist() == list(TABLE.x * 4)
    write(images, "out")
    assert pq.read_table("out")["image"][3].as_py() == [[3, 3], [3, 3]]


def test_a_new_index_and_bad_first_rows(frame):
    def step(batch):
        assert 0 not in batch.x.array
        return batch.set_index("text")

    result = map_batches(frame, step, max_bad_rows=0.1)
    pd.testing.assert_series_equal(
        result.compute().x, TABLE[1:].set_index("text").x, check_index_type=False
    )
    assert [row.index for row in bad_rows() if row.step == "step"] == [0]


def test_arrays_and_xarray_objects():
    array = da.from_array(VECTORS, chunks=(5, 2))
    names = map_batches(array, lambda b: np.array([str(int(row[0])) for row in b]), batch_size=2)
    assert names.compute().tolist() == [str(n) for n in range(0, 36, 3)]

    def halves(batch):
        yield batch[:1, :2]
        yield batch[1:, :2]

    np.testing.assert_array_equal(map_batches(array, halves), VECTORS[:, :2])
    pairs = map_batches(array, halves, meta=pa.list_(pa.float64(), 2))
    assert (pairs.shape, pairs.dtype) == ((12, 2), "f8")

    cube = xr.DataArray(array, {"t": range(12), "band": list("rgb")}, name="light")
    for step in (
        lambda batch: batch.isel(band=[0, 2]) * 2,
        lambda batch: xr.Dataset({"top": batch.max("band"), "all": batch}),
    ):
        xr.testing.assert_equal(map_batches(cube, step, batch_size=2).compute(), step(cube))
    xr.testing.assert_equal(map_batches(cube, lambda b: b.values + 1).compute(), cube + 1)


def test_what_a_bag_step_yields():
    def parts(batch):
        yield batch[:1]
        yield from batch[1:2]
        yield pa.table({"n": batch[2:]})

    assert map_batches(db.range(3, 1), parts).compute() == [0, 1, {"n": 2}]
    assert map_batches(db.range(2, 1), lambda b: ([n] for n in b)).compute() == [[0], [1]]


def test_yielded_records_and_parts_keep_their_labels(frame):
    def records(batch):
        for x in batch.x:
            yield {"n": x, "v": VECTORS[x]}

    def odd_first(batch):
        yield batch[batch.x % 2 == 1]
        yield batch[batch.x % 2 == 0]

    assert map_batches(frame, records).n.compute().equals(TABLE.x.rename("n"))
    assert map_batches(frame, odd_first).x.compute().sort_index().equals(TABLE.x)


@pytest.mark.parametrize("columns", [None, ["x"], ["x", "id", "text"]])
def test_kept_columns_follow_their_rows(columns):
    """Through duplicate labels, a sort, a filter and a bad row."""

    def step(batch):
        assert list(batch) == (columns or list(TABLE)) and 4 not in batch.x.array
        return batch.x[batch.x != 8].sort_values(ascending=False).rename("y")

    frame = dd.from_pandas(TABLE.set_axis([0] * 6 + [1] * 6), 2)
    result = map_batches(frame, step, keep=["text", "id"], columns=columns, max_bad_rows=1)
    assert write(result, "out", write_index=True).bad_rows == 1
    for found in result.compute(), pd.read_parquet("out"):
        assert list(found) == ["text", "id", "y"] and len(found) == 10
        assert list(found.id) == list(found.y + 100) and list(found.index) == list(found.y // 6)


def test_rows_that_cannot_be_traced_get_no_kept_columns(frame):
    with pytest.raises(RigError, match="keep cannot tell"):
        map_batches(frame, lambda b: {"n": [1, 2]}, keep="id").compute()
    with pytest.raises(OptionError, match="returns the column 'id', which keep names too"):
        map_batches(frame, lambda b: b, keep="id")
    whole = {"id": "int64", "n": "int64"}
    with pytest.raises(RigError, match="which keep names too"):
        map_batches(frame, lambda b: {"id": b.x, "n": b.x}, keep="id", meta=whole).compute()
    assert list(map_batches(frame, lambda b: {"n": b.x}, keep="id", meta=whole)) == ["id", "n"]


def test_a_result_is_assigned_to_a_file_that_gave_it_some_columns(frame):
    frame.repartition(npartitions=6).to_parquet("in", write_index=False)
    table = dd.read_parquet("in")
    result = map_batches(table, lambda b: {"y": b.x * 2}, columns="x", keep="id")
    assert table.assign(y=result.y).compute().y.tolist() == list(TABLE.x * 2)


class Client:
    """It notes the most calls in flight."""

    def __init__(self):
        self.loop, self.in_flight = asyncio.get_running_loop(), 0

    async def __call__(self, batch):
        assert asyncio.get_running_loop() is self.loop
        self.in_flight += 1
        seen = self.in_flight
        try:
            await asyncio.sleep(600 if 13 in batch else 0.02)
        finally:
            self.in_flight -= 1
        return [(1 // (n - 7) * 0 + n, seen) for n in batch]

    async def aclose(self):
        open("closed", "w").close()


def test_an_async_step_with_bad_rows_and_a_time_limit(tmp_path):
    options = {"batch_size": 2, "concurrency": 5, "timeout": 1}
    found = map_batches(db.range(40, 1), Client, max_bad_rows=2, **options).compute()
    assert [n for n, _ in found] == [n for n in range(40) if n not in (7, 13)]
    assert max(seen for _, seen in found) == 5 and (tmp_path / "closed").exists()
    late = next(row for row in bad_rows() if row.step == "Client" and row.input == 13)
    assert "timeout=1 s" in late.exception and "await asyncio.sleep" in late.traceback
    with pytest.raises(StepTimeoutError, match="partition 0, rows 0 to 0"):
        map_batches(db.from_sequence([13]), Client, **{**options, "timeout": 0.1}).compute()


def test_a_partial_of_an_async_function_is_async_and_a_lambda_is_not():
    async def add(batch, amount):
        return [n + amount for n in batch]

    assert map_batches(db.range(2, 1), functools.partial(add, amount=1)).compute() == [1, 2]
    with pytest.raises(RigError, match="with async def"):
        map_batches(db.range(2, 1), lambda batch: add(batch, 1)).compute()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"keep": ["ID"]}, "keep has 'ID', which is no column"),
        ({"keep": ["id", "id"]}, "a column twice"),
        ({"columns": []}, "columns is empty"),
        ({"data": dd.from_pandas(TABLE.x, 1), "keep": "x"}, "to_frame"),
        ({"data": db.range(2, 1), "keep": "x"}, "the data is not one"),
        ({"concurrency": 4}, "concurrency is for async steps"),
        ({"step": Client, "concurrency": 0}, "bad concurrency"),
        *(({"workers": n}, "bad workers") for n in (0, 1.5, "2", ["gpu0"])),
        ({"span_partitions": "no"}, "bad span_partitions"),
    ],
)
def test_bad_arguments(frame, arguments, said):
    with pytest.raises(OptionError, match=said):
        map_batches(**{"data": frame, "step": pytest.fail, **arguments})


def test_a_tuple_of_arrays_is_not_taken_for_rows(frame):
    with pytest.raises(RigError, match="a tuple of arrays"):
        map_batches(frame, lambda batch: (batch.x.to_numpy(), batch.id.to_numpy()))
