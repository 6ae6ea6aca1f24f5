"""Where the tiles of an array are, from its chunks, `depth` and `boundary`."""

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask_rig.errors import OptionError

BOUNDARIES = ("none", "reflect", "nearest", "periodic")


class Window(NamedTuple):
    """A tile along one axis: the part of the array that it answers for, and its overlap."""

    start: int
    stop: int
    before: int
    after: int

    @property
    def length(self) -> int:
        return self.before + self.stop - self.start + self.after


class Tile(NamedTuple):
    #: By variable, with the overlap.
    values: dict[Any, Any]
    #: By dimension.
    windows: dict[Any, Window]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(window.length for window in self.windows.values())

    def __str__(self) -> str:
        ranges = (
            f"{'' if isinstance(dim, int) else f'{dim}='}{window.start}:{window.stop}"
            for dim, window in self.windows.items()
        )
        return f"[{', '.join(ranges)}]"


@dataclass(frozen=True)
class Axis:
    #: The tiles' lengths without their overlap.
    chunks: tuple[int, ...]
    #: Before and after.
    depth: tuple[int, int]
    boundary: Any

    @property
    def size(self) -> int:
        return sum(self.chunks)

    @property
    def is_tiled(self) -> bool:
        """Otherwise each tile has just the whole axis, and the step may do anything with it."""
        return len(self.chunks) > 1 or (self.boundary != "none" and any(self.depth))

    def windows(self) -> list[Window]:
        (before, after), size = self.depth, self.size
        ends = itertools.pairwise([0, *itertools.accumulate(self.chunks)])
        if self.boundary != "none":
            return [Window(start, stop, before, after) for start, stop in ends]
        return [Window(a, b, min(before, a), min(after, size - b)) for a, b in ends]

    def sources(self, window: Window) -> tuple[list[range], tuple[int, int]]:
        """The parts of the array that it needs, and how far it reaches before and after those.

        That is negative where a part is needed only for its reflection.
        """
        start, stop, size = window.start - window.before, window.stop + window.after, self.size
        if self.boundary == "periodic":
            laps = range(start // size * size, stop, size)
            return [range(max(start - at, 0), min(stop - at, size)) for at in laps], (0, 0)
        low, high = start, stop
        if self.boundary == "reflect":
            low, high = min(start, 2 * size - stop), max(stop, -start)
        part = range(max(low, 0), min(high, size))
        return [part], (part.start - start, stop - part.stop)


#: By dimension, which for a plain array is the axis's number.
Grid = dict[Any, Axis]


def grid_of(chunks: Mapping[Any, Sequence[Any]], depth: Any, boundary: Any) -> Grid:
    sizes = tuple(map(sum, chunks.values()))
    if any(map(math.isnan, sizes)):
        raise OptionError("the array's size is not known; call compute_chunk_sizes() on it first")
    if not (sizes and all(sizes)):
        raise OptionError(f"an array of shape {sizes} has no tiles; give one that has elements")
    depths = _by_dimension("depth", depth, list(chunks))
    boundaries = _by_dimension("boundary", boundary, list(chunks))
    return {
        dim: Axis(
            tuple(filter(None, own)) if dim in depths else (size,),
            _depth(depths.get(dim, 0)),
            _boundary(boundaries.get(dim, "none")),
        )
        for (dim, own), size in zip(chunks.items(), sizes, strict=True)
    }


def named(dim: Any) -> str:
    return f"axis {dim}" if isinstance(dim, int) else f"the dimension {dim!r}"


def _by_dimension(name: str, given: Any, dims: list[Any]) -> dict[Any, Any]:
    if isinstance(given, tuple | list):
        if len(given) != len(dims):
            raise OptionError(
                f"{name} has {len(given)} values, and the array has {len(dims)} axes; give one for "
                f"each, or a dict such as { ({dims[-1]: given[-1] if given else 0}) }"
            )
        return dict(zip(dims, given, strict=True))
    if not isinstance(given, Mapping):
        return dict.fromkeys(dims, given)
    found = {}
    for key, value in given.items():
        is_position = _is_whole(key) and -len(dims) <= key < len(dims)
        if not (is_position or key in dims):
            raise OptionError(f"{name} names {key!r}, which the array lacks; choose from {dims}")
        if (dim := dims[key] if is_position else key) in found:
            raise OptionError(f"{name} names {named(dim)} twice; name it once")
        found[dim] = value
    return found


def _is_whole(given: Any) -> bool:
    return isinstance(given, numbers.Integral) and not isinstance(given, bool)


def _depth(given: Any) -> tuple[int, int]:
    pair = given if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2 or not all(_is_whole(each) and each >= 0 for each in pair):
        raise OptionError(
            f"bad depth {given!r:.80}; give a whole number of elements, 0 or more, or a pair of "
            "those for before and after"
        )
    return int(pair[0]), int(pair[1])


def _boundary(given: Any) -> Any:
    if given is None:
        return "none"
    if isinstance(given, numbers.Number) or (isinstance(given, str) and given in BOUNDARIES):
        return given
    raise OptionError(
        f"bad boundary {given!r:.80}; give {', '.join(map(repr, BOUNDARIES))} or a number"
    )
