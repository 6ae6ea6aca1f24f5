"""The step contract for tiles. A tile is one row, and a batch is one tile or a stack of them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dask_rig.errors import RigError
from dask_rig.pipeline.contract import BatchFormat, unlike_meta
from dask_rig.pipeline.copying import copy_of
from dask_rig.pipeline.formats.arrays import ArrayFormat, ArraySampler, tensor_in
from dask_rig.pipeline.spans import Span
from dask_rig.pipeline.tiles.grid import Tile
from dask_rig.pipeline.tiles.shapes import RULE, Layout
from dask_rig.rows import concat_rows

#: An array is handled as a dataset with this one variable.
ONLY = "dask-rig-values"
_ON_HOST = ArrayFormat((), np.dtype(float))


class Output(NamedTuple):
    """One variable of the result."""

    layout: Layout
    #: Its dtype, library and fill value.
    values: ArrayFormat


@dataclass
class Container:
    """What the step gets its tiles in, and returns its results in. Here that is a plain array."""

    is_stacked: bool

    def batch(self, tiles: list[Tile]) -> Any:
        return self.values_of(ONLY, tiles)

    def values_of(self, name: Any, tiles: list[Tile]) -> Any:
        if self.is_stacked and len(tiles) > 1:
            stack = concat_rows([tile.values[name][None] for tile in tiles])
            return copy_of(stack) if stack.dtype.hasobject else stack
        return copy_of(tiles[0].values[name][None] if self.is_stacked else tiles[0].values[name])

    def assemble(self, parts: list[Any]) -> Any:
        return ArraySampler().assemble(parts, None)

    def variables_in(self, result: Any, names: list[Any]) -> dict[Any, Any]:
        return {ONLY: tensor_in(result)}

    def for_each_tile(self, part: Any, count: int, like: ArrayFormat) -> list[Any]:
        """Of one variable."""
        block = like.as_block(part)
        if not block.ndim:
            raise RigError(f"the step returned a {type(part).__name__}; return one array")
        if not block.size:
            raise RigError(f"the step returned an empty array, of shape {block.shape}; {RULE}")
        if self.is_stacked and block.shape[0] != count:
            raise RigError(
                f"the step returned shape {block.shape} for a stack of {count} tiles; with "
                "batch_size, return a stack that has a result for each"
            )
        return list(block) if self.is_stacked else [block]

    def unlabelled(self, name: Any, part: Any, tile: Tile) -> Any:
        return part


@dataclass
class _TileBatches(BatchFormat):
    container: Container

    def copy(self, rows: list[Tile]) -> Any:
        return self.container.batch(rows)

    def describe(self, row: list[Tile]) -> tuple[Any, Any]:
        return [window[:2] for window in row[0].windows.values()], f"tile {row[0]}"

    def where(self, span: Span, rows: range) -> str:
        return f"tile {span.rows[rows[0]]}" + f" and {len(rows) - 1} more" * (len(rows) > 1)

    def spans(self, partitions: list[Any]) -> list[list[int]]:
        by_shape: dict[Any, list[int]] = {}
        for at, (tile,) in enumerate(partitions):
            by_shape.setdefault(tile.shape, []).append(at)
        return list(by_shape.values())

    def assemble(self, parts: list[Any], rows: Any) -> Any:
        return self.container.assemble(parts)


class Sample(NamedTuple):
    #: With no values but the labels of its dimensions.
    tile: Tile
    #: What the step returned for it, by variable.
    parts: dict[Any, Any]
    attrs: dict[Any, Any]


class TileSampler(_TileBatches):
    is_sample = True

    def conform(self, result: Any, rows: list[Tile]) -> Sample:
        parts = {
            name: self.container.for_each_tile(part, len(rows), _ON_HOST)[0]
            for name, part in self.container.variables_in(result, []).items()
        }
        values, windows = rows[0]
        tile = Tile({dim: values[dim] for dim in windows.keys() & values.keys()}, windows)
        return Sample(tile, copy_of(parts), getattr(result, "attrs", {}))


@dataclass
class TileFormat(_TileBatches):
    """Its result for a tile is a dict of blocks, with no overlap."""

    variables: dict[Any, Output]

    @property
    def keeps_rows(self) -> bool:
        return True

    def fill(self, row: list[Tile]) -> list[dict[Any, Any]]:
        blocks = {}
        for name, (layout, values) in self.variables.items():
            kept = (axis.without_overlap(row[0].windows) for axis in layout)
            shape = tuple(each.stop - each.start for each in kept)
            blocks[name] = replace(values, row_shape=shape).fill(row)[0]
        return [blocks]

    def conform(self, result: Any, rows: list[Tile]) -> list[dict[Any, Any]]:
        parts = self.container.variables_in(result, list(self.variables))
        blocks: list[dict[Any, Any]] = [{} for _ in rows]
        for name, output in self.variables.items():
            found = self.container.for_each_tile(parts[name], len(rows), output.values)
            for own, part, tile in zip(blocks, found, rows, strict=True):
                own[name] = _trimmed(self.container.unlabelled(name, part, tile), tile, output)
        return blocks


def _trimmed(block: Any, tile: Tile, output: Output) -> Any:
    if block.shape != (shape := tuple(axis.length_in(tile.windows) for axis in output.layout)):
        raise RigError(
            f"the step returned shape {block.shape} for a tile of shape {tile.shape}, where meta "
            f"or the first tile promised {shape}; correct meta or leave it out, and {RULE}"
        )
    kept = block[tuple(axis.without_overlap(tile.windows) for axis in output.layout)]
    if (cast := output.values.cast(kept)) is None:
        raise unlike_meta(
            f"{block.dtype} values", str(output.values.dtype), f"give meta the dtype {block.dtype}"
        )
    return cast
