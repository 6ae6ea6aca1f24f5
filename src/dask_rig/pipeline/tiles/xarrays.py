"""The tiles of an xarray object. The step gets them with their coordinates."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import xarray as xr
from dask.array import Array

from dask_rig.errors import OptionError, RigError
from dask_rig.pipeline.contract import unlike_meta
from dask_rig.pipeline.copying import copy_of
from dask_rig.pipeline.formats import foreign
from dask_rig.pipeline.formats.arrays import ArrayFormat, tensor_in
from dask_rig.pipeline.formats.xarrays import XarraySampler
from dask_rig.pipeline.request import StepRequest
from dask_rig.pipeline.tiles import coordinates, shapes
from dask_rig.pipeline.tiles.arrays import TiledStep, output_like, values_like
from dask_rig.pipeline.tiles.batches import ONLY, Container, Output, Sample
from dask_rig.pipeline.tiles.cutting import Variable
from dask_rig.pipeline.tiles.grid import Grid, Tile, grid_of

#: The dimension along which tiles are stacked.
STACK = "tile"


def map_over(data: Any, request: StepRequest, depth: Any, boundary: Any, meta: Any) -> Any:
    whole = data.to_dataset(name=ONLY) if isinstance(data, xr.DataArray) else data
    grid = grid_of(_chunks_of(whole), depth, boundary)
    if request.batch_size and (STACK in grid or STACK in whole.variables):
        raise OptionError(f"tiles are stacked along {STACK!r}, which the data has; rename that")
    variables = {
        name: Variable(each.dims, each.data if each.chunks else each.values, name in whole.coords)
        for name, each in whole.variables.items()
    }
    container = _Labelled(
        is_stacked=request.batch_size is not None,
        name=data.name if ONLY in whole else None,
        attrs=whole.attrs,
        inputs={n: (own.dims, whole[n].attrs, own.is_coordinate) for n, own in variables.items()},
        tiled=[dim for dim, axis in grid.items() if axis.is_tiled],
    )
    step, result = TiledStep(variables, grid, request), _Result(whole, grid)
    if meta is None:
        result.add_sample(step.sample(container, "'float32' if a result has its tile's shape"))
    else:
        result.add_meta(meta)
    container = replace(container, dims=result.dims, labels=result.labels_to_check())
    dataset = result.dataset(step.arrays(container, result.outputs))
    if ONLY not in dataset:
        return dataset
    return dataset[ONLY].rename(getattr(result.examples.get(ONLY), "name", container.name))


def _chunks_of(whole: Any) -> dict[Any, tuple[int, ...]]:
    """Those of the largest variable that has each dimension."""
    lazy = [each for each in whole.data_vars.values() if isinstance(each.data, Array)]
    if not lazy:
        raise OptionError("the xarray object has no chunks; give it some with data.chunk(...)")
    chunks: dict[Any, tuple[int, ...]] = {}
    for each in sorted(lazy, key=lambda each: -each.ndim):
        chunks = {**chunks, **dict(zip(each.dims, each.chunks, strict=True)), **chunks}
    return {**chunks, **{dim: (size,) for dim, size in whole.sizes.items() if dim not in chunks}}


class _Result:
    """The variables and coordinates of the whole result, as `meta` or a sample shows them."""

    def __init__(self, whole: Any, grid: Grid) -> None:
        self._whole, self._grid = whole, grid
        self.outputs: dict[Any, Output] = {}
        self.dims: dict[Any, tuple[Any, ...]] = {}
        #: The variables that came with labels.
        self.examples: dict[Any, Any] = {}
        self._attrs: dict[Any, Any] = {}
        #: By dimension, for `coordinates.scaled`.
        self._picks: dict[Any, int | None] = {}
        #: The coordinates that the step or `meta` has, and that need not be made.
        self._own: dict[Any, Any] = {}

    def add_meta(self, meta: Any) -> None:
        is_many = isinstance(meta, Mapping)
        self._attrs = meta.attrs if isinstance(meta, xr.Dataset) else {}
        for name, part in (meta if is_many else {ONLY: meta}).items():
            self._add(name, part, {dim: axis.size for dim, axis in self._grid.items()})
            if isinstance(part, xr.DataArray):
                self._own.update((n, each.variable) for n, each in part.coords.items() if each.size)

    def add_sample(self, sample: Sample) -> None:
        self._attrs, tile = sample.attrs, sample.tile
        tiled = {dim for dim, axis in self._grid.items() if axis.is_tiled}
        for name, part in sample.parts.items():
            self._add(name, part, dict(zip(tile.windows, tile.shape, strict=True)))
        for name, part in self.examples.items():
            coords = part.coords.items()
            self._own.update(
                (n, each.variable) for n, each in coords if tiled.isdisjoint(each.dims)
            )
            for dim, scale in self.outputs[name].layout:
                if dim in tiled and dim in part.coords and dim in self._whole.indexes:
                    picks = coordinates.picks_that_give(part[dim].values, tile.values[dim], scale)
                    if not picks:
                        raise _changed_labels(dim)
                    self._picks[dim] = picks[0]

    def _add(self, name: Any, part: Any, sizes: dict[Any, int]) -> None:
        if isinstance(part, xr.DataArray):
            layout = shapes.layout_by_name(part.sizes, sizes, self._grid)
            self.outputs[name], self.dims[name] = Output(layout, values_like(part.data)), part.dims
            self.examples[name] = part
            return
        self.outputs[name] = output_like(part, sizes, self._grid)
        prefix = "channel" if name == ONLY else f"{name}_channel"
        names = (prefix + f"_{count}" * bool(count) for count in itertools.count())
        unused = (each for each in names if each not in self._grid)
        sources = (axis.source for axis in self.outputs[name].layout)
        self.dims[name] = tuple(next(unused) if each is None else each for each in sources)

    def _axes(self) -> dict[Any, shapes.ResultAxis]:
        axes: dict[Any, shapes.ResultAxis] = {}
        for name, output in self.outputs.items():
            for dim, axis in zip(self.dims[name], output.layout, strict=True):
                if axes.setdefault(dim, axis) != axis:
                    raise OptionError(
                        f"the result's variables have different sizes along {dim!r}, which one "
                        "dataset cannot hold; use a step for each size"
                    )
        return axes

    def _coords(self) -> dict[Any, Any]:
        scales = {dim: axis.scale for dim, axis in self._axes().items() if axis.source is not None}
        coords = {}
        for name, each in self._whole.coords.items():
            if all(scales.get(dim) == 1 for dim in each.dims):
                coords[name] = each.variable
            elif each.ndim == 1 and (dim := each.dims[0]) in scales and not each.chunks:
                labels = coordinates.scaled(each.values, scales[dim], self._picks.get(dim))
                coords[name] = xr.Variable(dim, labels, each.attrs)
        return {**coords, **self._own}

    def labels_to_check(self) -> dict[Any, Any]:
        """For each dimension that a tile has all of. None for one that has the tile's own."""
        coords, labels = self._coords(), {}
        for dim, axis in self._axes().items():
            is_tiled = axis.source is not None and self._grid[dim].is_tiled
            if dim in coords and not is_tiled:
                labels[dim] = coords[dim].values
            elif is_tiled and axis.scale == 1 and dim in self._whole.indexes:
                labels[dim] = None
        return labels

    def dataset(self, arrays: dict[Any, Array]) -> Any:
        variables = {
            name: (self.dims[name], array, getattr(self.examples.get(name), "attrs", None))
            for name, array in arrays.items()
        }
        return xr.Dataset(variables, self._coords(), self._attrs)


@dataclass
class _Labelled(Container):
    #: Of the input, if it is a DataArray.
    name: Any
    attrs: dict[Any, Any]
    #: Each variable's dimensions and attributes, and whether it is a coordinate.
    inputs: dict[Any, tuple[tuple[Any, ...], dict[Any, Any], bool]]
    tiled: list[Any]
    #: Of the result, once it is known.
    dims: dict[Any, tuple[Any, ...]] = field(default_factory=dict)
    labels: dict[Any, Any] = field(default_factory=dict)

    def batch(self, tiles: list[Tile]) -> Any:
        variables, coords = dict[Any, Any](), dict[Any, Any]()
        for name, (dims, attrs, is_coordinate) in self.inputs.items():
            if not self.is_stacked or (is_coordinate and set(dims).isdisjoint(self.tiled)):
                own = dims, copy_of(tiles[0].values[name])
            else:
                own = (STACK, *dims), self.values_of(name, tiles)
            (coords if is_coordinate else variables)[name] = *own, copy_of(attrs)
        batch = xr.Dataset(variables, coords, copy_of(self.attrs))
        return batch[ONLY].rename(self.name) if ONLY in batch else batch

    def assemble(self, parts: list[Any]) -> Any:
        first = next(dims for dims, _, is_coordinate in self.inputs.values() if not is_coordinate)
        return XarraySampler(STACK if self.is_stacked else first[0], None).assemble(parts, None)

    def variables_in(self, result: Any, names: list[Any]) -> dict[Any, Any]:
        if foreign.is_model_output(result):
            result = tensor_in(result) if ONLY in names else foreign.fields_of(result, names)
        parts = dict(result) if isinstance(result, Mapping) else {ONLY: result}
        if names and set(parts) != set(names):
            found, wanted = (
                "one array" if ONLY in each else f"the variables {list(each)}"
                for each in (parts, names)
            )
            raise unlike_meta(found, wanted, "change the one or the other")
        return parts

    def for_each_tile(self, part: Any, count: int, like: ArrayFormat) -> list[Any]:
        if not isinstance(part, xr.DataArray):
            return super().for_each_tile(part, count, like)
        part = part.copy(deep=False, data=like.as_block(part.data))
        if self.is_stacked and part.sizes.get(STACK) != count:
            raise RigError(
                f"the step returned the sizes {dict(part.sizes)} for a stack of {count} tiles; "
                f"with batch_size, keep the dimension {STACK!r}"
            )
        return [part.isel({STACK: at}) for at in range(count)] if self.is_stacked else [part]

    def unlabelled(self, name: Any, part: Any, tile: Tile) -> Any:
        if not isinstance(part, xr.DataArray):
            return part
        if set(part.dims) != set(dims := self.dims[name]):
            raise unlike_meta(f"the dimensions {part.dims}", str(dims), "name them alike")
        for dim in self.labels.keys() & part.coords.keys():
            wanted = tile.values[dim] if self.labels[dim] is None else self.labels[dim]
            found = part[dim].values
            if found.shape == wanted.shape and not coordinates.are_alike(found, wanted):
                raise _changed_labels(dim)
        return part.transpose(*dims).data


def _changed_labels(dim: Any) -> RigError:
    return RigError(
        f"the step changed the labels of {dim!r}, so its tiles cannot be put together; keep them "
        "and their order, or return plain arrays"
    )
