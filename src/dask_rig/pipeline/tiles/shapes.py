"""How the axes of a step's result follow those of its tiles."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from dask_rig.errors import OptionError
from dask_rig.pipeline.tiles.grid import Grid, Window, named

EXAMPLE = "np.empty((5, 0, 0), 'float32') for 5 channels before two tiled axes"
RULE = (
    "return a result for the whole tile, overlap included, with each tiled axis as long as the "
    "tile's or scaled by a whole factor"
)


class ResultAxis(NamedTuple):
    #: The input's dimension that it follows, or None for one of the step's own, such as channels.
    source: Any
    #: Its length over the source's, or with no source its length.
    scale: Fraction

    def length_in(self, windows: Mapping[Any, Window]) -> int:
        return int(self.scale * (1 if self.source is None else windows[self.source].length))

    def without_overlap(self, windows: Mapping[Any, Window]) -> slice:
        if self.source is None:
            return slice(0, int(self.scale))
        own = windows[self.source]
        return slice(int(own.before * self.scale), int((own.length - own.after) * self.scale))

    def chunks_in(self, grid: Grid) -> tuple[int, ...]:
        chunks = (1,) if self.source is None else grid[self.source].chunks
        return tuple(int(each * self.scale) for each in chunks)


Layout = tuple[ResultAxis, ...]


def layout_of_meta(shape: Sequence[int], sizes: Mapping[Any, int], grid: Grid) -> Layout:
    """`sizes` are the input's. A shape with no 0 in it is that of the whole result."""
    if all(shape):
        return layout_by_size(shape, sizes, grid)
    dims, zeros = list(sizes), [at for at, length in enumerate(shape) if not length]
    tiled = [dim for dim in dims if grid[dim].is_tiled]
    choices = [tiled, [dim for dim in dims if dim in tiled or any(grid[dim].depth)], dims]
    if len(shape) == len(dims):
        choices.insert(0, [dims[at] for at in zeros])
    for sources in choices:
        if len(sources) == len(zeros) and set(sources) >= set(tiled):
            return _layout(shape, sizes, dict(zip(zeros, sources, strict=True)))
    if len(zeros) == len(shape):  # As in Dask, `np.array((), dtype)` gives just a dtype.
        return tuple(ResultAxis(dim, Fraction(1)) for dim in dims)
    raise OptionError(
        f"meta's shape {tuple(shape)} does not have a 0 for each of the {len(tiled)} tiled axes; "
        f"give {EXAMPLE}"
    )


def layout_by_name(found: Mapping[Any, int], given: Mapping[Any, int], grid: Grid) -> Layout:
    """Of a result with these sizes, for an input with those. A size of 0 stands for the input's."""
    for dim, axis in grid.items():
        if axis.is_tiled and dim not in found:
            raise OptionError(
                f"the result lacks {named(dim)}, along which tiles are cut; keep it, or leave it "
                "out of depth so that each tile has all of it"
            )
    if unknown := [dim for dim, size in found.items() if not size and dim not in given]:
        raise OptionError(f"meta gives no size to its new dimension {unknown[0]!r}; give it one")
    sources = {
        at: dim
        for at, (dim, size) in enumerate(found.items())
        if dim in given and (not size or _can_follow(dim, Fraction(size, given[dim]), grid))
    }
    if any(axis.is_tiled and dim not in sources.values() for dim, axis in grid.items()):
        raise OptionError(f"a result of sizes {dict(found)} does not fit {dict(given)}; {RULE}")
    return _checked(_layout(list(found.values()), given, sources), grid)


def layout_by_size(shape: Sequence[int], given: Mapping[Any, int], grid: Grid) -> Layout:
    """Axes keep their order. The best reading is that in which most of them share a scale."""
    layouts = list(_layouts(shape, given, grid))
    about = f"a result of shape {tuple(shape)} for an input of shape {tuple(given.values())}"
    if not layouts:
        tiled = [dim for dim, axis in grid.items() if axis.is_tiled]
        raise OptionError(f"{about} does not follow the tiled axes {tiled}; {RULE}")
    most = max(map(_agreement, layouts))
    best = [each for each in layouts if _agreement(each) == most]
    best = [each for each in best if not _undivided(each, grid)] or best[:1]
    dims = list(given)
    in_place = [
        each
        for each in best
        if len(each) == len(dims)
        and all(own.source in (None, dim) for own, dim in zip(each, dims, strict=True))
    ]
    readings = {
        tuple(own.source is not None and grid[own.source].is_tiled for own in each) for each in best
    }
    if len(readings) > 1 and not in_place:
        raise OptionError(
            f"in {about}, the tiled axes cannot be told from the channels; give meta, as in "
            f"{EXAMPLE}, or a lazy array of the whole result's shape"
        )
    return _checked((in_place or best)[0], grid)


def _layouts(shape: Sequence[int], given: Mapping[Any, int], grid: Grid) -> Iterator[Layout]:
    """Those that follow more of the input's axes come first."""
    tiled = {dim for dim, axis in grid.items() if axis.is_tiled}
    for count in range(len(given), len(tiled) - 1, -1) if shape and all(shape) else ():
        for dims in filter(tiled.issubset, itertools.combinations(given, count)):
            for positions in itertools.combinations(range(len(shape)), count):
                layout = _layout(shape, given, dict(zip(positions, dims, strict=True)))
                own = {each.source: each.scale for each in layout if each.source is not None}
                usual = {1, *(own[dim] for dim in tiled or own)}
                if all(_can_follow(d, scale, grid) and scale in usual for d, scale in own.items()):
                    yield layout


def _can_follow(dim: Any, scale: Fraction, grid: Grid) -> bool:
    """An axis that has neither tiles nor depth holds channels, and those are not scaled."""
    is_spatial = grid[dim].is_tiled or (any(grid[dim].depth) and grid[dim].size > 1)
    return scale == 1 or (is_spatial and 1 in (scale.numerator, scale.denominator))


def _layout(shape: Sequence[int], given: Mapping[Any, int], sources: Mapping[int, Any]) -> Layout:
    return tuple(
        ResultAxis(sources[at], Fraction(length, given[sources[at]]) or Fraction(1))
        if at in sources
        else ResultAxis(None, Fraction(length))
        for at, length in enumerate(shape)
    )


def _agreement(layout: Layout) -> int:
    return max(Counter(own.scale for own in layout if own.source is not None).values(), default=0)


def _undivided(layout: Layout, grid: Grid) -> list[ResultAxis]:
    """Those that are scaled down by a factor which some tile does not begin or end on."""

    def lengths(dim: Any) -> tuple[int, ...]:
        return (*grid[dim].chunks, *grid[dim].depth) if grid[dim].is_tiled else ()

    following = (own for own in layout if own.source is not None)
    return [own for own in following if any(n % own.scale.denominator for n in lengths(own.source))]


def _checked(layout: Layout, grid: Grid) -> Layout:
    for own in _undivided(layout, grid):
        axis, factor = grid[own.source], own.scale.denominator
        raise OptionError(
            f"the result is {factor} times smaller along {named(own.source)}, which has chunks of "
            f"{sorted(set(axis.chunks))} and depth {axis.depth}; make those multiples of {factor}"
        )
    return layout
