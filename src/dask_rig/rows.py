"""Counting, slicing and concatenating the rows of a partition, whichever library made it.

A tuple or a dict holds columns, such as features and labels.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any


def library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def is_xarray(value: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, xarray.Dataset | xarray.DataArray)


def row_dimension(value: Any) -> Any:
    """Of an xarray object: its first, or that of its first variable. None if it has none."""
    variables = value.data_vars.values() if hasattr(type(value), "data_vars") else [value]
    return next((variable.dims[0] for variable in variables if variable.dims), None)


def _columns(partition: Any) -> list[Any] | None:
    if isinstance(partition, Mapping) and not is_xarray(partition):
        return list(partition.values())
    return list(partition) if isinstance(partition, tuple) else None


def _each_column(partition: Any, change: Callable[[Any], Any]) -> Any:
    if (columns := _columns(partition)) is None:
        return change(partition)
    changed = (_each_column(column, change) for column in columns)
    if isinstance(partition, tuple):
        return tuple(changed)
    return dict(zip(partition, changed, strict=True))


def count_rows(partition: Any) -> int:
    if columns := _columns(partition):
        return count_rows(columns[0])
    if is_xarray(partition) and (dimension := row_dimension(partition)) is not None:
        return int(partition.sizes[dimension])
    shape = getattr(partition, "shape", None)  # A sparse matrix has no len.
    return int(shape[0]) if isinstance(shape, tuple) and shape else len(partition)


def can_slice(partition: Any) -> bool:
    """Having a length is not enough: a file's name has one, and so has a dict of settings."""
    if (columns := _columns(partition)) is not None:
        return all(map(can_slice, columns)) and len(set(map(count_rows, columns))) == 1
    if is_xarray(partition):
        return row_dimension(partition) is not None
    is_array = bool(getattr(partition, "shape", None)) and hasattr(partition, "__getitem__")
    return is_array or isinstance(partition, list)


def slice_rows(partition: Any, start: int, stop: int) -> Any:
    return take_rows(partition, slice(start, stop))


def take_rows(partition: Any, which: Any) -> Any:
    """`which` is a slice, or a NumPy array of positions."""

    def from_column(column: Any) -> Any:
        if is_xarray(column):
            return column.isel({row_dimension(column): which})
        if library_of(column) == "scipy" and column.format not in ("csr", "csc", "lil"):
            return column.tocsr()[which]  # The other formats cannot be indexed.
        if isinstance(which, slice):
            return getattr(column, "iloc", column)[which]
        if library_of(column) == "pyarrow":
            return column.take(which)
        if hasattr(column, "shape"):
            return getattr(column, "iloc", column)[which]
        return [column[position] for position in which.tolist()]

    return _each_column(partition, from_column)


def concat_rows(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if len(parts) == 1:
        return first
    if is_xarray(first):
        # What has no rows is the same in every part, and stays without.
        once = {"coords": "minimal", "compat": "override", "join": "exact"}
        once.update({"data_vars": "minimal"} if isinstance(first, Mapping) else {})
        return sys.modules["xarray"].concat(parts, row_dimension(first), **once)
    if isinstance(first, tuple):
        return tuple(map(concat_rows, zip(*parts, strict=True)))
    if isinstance(first, Mapping):
        return {name: concat_rows([part[name] for part in parts]) for name in first}
    if isinstance(first, list | range):
        return [row for part in parts for row in part]
    if library_of(first) == "scipy":
        return sys.modules["scipy.sparse"].vstack(parts)
    if any(type(part).__name__ == "MaskedArray" for part in parts):
        return sys.modules["numpy.ma"].concatenate(parts)  # NumPy's own drops the masks.
    # pandas, cuDF and torch call it concat; NumPy and CuPy, concatenate.
    library = sys.modules[library_of(first)]
    name = next((n for n in ("concat", "concat_tables") if hasattr(library, n)), "concatenate")
    return getattr(library, name)(list(parts))


def in_batches(blocks: Iterable[Any], size: int, total: int) -> Iterator[Any]:
    """The first `total` rows of the blocks. Only a batch that spans blocks is a copy."""
    held, have = [], 0
    for block in blocks if total else ():
        start, count = 0, count_rows(block)
        while start < count:
            step = min(size - have, count - start, total)
            held.append(slice_rows(block, start, start + step))
            start, have, total = start + step, have + step, total - step
            if have == size or not total:
                yield concat_rows(held)
                held, have = [], 0
            if not total:
                return
