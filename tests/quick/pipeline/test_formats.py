"""What `map_batches` makes of each kind of collection, on Dask's synchronous scheduler."""

import threading
import traceback

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

from dask_rig import OptionError, RigError, RigWarning, map_batches

TABLE = pd.DataFrame({"x": np.arange(20), "y": np.arange(20) / 2}, index=np.arange(20) * 10)
MATRIX = np.arange(120.0).reshape(20, 6)


@pytest.fixture(autouse=True)
def no_cluster():
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture
def frame():
    return dd.from_pandas(TABLE, npartitions=4)


@pytest.fixture
def array():
    return da.from_array(MATRIX, chunks=(7, 4))


@pytest.fixture
def cube():
    coords = {"time": pd.date_range("2020", periods=20), "band": list("abcdef")}
    cube = xr.DataArray(MATRIX, coords, ("time", "band"), name="light", attrs={"unit": "lx"})
    return cube.assign_coords(site=("time", np.arange(20))).chunk(time=7, band=4)


class Scale:
    made = 0

    def __init__(self, factor, offset=0):
        Scale.made += 1
        self.factor, self.offset = factor, offset

    def __call__(self, batch):
        return batch * self.factor + self.offset


def same(batch):
    return batch


def test_a_class_is_made_once_and_only_when_computed(frame):
    before = Scale.made
    arguments = {"init_args": [dask.delayed(abs)(-2)], "init_kwargs": {"offset": 1}}
    result = map_batches(frame, Scale, batch_size=2, meta=frame, **arguments)
    assert (Scale.made, result.divisions) == (before, frame.divisions)
    pd.testing.assert_frame_equal(result.compute(), TABLE * 2 + 1)
    assert Scale.made == before + 1


def test_steps_that_differ_only_in_arguments_are_apart(array):
    results = [map_batches(array, Scale, init_args=(n,), meta=array) for n in (2, 3)]
    assert [each.sum() for each in dask.compute(*results)] == [MATRIX.sum() * n for n in (2, 3)]


@pytest.mark.parametrize(("batch_size", "sizes"), [(None, [5]), (2, [2, 2, 1]), (9, [5])])
def test_batch_sizes(batch_size, sizes):
    bag = db.from_sequence(range(10), npartitions=2).map(abs)
    assert map_batches(bag, lambda b: [len(b)], batch_size=batch_size).compute() == sizes * 2


@pytest.mark.parametrize(
    "step",
    [
        lambda batch: pd.DataFrame({"z": batch.x.to_numpy() + 1}),
        lambda batch: {"z": batch.x.to_numpy() + 1},
        lambda batch: batch[["x"]].to_numpy() + 1,
        lambda batch: [{"z": x + 1} for x in batch.x],
    ],
)
def test_a_result_without_an_index_gets_its_batchs(frame, step):
    result = map_batches(frame, step, batch_size=3, meta={"z": "int64"})
    assert result.loc[120:130].z.compute().to_dict() == {120: 13, 130: 14}


def test_a_frame_goes_on_to_filters_joins_and_columns(frame):
    series = map_batches(frame, lambda b: (b.x + b.y).to_numpy(), meta=("z", "float64"))
    both = frame.assign(z=series)
    assert both[both.x > 17].z.compute().tolist() == [27, 28.5]
    names = pd.DataFrame({"x": [2], "name": ["two"]})
    assert both.merge(names).z.compute().tolist() == [3]
    assert series.head(2).tolist() == [0, 1.5]


def test_a_step_may_change_the_rows_or_the_index(frame):
    odd = map_batches(frame, lambda batch: batch[batch.x % 2 == 1], meta=frame)
    counts = map_batches(frame, lambda batch: {"n": [len(batch)]}, meta={"n": "int64"})
    by_y = map_batches(frame, lambda batch: batch.set_index("y"), meta=TABLE.set_index("y"))
    assert len(odd) == 10
    assert counts.n.compute().tolist() == [5] * 4
    assert by_y.loc[9.5].x.compute().tolist() == [19]


def test_a_step_gets_all_columns_of_a_file_and_no_empty_batch(frame, tmp_path):
    frame.to_parquet(tmp_path)
    read = dd.read_parquet(tmp_path)
    result = map_batches(read[read.x > 16], lambda b: b.assign(y=b.x.iloc[0]), meta=read)
    assert result.y.compute().tolist() == [17] * 3


def test_embeddings_reach_parquet(frame, tmp_path):
    meta = {"embedding": pd.ArrowDtype(pa.list_(pa.float32()))}
    result = map_batches(frame, lambda b: {"embedding": b.to_numpy("f4")}, batch_size=2, meta=meta)
    result.to_parquet(tmp_path)
    np.testing.assert_array_equal(np.stack(pd.read_parquet(tmp_path).embedding), TABLE)


def test_an_array_gets_whole_rows(array):
    sums = map_batches(array, lambda b: b.sum(axis=1), batch_size=3, meta=np.empty(0, "f4"))
    pairs = map_batches(array, lambda b: b.reshape(-1, 2, 3), meta=np.empty((0, 2, 3)))
    assert (sums.chunks, sums.compute().dtype) == (((7, 7, 6),), "f4")
    np.testing.assert_array_equal(sums, MATRIX.sum(axis=1))
    np.testing.assert_array_equal(pairs[5:9, 1], MATRIX[5:9, 3:])
    np.testing.assert_array_equal(map_batches(array, same, meta=float), MATRIX)


def test_an_array_of_unknown_length(frame):
    result = map_batches(frame.values, lambda batch: batch[:1], meta=float)
    assert result.compute()[:, 0].tolist() == [0, 5, 10, 15]


def test_a_step_may_reuse_its_buffer(array):
    buffer = np.empty((1, 6))
    result = map_batches(array, lambda b: np.add(b, 0, out=buffer), batch_size=1, meta=array)
    np.testing.assert_array_equal(result, MATRIX)


def test_a_data_array_keeps_its_labels(cube):
    xr.testing.assert_identical(map_batches(cube, same, batch_size=3, meta=cube), cube)
    days = map_batches(cube, lambda batch: batch.time.dt.day + batch.site, meta=np.empty(0, int))
    assert days.sel(time="2020-01-09").compute().item() == 17
    meta = xr.DataArray(np.empty((2, 0)), {"end": ["low", "high"]}, ("end", "time"), "ends")
    ends = map_batches(cube, lambda batch: batch.to_numpy()[:, [0, -1]], meta=meta)
    assert (ends.name, ends.dims, set(ends.coords)) == ("ends", meta.dims, {"end", "time", "site"})
    np.testing.assert_array_equal(ends.sel(end="high"), MATRIX[:, -1])


def test_a_dataset(cube):
    def weigh(batch):
        return xr.Dataset({"total": (batch.light * batch.weight).sum("band") + batch.dark})

    data = xr.Dataset({"light": cube, "dark": cube.isel(band=0, drop=True).chunk(time=3)})
    data["weight"] = "band", da.arange(6, chunks=2)
    result = map_batches(data, weigh, batch_size=4, meta=weigh(data))
    xr.testing.assert_equal(result.compute(), weigh(data).compute())


def test_a_batch_is_halved_until_it_fits_and_stays_so():
    class OutOfMemoryError(RuntimeError):
        pass

    def step(batch):
        if len(batch) > 3:
            raise OutOfMemoryError
        return [(item, len(batch)) for item in batch]

    with pytest.warns(RigWarning, match="batch of 12 rows.*batch_size=3") as warned:
        result = map_batches(db.range(24, npartitions=2), step).compute()
    assert (result, len(warned)) == ([(item, 3) for item in range(24)], 1)


@pytest.mark.parametrize(
    "error",
    [ValueError("bad"), KeyError("bad"), OSError(2, "bad"), MemoryError("CUDA out of memory")],
)
def test_an_error_keeps_its_type_and_says_where(error):
    def fussy(batch):
        if 13 in batch:
            raise error
        return batch

    with pytest.raises(type(error), match="step fussy, partition 2, rows 3 to 3") as raised:
        map_batches(db.range(20, npartitions=4), fussy, batch_size=1).compute()
    assert traceback.extract_tb(raised.tb)[-1].name == "fussy"


def test_a_result_unlike_meta_is_refused_with_the_fix(frame, array, cube):
    for result, said in [
        (map_batches(frame, same, meta={"z": int}), "give meta={'x': 'int64', 'y': 'float64'}"),
        (map_batches(frame, lambda b: None, meta=frame), "returned a NoneType"),
        (map_batches(array, lambda b: b[:, :2], meta=array), "np.empty((0, 2), 'float64')"),
        (map_batches(array, lambda b: b / 2, meta=int), "np.empty((0, 6), 'float64')"),
        (map_batches(array, lambda b: b[:1], meta=array), "return one for each"),
        (map_batches(cube, lambda b: b.sum("band"), meta=cube), "the dimensions ('time',)"),
        (map_batches(db.range(4, 2), lambda b: {"a": b}), "return a list"),
    ]:
        with pytest.raises(RigError, match="partition") as raised:
            result.compute()
        assert said in str(raised.value)


def test_with_no_scheduler_meta_is_asked_for(frame, array, cube):
    for data in frame, array, cube:
        with dask.config.set(scheduler=None), pytest.raises(OptionError, match="or give meta"):
            map_batches(data, same)
        with pytest.raises(OptionError, match="bad meta"):
            map_batches(data, same, meta="nonsense")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"data": TABLE}, "not a pandas.DataFrame"),
        ({"data": xr.DataArray(MATRIX)}, "has no chunks"),
        ({"step": 3}, "cannot be called"),
        ({"step": dict}, "__call__"),
        ({"step": Scale}, "missing a required argument"),
        ({"step": Scale, "init_args": "model.pt"}, "give a tuple"),
        ({"step": Scale, "init_args": (threading.Lock(),)}, "cannot be sent"),
        ({"init_kwargs": {"a": 1}}, "are for a class"),
        *(({"batch_size": size}, "bad batch_size") for size in (0, 1.5, True, "8")),
        *(({"on": on}, "bad on") for on in ("tpu", 1, {}, {"GPU": 0}, {"GPU": "many"})),
    ],
)
def test_bad_arguments(arguments, said):
    with pytest.raises(OptionError, match=said):
        map_batches(**{"data": db.range(4, 2), "step": same, **arguments})
