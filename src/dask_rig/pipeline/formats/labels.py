"""The index of a step's result: each row gets the label of the row that it came from, or none."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dask_rig.errors import RigError

Positions = np.ndarray[Any, np.dtype[np.intp]]

# pandas hands `attrs` on through sorts and filters, so this shows what was made from a batch.
_MARK = "dask-rig-batch"
# Two rows may swap values by chance, as when a classifier gets both of them wrong.
_FEWEST_TO_SHOW_A_SORT = 3


class MissingLabels(pd.Index):  # type: ignore[misc]
    """The index of rows whose origin is not known.

    Dask splits a partition with known divisions by comparing labels, which would drop these rows.
    """

    @classmethod
    def of(cls, count: int, name: Any) -> "MissingLabels":
        # Beside None or NaN, pandas would round large integer labels to floats.
        index = pd.Index([pd.NA] * count, dtype=object, name=name)
        index.__class__ = cls
        return index  # type: ignore[no-any-return]

    def __reduce__(self) -> Any:
        return MissingLabels.of, (len(self), self.name)

    def _refuse(self, *arguments: Any, **keywords: Any) -> Any:
        raise RigError(
            "these rows have no index labels, since a step returned them without saying which "
            "input rows they came from; keep the batch's index in the step, or call "
            "clear_divisions() on the step's result before you repartition it"
        )

    __lt__ = __le__ = __gt__ = __ge__ = slice_locs = _refuse


def mark(batch: Any) -> Any:
    """So that a result shows whether it has the batch's index, or one that was reset."""
    if isinstance(batch.index, pd.RangeIndex):
        batch.index = pd.Index(batch.index.to_numpy(copy=True), name=batch.index.name)
    batch.attrs[_MARK] = True
    return batch


def is_marked(result: Any) -> bool:
    return _MARK in result.attrs


def unmarked(attrs: dict[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in attrs.items() if name != _MARK}


def are_row_numbers(index: Any) -> bool:
    return bool(index.name is None and index.dtype.kind == "i")


def has_labels(index: Any, batch: Any) -> bool:
    """False for the row numbers that pandas gives to a new frame, also after a filter or sort."""
    if not are_row_numbers(index):
        return True
    if isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1):
        return False
    if batch.index.names == [None] and index.isin(batch.index).all():
        return True
    return bool(index.min() < 0 or index.max() >= max(len(batch), len(index)))


class _Column(NamedTuple):
    """A column that the result shares with its input, as numbers of the input's distinct values."""

    before: Positions
    after: Positions

    @property
    def is_key(self) -> bool:
        """Each input row has a value of its own, so `after` holds positions."""
        return bool(self.before.max() + 1 == len(self.before))

    @property
    def is_unchanged(self) -> bool:
        return np.array_equal(self.before, self.after)

    @property
    def is_reordered(self) -> bool:
        same_values = np.array_equal(np.sort(self.before), np.sort(self.after))
        return same_values and not self.is_unchanged


def labels_for(result: Any, source: Any, is_one_to_one: bool, was_reset: bool) -> Any:
    """For a partition's result that came without labels.

    `is_one_to_one`: each batch gave as many rows as it had. `was_reset`: the result was made from
    the batch, whose index was then dropped, so its order says nothing.
    """
    pairs = _namesakes(result, source)
    if is_one_to_one and not was_reset and all(_is_unchanged(*pair) for pair in pairs):
        return source.index
    shared = list(_shared_columns(pairs))
    keys = [column for column in shared if column.is_key]
    if is_one_to_one and any(key.is_unchanged for key in keys):
        return source.index
    if is_one_to_one and not was_reset:
        keys = [key for key in keys if key.is_reordered and len(source) >= _FEWEST_TO_SHOW_A_SORT]
        if not keys:
            return source.index
    if keys and all(np.array_equal(key.after, keys[0].after) for key in keys):
        return source.index.take(keys[0].after)
    if is_one_to_one and not keys and _shows_the_same_order(shared, result, source):
        return source.index
    if source.index.nlevels > 1:
        missing = [[None] * len(result)] * source.index.nlevels
        return pd.MultiIndex.from_arrays(missing, names=source.index.names)
    return MissingLabels.of(len(result), source.index.name)


def _shows_the_same_order(shared: list[_Column], result: Any, source: Any) -> bool:
    if any(column.is_reordered for column in shared):
        return False
    is_whole = source.ndim == 2 and len(shared) >= source.shape[1]
    return any(column.is_unchanged and (is_whole or column.before.any()) for column in shared)


def _shared_columns(pairs: list[tuple[Any, Any]]) -> Iterator[_Column]:
    """Those that have only the values of their namesakes in the input."""
    for given, column in pairs:
        try:
            before, values = pd.factorize(given, use_na_sentinel=False)
            after = pd.Index(values).get_indexer(pd.Index(column))
        except (TypeError, ValueError, NotImplementedError):
            continue  # Lists and arrays cannot be looked up.
        if (after >= 0).all():
            yield _Column(before, after)


def _namesakes(result: Any, source: Any) -> list[tuple[Any, Any]]:
    """An input column or the input's index, and the result's column of that name."""
    pairs, inputs = [], _positions(source)
    for name, at in _positions(result).items():
        if name in inputs:
            pairs.append((_column_at(source, inputs[name]), _column_at(result, at)))
        elif name == (source.index.name or "index"):
            pairs.append((source.index, _column_at(result, at)))
    return pairs


def _is_unchanged(given: Any, column: Any) -> bool:
    """A quick look, at numbers and text only."""
    return bool(given.dtype == column.dtype != object and given.array.equals(column.array))


def _positions(table: Any) -> dict[Any, int]:
    names = table.columns.tolist() if table.ndim == 2 else [table.name]
    return {name: at for at, name in enumerate(names)}


def _column_at(table: Any, at: int) -> Any:
    return table.iloc[:, at] if table.ndim == 2 else table
