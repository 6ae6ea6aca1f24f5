"""The tiles of a plain array, and a step's tasks over the tiles of any kind."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from dask.array import Array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_rig._upstream.graphs import Task, TaskRef, meta_of
from dask_rig.errors import OptionError
from dask_rig.pipeline.copying import is_on_device
from dask_rig.pipeline.formats.arrays import ArrayFormat
from dask_rig.pipeline.layer import StepLayer
from dask_rig.pipeline.request import StepRequest
from dask_rig.pipeline.sampling import samples_of
from dask_rig.pipeline.tiles import shapes
from dask_rig.pipeline.tiles.batches import ONLY, Container, Output, Sample, TileFormat, TileSampler
from dask_rig.pipeline.tiles.cutting import Variable, cut
from dask_rig.pipeline.tiles.grid import Grid, grid_of


def map_over(array: Array, request: StepRequest, depth: Any, boundary: Any, meta: Any) -> Array:
    grid = grid_of(dict(enumerate(array.chunks)), depth, boundary)
    step = TiledStep({ONLY: Variable(tuple(grid), array)}, grid, request)
    container = Container(is_stacked=request.batch_size is not None)
    if meta is None:
        tile, parts, _ = step.sample(container, "'float32' if a result has its tile's shape")
        output = output_like(parts[ONLY], dict(enumerate(tile.shape)), grid)
    elif not isinstance(meta, Array) and _is_one_result(meta, array.shape):
        raise OptionError(
            f"meta's shape {meta.shape} does not show which axes are tiled; give {shapes.EXAMPLE}"
        )
    else:
        output = output_like(meta, dict(enumerate(array.shape)), grid)
    return step.arrays(container, {ONLY: output})[ONLY]


def _is_one_result(meta: Any, whole: tuple[int, ...]) -> bool:
    """Its lengths would be taken for those of the whole result."""
    shape = () if isinstance(meta, type) else getattr(meta, "shape", ())
    return bool(shape) and all(shape) and shape != whole


def output_like(example: Any, sizes: dict[Any, int], grid: Grid) -> Output:
    """From `meta` or from a result, for an input of these sizes."""
    shape = None if isinstance(example, type) else getattr(example, "shape", None)
    layout = shapes.layout_of_meta(shape or (0,) * len(sizes), sizes, grid)
    return Output(layout, values_like(example))


def values_like(example: Any) -> ArrayFormat:
    try:
        values = ArrayFormat.from_meta(example, like=(0,))
    except OptionError:
        raise OptionError(f"bad meta {example!r:.80}; give a dtype, or {shapes.EXAMPLE}") from None
    # The next tile may have longer strings.
    return replace(values, dtype=np.dtype(object) if values.dtype.kind in "SU" else values.dtype)


class TiledStep:
    def __init__(self, variables: dict[Any, Variable], grid: Grid, request: StepRequest) -> None:
        self._tiles, self._grid, self._request = cut(variables, grid), grid, request
        lazy = (each.data for each in variables.values() if isinstance(each.data, Array))
        self._has_device_data = any(is_on_device(meta_of(each)) for each in lazy)

    def sample(self, container: Container, example: str) -> Sample:
        sampler, is_device = TileSampler(container), self._has_device_data
        samples = samples_of(self._request, sampler, [self._tiles], None, is_device, example)
        return Sample(*samples[0])

    def arrays(self, container: Container, outputs: dict[Any, Output]) -> dict[Any, Array]:
        for output in outputs.values():
            output.values.set_fill_value(self._request.fill_value)
        is_device = self._has_device_data or any(o.values.is_on_device for o in outputs.values())
        layer = StepLayer(self._request, TileFormat(container, outputs), is_device)
        inputs = [TaskRef((self._tiles.name, at)) for at in range(self._tiles.npartitions)]
        source, graph = layer.over([self._tiles], inputs)
        return {name: self._array(graph, source, name, each) for name, each in outputs.items()}

    def _array(self, graph: Any, source: str, variable: Any, output: Output) -> Array:
        name, grid, tasks = f"tiles-{tokenize(source, variable)}", self._grid, {}
        positions = itertools.product(*(range(len(axis.chunks)) for axis in grid.values()))
        for number, position in enumerate(positions):
            along = dict(zip(grid, position, strict=True))
            key: Any = (name, *(along.get(axis.source, 0) for axis in output.layout))
            tasks[key] = Task(key, _block_of, TaskRef((source, number)), variable)
        graph = HighLevelGraph(
            {**graph.layers, name: MaterializedLayer(tasks)}, {**graph.dependencies, name: {source}}
        )
        chunks = tuple(axis.chunks_in(grid) for axis in output.layout)
        meta = replace(output.values, row_shape=(0,) * (len(chunks) - 1)).empty()
        return Array(graph, name, chunks, meta=meta)


def _block_of(results: list[dict[Any, Any]], variable: Any) -> Any:
    return results[0][variable]
