"""Batches of a dataframe or a series, and their results, in the worker."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from dask.dataframe.dispatch import concat
from pandas.api import types

from dask_rig.errors import RigError
from dask_rig.pipeline.contract import BatchFormat, unlike_meta
from dask_rig.pipeline.copying import copy_of, is_on_device, numpy_copy
from dask_rig.pipeline.formats import labels, results
from dask_rig.pipeline.formats.columns import (
    cast_column,
    dtype_for,
    infer_dtype,
    is_nested,
    objects,
)
from dask_rig.pipeline.formats.results import (
    Columns,
    as_pandas,
    columns_of,
    common_length,
    meta_source,
)
from dask_rig.pipeline.spans import Span

# A column that has had no value in this many batches is taken to be text.
_MOST_SAMPLES = 4


class _Result(NamedTuple):
    """Of one batch."""

    #: Or a list of its columns: making a frame is left until the next call has begun.
    table: Any
    has_labels: bool
    #: Whether it has a row for each of the batch's, with no sign of another order.
    is_one_to_one: bool
    was_reset: bool = False


class _Whole(NamedTuple):
    """Of a span."""

    table: Any
    is_one_to_one: bool


@dataclass
class _FrameBatches(BatchFormat):
    #: The step's `meta`, without the kept columns.
    empty: Any

    def copy(self, rows: Any) -> Any:
        batch = rows.copy(deep=True)
        if is_on_device(batch):
            return batch
        # pandas' deep copy still shares the objects in its cells.
        for at, (_, column) in enumerate(columns_of(rows)):
            if types.is_object_dtype(column.dtype):
                cells = objects(copy_of(column.tolist()), batch.index)
                if batch.ndim == 1:
                    batch = cells.rename(batch.name)
                else:
                    batch.isetitem(at, cells)
        if batch.ndim == 2:
            _ = batch.columns.is_unique  # pandas builds its table of names now, not in the call.
        return labels.mark(batch)

    def describe(self, row: Any) -> tuple[Any, Any]:
        row = as_pandas(row)
        values = {name: None if c.hasnans else c.iloc[0] for name, c in columns_of(row)}
        return row.index[0], values if row.ndim == 2 else values[row.name]

    def assemble(self, parts: list[Any], rows: Any) -> Any:
        return results.assemble(parts, as_pandas(rows), as_pandas(self.empty))


class FrameSampler(_FrameBatches):
    is_sample = True

    def conform(self, result: Any, rows: Any) -> Any:
        if type(result) is tuple and any(getattr(each, "ndim", 0) for each in result):
            raise RigError(
                "the step returned a tuple of arrays, which could be its columns or its rows; "
                "return a dict of columns, or a list of rows"
            )
        table = results.table_of(as_pandas(result), as_pandas(rows), None)
        return None if table is None else numpy_copy(table)

    def has_enough(self, samples: list[Any]) -> bool:
        if not 0 < len(samples) < _MOST_SAMPLES:
            return bool(samples)
        return all(infer_dtype(each) is not None for _, each in columns_of(pd.concat(samples)))


@dataclass
class FrameFormat(_FrameBatches):
    keeps_index: bool
    keep: Sequence[Any] = ()
    #: Whether the kept columns are not in the step's input, so `with_kept` is called later.
    keeps_later: bool = False
    #: Then lists, records and arrays stay as the step made them, for the next step to use.
    is_inferred: bool = False

    def spans(self, partitions: list[Any]) -> list[list[int]]:
        """Joining must change no dtype, and a label must show which partition a row is from."""
        spans: list[list[int]] = []
        last, seen = None, set[Any]()
        are_apart = len(partitions) < 2 or labels.are_row_numbers(partitions[0].index)
        for at, each in enumerate(partitions):
            dtypes = each.dtypes.items() if each.ndim == 2 else [(each.name, each.dtype)]
            kind = [(name, dtype.name) for name, dtype in dtypes], each.index.dtype.name
            own = set() if are_apart else set(as_pandas(each.index))
            if kind != last or not seen.isdisjoint(own):
                spans.append([])
                last, seen = kind, set()
            spans[-1].append(at)
            seen |= own
        return spans

    def join(self, partitions: list[Any]) -> Any:
        """Row numbers start again in each file, and would not tell the rows of a batch apart."""
        if len(partitions) == 1 and not self.keep:
            return partitions[0]
        rows = concat(partitions, uniform=True) if len(partitions) > 1 else partitions[0]
        if labels.are_row_numbers(rows.index) and not rows.index.is_unique:
            return rows.reset_index(drop=True)
        return rows

    def conform(self, result: Any, rows: Any) -> _Result:
        if is_on_device(self.empty) and self._is_as_promised(result, rows):
            return _Result(result.copy(deep=True), True, True)
        result, rows = as_pandas(result), as_pandas(rows)
        if count := self._length_if_plain(result):
            vectors = [each.copy() for each in result.values()]
            return _Result(vectors, not self.keeps_index, count == len(rows))
        columns, _ = results.columns_in(result, self.empty)
        count = common_length(columns)
        if not count:
            return _Result(None, True, False)
        if twice := [name for name, _ in columns if name in self.keep and self.empty.ndim == 2]:
            raise RigError(kept_and_returned(twice))
        table, index = self._table(columns, count), results.index_in(columns, rows)
        if isinstance(result, pd.DataFrame | pd.Series):
            table.attrs = copy_of(labels.unmarked(result.attrs))
        if table.ndim == 1 and isinstance(result, pd.Series):
            table.name = result.name  # Until `concat` has looked for an input column of that name.
        if index is not None:
            is_new = not self.keeps_index and count == len(rows)
            return _Result(table.set_axis(index), True, is_new or index.equals(rows.index))
        if len(rows) == 1 and self.keeps_index:
            return _Result(table.set_axis(rows.index.repeat(count)), True, count == 1)
        was_reset = any(labels.is_marked(c) for _, c in columns if isinstance(c, pd.Series))
        return _Result(table, not self.keeps_index, count == len(rows), was_reset)

    @functools.cached_property
    def _promised(self) -> Columns:
        return columns_of(as_pandas(self.empty))

    def _length_if_plain(self, result: Any) -> int:
        """Of a dict of NumPy vectors that are just as `meta` says. Those need no other check."""
        if type(result) is not dict or self.empty.ndim != 2 or len(result) != len(self._promised):
            return 0
        for (name, each), (promised, like) in zip(result.items(), self._promised, strict=True):
            is_vector = type(each) is np.ndarray and each.ndim == 1 and each.dtype.kind in "biuf"
            if not (is_vector and name == promised and like.dtype == each.dtype):
                return 0
        lengths = set(map(len, result.values()))
        return lengths.pop() if len(lengths) == 1 else 0

    def _is_as_promised(self, result: Any, rows: Any) -> bool:
        """Then a cuDF result need not be checked on the host."""
        if type(result) is not type(self.empty) or type(rows.index) is not type(result.index):
            return False
        found, promised = ([(n, c.dtype) for n, c in columns_of(t)] for t in (result, self.empty))
        return found == promised and bool(result.index.equals(rows.index))

    def _table(self, columns: Columns, count: int) -> Any:
        """With row numbers for an index."""
        empty, promised = as_pandas(self.empty), self._promised
        columns = [
            (name, each if isinstance(each, pd.Series) else objects([each] * count))
            for name, each in columns
        ]
        names, found = [name for name, _ in promised], [name for name, _ in columns]
        if empty.ndim == 1:
            columns = [(empty.name, columns[0][1])]
        elif found != names:
            if len(found) != len(names) or set(found) != set(names):
                fix = f"give meta={meta_source(columns, is_frame=True)}"
                raise unlike_meta(f"the columns {found}", str(names), fix)
            columns = [columns[found.index(name)] for name in names]
        cast = [self._cast(c, like) for (_, c), (_, like) in zip(columns, promised, strict=True)]
        for (name, column), (_, like), fitted in zip(columns, promised, cast, strict=True):
            if fitted is None:
                each = zip(columns, promised, cast, strict=True)
                best = [
                    _wider(asked, found) if fit is None else asked for found, asked, fit in each
                ]
                raise unlike_meta(
                    f"the column {name!r} as {dtype_for(column)}",
                    f"{like.dtype}, which cannot hold its values",
                    f"give meta={meta_source(best, empty.ndim == 2)}",
                )
        if empty.ndim == 1:
            return type(empty)(cast[0].reset_index(drop=True), name=empty.name)
        return self._table_of([column.reset_index(drop=True) for column in cast])

    def _table_of(self, columns: list[Any]) -> Any:
        empty, index = as_pandas(self.empty), pd.RangeIndex(len(columns[0]))
        table = pd.DataFrame(dict(enumerate(columns)), index, copy=False)
        table.columns = empty.columns
        return table if type(empty) is pd.DataFrame else type(empty)(table)

    def _cast(self, column: Any, like: Any) -> Any:
        if self.is_inferred and is_nested(like.dtype) and types.is_object_dtype(column):
            return objects(numpy_copy(column.tolist()))
        return cast_column(column, like)

    def concat(self, results: list[_Result], rows: Any) -> _Whole:
        is_one_to_one = all(each.is_one_to_one for each in results)
        return _Whole(self._concat(results, rows, is_one_to_one), is_one_to_one)

    def _concat(self, results: list[_Result], partition: Any, is_one_to_one: bool) -> Any:
        tables = [each.table for each in results if each.table is not None]
        if not tables:
            return self._no_rows(partition)
        tables = [self._table_of(each) if isinstance(each, list) else each for each in tables]
        if all(map(is_on_device, tables)) and all(each.has_labels for each in results):
            return concat(tables, uniform=True)
        tables = list(map(as_pandas, tables))
        table = concat(tables, uniform=True) if len(tables) > 1 else tables[0]
        if not all(each.has_labels for each in results):
            was_reset = any(each.was_reset for each in results)
            table.index = labels.labels_for(table, as_pandas(partition), is_one_to_one, was_reset)
        elif self.keeps_index and table.index.names == [None] and self.empty.index.nlevels == 1:
            table = table.rename_axis(self.empty.index.name)
        if table.ndim == 1:
            table.name = self.empty.name
        return type(self.empty)(table) if is_on_device(self.empty) else table

    def _no_rows(self, partition: Any) -> Any:
        given = {(name, each.dtype) for name, each in columns_of(partition)}
        made = {(name, each.dtype) for name, each in columns_of(self.empty)} - given
        nested = {name: object for name, dtype in made if is_nested(dtype)}
        return self.empty.astype(nested) if nested else self.empty.copy()

    def split(self, whole: _Whole, span: Span, kept: Any) -> list[Any]:
        table = whole.table
        if len(span.partitions) == 1 and not self.keep:
            return [table]
        if (origins := self._origins(whole, span, kept)) is None:
            if self.keep:
                raise RigError(
                    "keep cannot tell which input row each of the step's rows belongs to; return "
                    "a row for each, in the batch's order, or rows that still have the batch's "
                    "index, with no label twice in the input"
                )
            return super().split(table, span, kept)
        owners = np.searchsorted(span.edges, origins, "right") - 1
        if (np.diff(owners) < 0).any():
            order = np.argsort(owners, kind="stable")
            table, origins, owners = table.iloc[order], origins[order], owners[order]
        if self.keeps_index and labels.are_row_numbers(span.rows.index):
            first, *others = (as_pandas(each.index) for each in span.partitions)
            table.index = first.append(others).take(origins)
        cuts = np.searchsorted(owners, range(len(span.edges))).tolist()
        pieces = []
        for at, (start, stop) in enumerate(itertools.pairwise(cuts)):
            piece = table.iloc[start:stop]
            if self.keep:
                piece = piece, origins[start:stop] - span.edges[at]
                if not self.keeps_later:
                    piece = with_kept(self.keep, piece, span.partitions[at])
            pieces.append(piece)
        return pieces

    def _origins(self, whole: _Whole, span: Span, kept: Any) -> Any:
        """The position in the span of the row that each row came from, if that is known."""
        positions = np.arange(span.edges[-1]) if kept is None else kept
        found, given = as_pandas(whole.table.index), as_pandas(span.rows.index)
        if not len(found):
            return positions[:0]
        if not self.keeps_index:
            return positions if whole.is_one_to_one else None
        if isinstance(found, labels.MissingLabels):
            return None
        if found.equals(given if kept is None else given.take(kept)):
            return positions
        if self.keep and not given.is_unique:
            return None
        firsts = np.flatnonzero(~given.duplicated())
        at = given.take(firsts).get_indexer(found) if found.nlevels == given.nlevels else None
        return firsts[at] if at is not None and (at >= 0).all() else None


def with_kept(keep: Sequence[Any], result: tuple[Any, Any], partition: Any) -> Any:
    """`result` is a table, and for each of its rows a position in the step's input partition."""
    table, positions = result
    own = as_pandas(table)
    own = own if own.ndim == 2 else own.to_frame("value" if own.name is None else own.name)
    kept = as_pandas(partition[list(keep)]).take(positions).reset_index(drop=True)
    joined = pd.concat([kept, own.reset_index(drop=True)], axis=1).set_axis(own.index)
    return type(partition)(joined) if is_on_device(table) and is_on_device(partition) else joined


def kept_and_returned(names: list[Any]) -> str:
    return (
        f"the step returns the column {names[0]!r}, which keep names too; take it out of the one "
        "or the other"
    )


def _wider(asked: tuple[Any, Any], found: tuple[Any, Any]) -> tuple[Any, Any]:
    """A column with only missing values shows no type, so it needs the nullable one of its own."""
    return (asked[0], asked[1].convert_dtypes()) if found[1].isna().all() else found
