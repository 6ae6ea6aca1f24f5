"""`map_tiles` against the same step over the whole array, on the synchronous scheduler."""

import asyncio
import collections
import functools
import math
import time

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import ndimage

from dask_rig import OptionError, RigError, WriteError, bad_rows, map_tiles, write
from dask_rig.pipeline.tiles import rereading

IMAGE = np.random.default_rng(0).random((3, 22, 28), "float32")
PAD_MODES = {"reflect": "symmetric", "nearest": "edge", "periodic": "wrap"}

pytestmark = pytest.mark.filterwarnings("ignore:the step .* has set aside")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture
def image():
    return da.from_array(IMAGE, (1, 8, 8))


@pytest.fixture
def scene():
    coords = {
        "band": ["red", "green", "blue"],
        "y": 5e6 - 10.0 * np.arange(22),
        "x": pd.date_range("2020", periods=28, unit="s"),
        "latitude": (("y", "x"), IMAGE[0]),
        "crs": 32633,
    }
    dims, attrs = ("band", "y", "x"), {"unit": "K"}
    return xr.DataArray(IMAGE, coords, dims, "scene", attrs).chunk(band=1, y=8, x=8)


def blur(values):
    return ndimage.uniform_filter(values, 3, mode="constant", axes=(-2, -1))


def stacked(step):
    return lambda stack: np.stack(list(map(step, stack)))


class Source:
    """An array on disk, which counts the elements that are read."""

    def __init__(self, values):
        self.values, self.read = values, collections.Counter()
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim

    def __getitem__(self, where):
        self.read[self.values[where].shape] += 1
        return self.values[where]


@st.composite
def axes(draw):
    chunks = draw(st.lists(st.integers(0, 4), min_size=1, max_size=3).filter(sum))
    depth = draw(st.tuples(st.integers(0, 4), st.integers(0, 4)))
    return tuple(chunks), depth, draw(st.sampled_from(["none", *PAD_MODES, 7, -2]))


@settings(max_examples=50, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(axes(), min_size=1, max_size=3), st.sampled_from([None, 1, 3]), st.booleans())
def test_any_tiling_gives_the_result_of_the_whole(axes, batch_size, rereads):
    chunks, depths, boundaries = zip(*axes, strict=True)
    shape = tuple(map(sum, chunks))
    values = np.random.default_rng(0).integers(1000, size=shape)

    def step(tile):
        """Each element depends on all that lie within the depths, and on where they are."""
        for axis, (before, after) in enumerate(depths):
            weights = [0] * after + list(range(1, before + after + 2)) + [0] * before
            tile = ndimage.correlate1d(tile, weights, axis, mode="constant", cval=3)
        return tile

    padded, kept = values, []
    for axis, (_, depth, boundary) in enumerate(axes):
        widths = [(0, 0)] * len(axes)
        widths[axis] = (0, 0) if boundary == "none" else depth
        how = {"mode": PAD_MODES[boundary]} if boundary in PAD_MODES else {}
        how = {"constant_values": boundary} if isinstance(boundary, int) else how
        padded = np.pad(padded, widths, **how)
        kept.append(slice(widths[axis][0], widths[axis][0] + shape[axis]))

    with pytest.MonkeyPatch.context() as patch:
        for limit in ("_MOST_BYTES", "_MOST_CHUNKS") * rereads:
            patch.setattr(rereading, limit, 0)
        result = map_tiles(
            da.from_array(Source(values), chunks, name=False),
            stacked(step) if batch_size else step,
            depth=depths,
            boundary=boundaries,
            batch_size=batch_size,
        )
    np.testing.assert_array_equal(result, step(padded)[tuple(kept)], strict=True)


def enlarge(values):
    return blur(values).repeat(2, -1).repeat(2, -2)


def needs_multiples_of_4(tile):
    height, width = tile.shape[-2:]
    padded = np.pad(tile, [(0, 0), (0, -height % 4), (0, -width % 4)])
    pooled = padded.reshape(3, -1, 4, padded.shape[-1] // 4, 4).max(axis=(2, 4))
    return blur(pooled).repeat(4, -1).repeat(4, -2)[:, :height, :width]


@pytest.mark.parametrize(
    ("step", "meta"),
    [
        (blur, "float32"),
        (lambda tile: blur(tile) / tile.sum(0), np.array((), "f4")),
        (lambda tile: blur(tile).argmax(0), np.empty((0, 0), int)),
        (lambda tile: blur(tile)[[0, 1, 2, 0, 1]], np.empty((5, 0, 0), "f4")),
        (lambda tile: np.stack([blur(tile), tile], -1), np.empty((3, 0, 0, 2), "f4")),
        (lambda tile: np.moveaxis(blur(tile), 0, -1), np.empty((0, 0, 3), "f4")),
        (enlarge, da.empty((3, 44, 56), dtype="f4")),
        (lambda tile: blur(tile)[0, ::2, ::4], da.empty((11, 7), dtype="f4")),
        (needs_multiples_of_4, np.float32),
    ],
)
def test_other_channels_and_scales(image, step, meta):
    """The channels are in three chunks, and a tile has them all."""
    for options in {}, {"meta": meta}, {"batch_size": 2}:
        own = stacked(step) if "batch_size" in options else step
        result = map_tiles(image, own, depth={1: 4, -1: 4}, **options)
        assert result.npartitions == 12 and result.dtype == step(IMAGE).dtype
        np.testing.assert_allclose(result, step(IMAGE), atol=1e-6, strict=True)


@pytest.mark.parametrize("shape", [(3, 6, 28), (3, 6, 8)])
def test_an_axis_in_one_chunk_is_scaled_too(shape):
    values = IMAGE[tuple(map(slice, shape))]
    result = map_tiles(da.from_array(values, 8), enlarge, depth=1)
    np.testing.assert_allclose(result, enlarge(values), atol=1e-6, strict=True)


def test_a_step_owns_its_tile_and_its_result():
    buffer, masked = np.ma.zeros((1, 10, 10), "f4"), np.ma.masked_less(IMAGE[:, :16, :16], 0.1)

    def in_place(tile):
        tile += 1
        buffer[:] = tile
        return buffer

    async def in_parts(tile):
        await asyncio.sleep(0)
        for half in tile[:, :5], tile[:, 5:]:
            yield half[0]

    data = da.from_array(masked.copy(), (1, 8, 8)).persist()
    found = map_tiles(data, in_place, depth=(0, 1, 1), boundary=(None, 0, "reflect")).compute()
    assert (
        found.tolist() == (masked + np.float32(1)).tolist()
        and data.compute().tolist() == masked.tolist()
    )
    found = map_tiles(data[:1], in_parts, depth={1: 1, 2: 1}).compute()
    assert found.tolist() == masked[0].tolist()


def smooth(data):
    return data.rolling(y=3, x=3, center=True, min_periods=1).mean()


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize(
    "step",
    [
        smooth,
        lambda data: smooth(data).max("band").transpose("x", "y", ..., transpose_coords=False),
        lambda data: data.sel(band=["blue", "red"]).rename("two") * data.latitude,
        lambda data: xr.Dataset({"a": smooth(data), "b": data.idxmax("band")}, attrs={"by": "me"}),
        lambda data: data.drop_vars("latitude").coarsen(y=2, x=2).mean(),
        lambda data: data.drop_vars("latitude").isel(x=slice(1, None, 2)),
    ],
)
def test_xarray_gives_the_result_of_the_whole(scene, step, batch_size):
    expected = step(scene.compute())
    for meta in None, expected.chunk():
        options = {"depth": {"y": 2, "x": 2}, "batch_size": batch_size, "meta": meta}
        result = map_tiles(scene, step, **options)
        xr.testing.assert_allclose(result.compute(), expected, rtol=0, atol=1e-5)
        assert result.attrs == expected.attrs
        assert getattr(result, "name", None) == getattr(expected, "name", None)


def test_xarray_names_and_labels_a_plain_result(scene):
    depth = {"y": 1, "x": 1}
    result = map_tiles(scene, lambda tile: enlarge(tile.values)[:2], depth=depth, boundary=0)
    assert result.dims == ("channel", "y", "x") and set(result.coords) == {"y", "x", "crs"}
    np.testing.assert_allclose(result, enlarge(IMAGE)[:2], atol=1e-6)
    np.testing.assert_array_equal(result.y, 5e6 + 2.5 - 5 * np.arange(44))
    assert result.indexes["x"].equals(pd.date_range("2019-12-31 18:00", periods=56, freq="12h"))
    write(result, "out.zarr", progress=False)
    xr.testing.assert_identical(xr.open_dataarray("out.zarr", engine="zarr"), result.compute())

    mask = scene[0].drop_vars("band").chunk(y=5, x=20) > 0.5
    dataset = xr.Dataset({"mask": mask, "image": scene, "gain": ("band", [1, 2, 3])})

    def masked(tile):
        return {"total": blur((tile.image * tile.mask * tile.gain).sum("band").values)}

    result = map_tiles(dataset, masked, depth=depth)
    assert result.total.chunks == scene.chunks[1:]
    np.testing.assert_allclose(result.total, masked(dataset)["total"], atol=1e-6)


def test_a_dataset_is_written_a_tile_at_a_time(scene, tmp_path, monkeypatch):
    """Not a variable at a time, which would hold every result of the step until the last."""
    monkeypatch.setattr("dask_rig.writing.execution.CPU_COUNT", 1)
    result = map_tiles(
        scene.drop_vars(["latitude", "band"]),
        lambda tile: {"sum": tile.sum("band").values, "blurred": blur(tile.values)},
        depth={"y": 1, "x": 1},
    )
    write(result, "out", progress=False)
    xr.testing.assert_identical(xr.open_zarr("out"), result)
    first, last = tmp_path / "out/blurred/c/0/0/0", tmp_path / "out/sum/c/2/3"
    assert first.stat().st_mtime_ns < last.stat().st_mtime_ns


def test_a_bad_tile_is_filled_and_recorded():
    values = IMAGE[0].copy()
    values[12, 12], values[3, 3] = -1, -2

    def step(stack):
        if stack.min() == -1:
            raise ValueError("negative")
        time.sleep(60 * (stack.min() == -2))
        return stack * 2

    data, limits = da.from_array(values, 8), {"max_bad_rows": 2, "fill_value": np.nan}
    result = map_tiles(data, step, depth=1, batch_size=2, timeout=1, meta=data, **limits)
    assert write(result, "out.zarr", progress=False).bad_rows == 2
    expected = values * 2
    expected[8:16, 8:16] = expected[:8, :8] = np.nan
    np.testing.assert_array_equal(zarr.open("out.zarr"), expected)
    slow, failed = bad_rows("out.zarr")
    assert slow.index == [[0, 8], [0, 8]] and "StepTimeoutError" in slow.exception
    assert "tile [8:16, 8:16]" in str(failed)
    with pytest.raises(ValueError, match=r"negative \(in the step step, tile \[0:8, 0:8\]\)"):
        map_tiles(data[8:, 8:], step, depth=1)


def test_only_cheap_reads_are_repeated_and_only_for_edges(monkeypatch):
    monkeypatch.setattr(rereading, "_MOST_BYTES", 0)
    source, calls = Source(np.arange(12 * 40).reshape(12, 40)), []
    data = da.from_array(source, 4, name=False, meta=source.values)

    def reads(array):
        source.read.clear()
        result = map_tiles(array, blur, depth=1, meta=array).compute()
        found = dict(source.read)
        np.testing.assert_allclose(result, blur(array.compute()))
        return found

    assert reads(data) == {(4, 4): 30, (1, 4): 40}
    assert reads((data.astype("f8") / 255).clip(0, 1)) == {(4, 4): 70}
    assert reads(data[:, :32]) == {(4, 4): 24}
    assert reads(data.map_blocks(lambda block: calls.append(1) or block, meta=data)) == {(4, 4): 30}
    assert reads(data - data.max()) == {(4, 4): 30} and len(calls) == 60


def test_a_write_resumes_and_notices_another_depth(tmp_path, monkeypatch):
    monkeypatch.setattr(rereading, "_MOST_BYTES", 0)
    da.from_array(IMAGE[0], (8, 3)).to_zarr("in.zarr")

    def run(depth):
        result = map_tiles(da.from_zarr("in.zarr"), blur, depth=depth)
        return write(result, "out.zarr", progress=False)

    assert run(1).partitions == 30
    (marker,) = tmp_path.glob("out.zarr/_dask_rig/*/0-*-0-*")
    marker.unlink()
    (tmp_path / "out.zarr/c/0/0").unlink()
    assert 0 < run(1).resumed < 30
    np.testing.assert_allclose(zarr.open("out.zarr"), blur(IMAGE[0]), atol=1e-6)
    with pytest.raises(WriteError, match="changed"):
        run(2)


def never(tile):
    raise AssertionError("work was started")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"array": IMAGE}, "not a numpy.ndarray; make one"),
        ({"array": xr.DataArray(IMAGE)}, "has no chunks"),
        ({"array": da.ones((0, 4))}, "has no tiles"),
        ({"array": da.ones(4)[da.ones(4) > 0]}, "compute_chunk_sizes"),
        ({"array": da.ones((999, 999, 999), chunks=(1, 999, 500)), "depth": {2: 1}}, "add 0: 0"),
        ({"depth": -1}, "bad depth -1"),
        ({"depth": 0.5}, "bad depth 0.5"),
        ({"depth": None}, "bad depth None"),
        ({"depth": (2, 2)}, "depth has 2 values, and the array has 3 axes"),
        ({"depth": {"y": 2}}, r"names 'y', which the array lacks; choose from \[0, 1, 2\]"),
        ({"depth": {2: 1, -1: 2}}, "names axis 2 twice"),
        ({"boundary": "mirror"}, "bad boundary 'mirror'; give 'none', 'reflect'"),
        ({"array": da.ones(4, dtype="u1"), "boundary": math.nan}, "does not fit the array's uint8"),
        ({"meta": "flaot"}, "bad meta 'flaot'; give a dtype"),
        ({"meta": np.empty((0, 5))}, "a 0 for each of the 3 tiled axes"),
        ({"meta": da.empty((3, 11, 14))}, r"2 times smaller along axis 1.*multiples of 2"),
        ({"meta": da.empty((3, 23, 28))}, "does not follow the tiled axes"),
        ({"meta": np.empty((3, 10, 10))}, "does not show which axes are tiled"),
        ({"step": lambda tile, model: tile}, "with just a batch .*'model'.*functools.partial"),
        ({"step": type("Step", (), {"__call__": lambda self: 0})}, "with just a batch"),
        ({"array": never, "step": IMAGE}, "is a ndarray, which cannot be called; give the data"),
        ({"max_bad_rows": 1}, "give fill_value"),
        ({"meta": "uint8", "max_bad_rows": 1, "fill_value": -1}, "does not fit the result's"),
        ({"batch_size": 0}, "bad batch_size"),
    ],
)
def test_bad_arguments(image, options, message):
    with pytest.raises(OptionError, match=message):
        map_tiles(**{"array": image, "step": never, "depth": 1, **options})


def test_results_that_cannot_be_put_together(image, scene):
    def fails(message, data, step, **options):
        with pytest.raises(RigError, match=message):
            map_tiles(data, step, **{"depth": {1: 1, 2: 1}, **options}).compute()

    fails("overlap included", image, lambda tile: tile[:, 1:-1, 1:-1])
    fails("cannot be told from the channels", image, lambda tile: np.ones((9, 9, 9, 9)))
    fails(r"\(1, \d+, \d+\) for a tile of .* promised", image, lambda tile: tile[:1], meta=image)
    fails("give meta the dtype float32", image, blur, meta=int)
    fails("returned a NoneType", image, lambda tile: None)
    fails("for a stack of 1 tiles", image, lambda stack: stack[0], batch_size=2)
    fails("lacks the dimension 'x'", scene, lambda tile: tile.mean("x"))
    fails("keep the dimension 'tile'", scene, lambda stack: stack.mean("tile"), batch_size=2)
    for dim, meta in ("y", None), ("y", scene), ("band", scene):
        step = functools.partial(xr.DataArray.sortby, variables=dim)
        fails(f"changed the labels of '{dim}'", scene, step, meta=meta)
