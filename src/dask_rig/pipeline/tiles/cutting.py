"""The tasks that make each tile from its own chunk and the edges of its neighbours."""

import bisect
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from dask.array import Array
from dask.array.chunk import getitem
from dask.array.core import concatenate3
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.utils import format_bytes

from dask_rig._upstream.graphs import Task, TaskRef
from dask_rig.errors import OptionError
from dask_rig.pipeline.formats.casting import cast_exactly
from dask_rig.pipeline.tiles.grid import Axis, Grid, Tile, Window, named
from dask_rig.pipeline.tiles.rereading import Rereader

_PAD_MODES: dict[str, Any] = {"reflect": "symmetric", "nearest": "edge"}
# Of a tile that is made of several chunks because `depth` leaves an axis out.
_MOST_JOINED_BYTES = 256 << 20


class Variable(NamedTuple):
    dims: tuple[Any, ...]
    #: A Dask array, or one that is in memory.
    data: Any
    is_coordinate: bool = False


def cut(variables: Mapping[Any, Variable], grid: Grid) -> Array:
    """A collection with a partition for each tile, which is a list of that one `Tile`."""
    token = tokenize(dict(variables), grid)
    name, tasks = f"tile-{token}", dict[Any, Any]()
    cutters = [
        _Cutter(each, grid, tokenize(token, at), tasks)
        for at, each in enumerate(variables.values())
    ]
    for number, own in enumerate(itertools.product(*(axis.windows() for axis in grid.values()))):
        windows = dict(zip(grid, own, strict=True))
        values = [cutter.values_in(windows) for cutter in cutters]
        key = name, number
        tasks[key] = Task(key, _tile_of, windows, list(variables), *values)
    lazy: Any = [each.data for each in variables.values() if isinstance(each.data, Array)]
    count = math.prod(len(axis.chunks) for axis in grid.values())
    graph = HighLevelGraph.from_collections(name, tasks, lazy)
    return Array(graph, name, ((1,) * count,), meta=np.empty(0, object))


class _Piece(NamedTuple):
    """Of a chunk, along one axis."""

    chunk: int
    start: int
    stop: int
    #: How many chunks it lies after the tile's own.
    offset: int


class _Cutter:
    """For one variable. It adds the tasks that slice edges, so that no whole neighbour is sent."""

    def __init__(self, variable: Variable, grid: Grid, token: str, tasks: dict[Any, Any]) -> None:
        self._dims, self._data = variable.dims, variable.data
        self._token, self._tasks = token, tasks
        axes = [grid[dim] for dim in variable.dims]
        self._boundaries = [_boundary_for(variable, axis) for axis in axes]
        self._rereader, chunks = None, [(axis.size,) for axis in axes]
        if isinstance(self._data, Array):
            _check_size(variable, axes)
            self._rereader, chunks = Rereader(self._data, axes, token, tasks), self._data.chunks
        self._plans = [_plan(axis, own) for axis, own in zip(axes, chunks, strict=True)]

    def values_in(self, windows: dict[Any, Window]) -> Any:
        """A task for them, unless they are in memory."""
        plans = [own[windows[dim]] for dim, own in zip(self._dims, self._plans, strict=True)]
        counts = tuple(len(pieces) for pieces, _ in plans)
        padding = tuple(zip((widths for _, widths in plans), self._boundaries, strict=True))
        sources = map(self._source_of, itertools.product(*(pieces for pieces, _ in plans)))
        blocks, bounds = zip(*sources, strict=True)
        if self._rereader is None:
            return _joined(counts, bounds, padding, *blocks)
        return Task(None, _joined, counts, bounds, padding, *blocks)

    def _source_of(self, pieces: tuple[_Piece, ...]) -> tuple[Any, tuple[tuple[int, int], ...]]:
        """A block that has them, and where they are in it."""
        bounds = [(each.start, each.stop) for each in pieces]
        if self._rereader is None:
            return self._data, tuple(bounds)
        position, offsets = [p.chunk for p in pieces], [p.offset for p in pieces]
        key, reread = self._rereader.key_of(position, offsets)
        # A corner comes out of an edge that another tile needs too.
        if sliced := reread or [axis for axis, offset in enumerate(offsets) if offset][:1]:
            where, sides = [slice(None)] * len(pieces), ""
            for axis in sliced:
                start, stop = bounds[axis]
                where[axis], bounds[axis] = slice(start, stop), (0, stop - start)
                sides += f"{axis}{offsets[axis]:+}[{start}:{stop}]"
            source, key = key, (f"edge-{sides}-{self._token}", *position)
            self._tasks[key] = Task(key, getitem, TaskRef(source), tuple(where))
        return TaskRef(key), tuple(bounds)


def _plan(axis: Axis, chunks: tuple[int, ...]) -> dict[Window, tuple[list[_Piece], Any]]:
    """For each tile along an axis, its pieces and the widths of its padding."""
    starts, plans = [0, *itertools.accumulate(chunks)], {}

    def chunk_at(element: int) -> int:
        return bisect.bisect_right(starts, element) - 1

    for window in axis.windows():
        (parts, widths), pieces = axis.sources(window), []
        first, last = chunk_at(window.start), chunk_at(window.stop - 1)
        for part in parts:
            for at in range(chunk_at(part[0]), chunk_at(part[-1]) + 1):
                start, stop = max(part.start - starts[at], 0), part.stop - starts[at]
                offset = at - min(max(at, first), last)
                if axis.boundary == "periodic":  # The last chunk is the one before the first.
                    offset = (offset + len(chunks) // 2) % len(chunks) - len(chunks) // 2
                pieces += [_Piece(at, start, min(stop, chunks[at]), offset)] * bool(chunks[at])
        plans[window] = pieces, widths
    return plans


def _boundary_for(variable: Variable, axis: Axis) -> Any:
    if isinstance(axis.boundary, str) or not any(axis.depth):
        return axis.boundary
    if variable.is_coordinate:
        return "nearest"
    if cast_exactly(np.array([axis.boundary]), variable.data.dtype) is None:
        raise OptionError(
            f"boundary={axis.boundary!r} does not fit the array's {variable.data.dtype}; give a "
            "value that does, or convert the array with astype"
        )
    return axis.boundary


def _check_size(variable: Variable, axes: list[Axis]) -> None:
    size = variable.data.itemsize * math.prod(max(axis.chunks) for axis in axes)
    for dim, axis, count in zip(variable.dims, axes, variable.data.numblocks, strict=True):
        if size > _MOST_JOINED_BYTES and len(axis.chunks) == 1 < count:
            raise OptionError(
                f"depth leaves out {named(dim)}, so each tile would have all of it, and take "
                f"{format_bytes(size)}; add {dim!r}: 0 to depth if the step can take its chunks "
                "one at a time, or else make it one chunk"
            )


def _tile_of(windows: dict[Any, Window], names: list[Any], *values: Any) -> list[Tile]:
    return [Tile(dict(zip(names, values, strict=True)), windows)]


def _joined(counts: tuple[int, ...], bounds: Any, padding: Any, *blocks: Any) -> Any:
    if not counts:
        return blocks[0]
    nested = [
        block[tuple(itertools.starmap(slice, own))]
        for block, own in zip(blocks, bounds, strict=True)
    ]
    values = nested[0]
    if len(nested) > 1:
        for count in reversed(counts):
            nested = [nested[at : at + count] for at in range(0, len(nested), count)]
        values = concatenate3(nested[0])
    for axis, (widths, boundary) in enumerate(padding):
        if any(widths):
            values = _padded(values, axis, widths, boundary)
    return values


def _padded(values: Any, axis: int, widths: tuple[int, int], boundary: Any) -> Any:
    """By indexing, since `np.pad` drops a mask."""
    length, leading = values.shape[axis], (slice(None),) * axis
    positions = np.pad(np.arange(length), np.maximum(widths, 0), _PAD_MODES.get(boundary, "edge"))
    padded = values.take(positions[max(-widths[0], 0) :][: length + sum(widths)], axis)
    if boundary not in _PAD_MODES:
        for outside in slice(widths[0]), slice(widths[0] + length, None):
            padded[(*leading, outside)] = boundary
    return padded
