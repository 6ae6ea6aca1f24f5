"""A dataframe or a series: a batch is a pandas one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.dataframe.dispatch import concat, make_meta
from dask.utils import is_dataframe_like, is_series_like
from pandas.api import types

from dask_rig._upstream.frames import map_unfused
from dask_rig._upstream.graphs import meta_of
from dask_rig.errors import OptionError, RigError
from dask_rig.pipeline.contract import BatchFormat, needs_meta, unlike_meta
from dask_rig.pipeline.copying import as_numpy, copy_of, host_copy, is_on_device
from dask_rig.pipeline.formats import labels
from dask_rig.pipeline.formats.columns import cast_column, dtype_for, is_nested, objects
from dask_rig.pipeline.layer import StepLayer, StepRequest

EXAMPLE = "{'label': 'int64'}"


def map_over(data: Any, request: StepRequest, meta: Any) -> Any:
    if meta is None:
        raise needs_meta(EXAMPLE)
    given = meta_of(data)
    try:
        empty = make_meta(meta, parent_meta=given)
    except (TypeError, ValueError):
        empty = None
    if not (is_dataframe_like(empty) or is_series_like(empty)):
        raise OptionError(
            f"bad meta {meta!r:.80}; give {EXAMPLE} for a dataframe, ('label', 'int64') for a "
            "series, or an example of either"
        )
    keeps_index = not any(empty.index.names) or empty.index.names == given.index.names
    if keeps_index:
        empty = empty.set_axis(given.index)
    layer = StepLayer(
        request, FrameFormat(empty, keeps_index), is_on_device(given) or is_on_device(empty)
    )
    result = map_unfused(data, layer, empty)
    return result if keeps_index else result.clear_divisions()


class _Result(NamedTuple):
    """Of one batch."""

    table: Any
    has_labels: bool
    #: Whether it has a row for each of the batch's, with no sign of another order.
    is_one_to_one: bool
    was_reset: bool = False


@dataclass
class FrameFormat(BatchFormat):
    empty: Any
    keeps_index: bool

    def copy(self, rows: Any) -> Any:
        batch = rows.copy(deep=True)
        if is_on_device(batch):
            return batch
        # pandas' deep copy still shares the objects in its cells.
        for at, (_, column) in enumerate(_columns_of(batch)):
            if types.is_object_dtype(column):
                cells = objects(copy_of(column.tolist())).set_axis(batch.index)
                if batch.ndim == 1:
                    batch = cells.rename(batch.name)
                else:
                    batch.isetitem(at, cells)
        return labels.mark(batch)

    def describe(self, row: Any) -> tuple[Any, Any]:
        row = as_pandas(row)
        values = {name: None if c.hasnans else c.iloc[0] for name, c in _columns_of(row)}
        return row.index[0], values if row.ndim == 2 else values[row.name]

    def conform(self, result: Any, rows: Any) -> _Result:
        if is_on_device(self.empty) and self._is_as_promised(result, rows):
            return _Result(result.copy(deep=True), True, True)
        result, rows = as_pandas(result), as_pandas(rows)
        columns = self._columns_in(result)
        count = _common_length(columns)
        if not count:
            return _Result(None, True, False)
        table = self._table(columns, count)
        given = [each for _, each in columns if isinstance(each, pd.Series)]
        if isinstance(result, pd.DataFrame | pd.Series):
            given, table.attrs = [result], copy_of(labels.unmarked(result.attrs))
        own = [each.index for each in given if labels.has_labels(each.index, rows)]
        if own and not all(index.equals(own[0]) for index in own):
            raise RigError(
                "the step returned a dict of series whose indexes differ, and a dict's columns are "
                "matched by position; put them in one order, or return a DataFrame instead"
            )
        if table.ndim == 1 and isinstance(result, pd.Series):
            table.name = result.name  # Until `concat` has looked for an input column of that name.
        if own:
            return _Result(table.set_axis(own[0]), True, own[0].equals(rows.index))
        if len(rows) == 1 and self.keeps_index:
            return _Result(table.set_axis(rows.index.repeat(count)), True, count == 1)
        was_reset = any(map(labels.is_marked, given))
        return _Result(table, not self.keeps_index, count == len(rows), was_reset)

    def _is_as_promised(self, result: Any, rows: Any) -> bool:
        """Then a cuDF result need not be checked on the host."""
        if type(result) is not type(self.empty) or type(rows.index) is not type(result.index):
            return False
        found, promised = ([(n, c.dtype) for n, c in _columns_of(t)] for t in (result, self.empty))
        return found == promised and bool(result.index.equals(rows.index))

    def _columns_in(self, result: Any) -> list[tuple[Any, Any]]:
        """Each with its name. One may be a scalar, which stands for every row."""
        names = [name for name, _ in _columns_of(self.empty)]
        is_frame = self.empty.ndim == 2
        if isinstance(result, pd.DataFrame | pd.Series | Mapping):
            is_series = isinstance(result, pd.Series)
            items = result.items() if isinstance(result, Mapping) else _columns_of(result)
            columns = [(name, _as_column(each)) for name, each in items]
            if is_series == is_frame and _common_length(columns):
                returned, promised = type(result).__name__, type(self.empty).__name__
                meta = _meta_for(columns, is_frame=not is_series)
                raise unlike_meta(f"a {returned}", f"a {promised}", f"give meta={meta}")
            return columns
        values = as_numpy(result)
        if not types.is_list_like(values) or isinstance(values, set):
            returned, promised = type(result).__name__, type(self.empty).__name__
            raise unlike_meta(f"a {returned}", f"a {promised}", "return its rows or its columns")
        if not is_frame:
            return [(names[0], _as_column(values))]
        if isinstance(values, np.ndarray) and values.dtype.names:
            return [(name, _as_column(values[name])) for name in values.dtype.names]
        if isinstance(values, np.ndarray) and values.shape[1:] == (len(names),):
            return list(zip(names, map(_as_column, values.T), strict=True))
        return _columns_in_rows(_as_column(values), names)

    def _table(self, columns: list[tuple[Any, Any]], count: int) -> Any:
        """With row numbers for an index."""
        empty = as_pandas(self.empty)
        promised = _columns_of(empty)
        columns = [
            (name, each if isinstance(each, pd.Series) else objects([each] * count))
            for name, each in columns
        ]
        names, found = [name for name, _ in promised], [name for name, _ in columns]
        if empty.ndim == 1:
            columns = [(empty.name, columns[0][1])]
        elif found != names:
            if len(found) != len(names) or set(found) != set(names):
                fix = f"give meta={_meta_for(columns, is_frame=True)}"
                raise unlike_meta(f"the columns {found}", str(names), fix)
            columns = [columns[found.index(name)] for name in names]
        cast = [cast_column(c, like) for (_, c), (_, like) in zip(columns, promised, strict=True)]
        for (name, column), (_, like), fitted in zip(columns, promised, cast, strict=True):
            if fitted is None:
                each = zip(columns, promised, cast, strict=True)
                best = [
                    _wider(asked, found) if fit is None else asked for found, asked, fit in each
                ]
                raise unlike_meta(
                    f"the column {name!r} as {dtype_for(column)}",
                    f"{like.dtype}, which cannot hold its values",
                    f"give meta={_meta_for(best, empty.ndim == 2)}",
                )
        if empty.ndim == 1:
            return type(empty)(cast[0].reset_index(drop=True), name=empty.name)
        by_position = {at: column.reset_index(drop=True) for at, column in enumerate(cast)}
        table = pd.DataFrame(by_position, pd.RangeIndex(count), copy=False)
        table.columns = empty.columns
        return table if type(empty) is pd.DataFrame else type(empty)(table)

    def concat(self, results: list[_Result], partition: Any) -> Any:
        tables = [each.table for each in results if each.table is not None]
        if not tables:
            return self._no_rows(partition)
        if all(map(is_on_device, tables)) and all(each.has_labels for each in results):
            return concat(tables, uniform=True)
        tables = list(map(as_pandas, tables))
        table = concat(tables, uniform=True) if len(tables) > 1 else tables[0]
        if not all(each.has_labels for each in results):
            is_one_to_one = all(each.is_one_to_one for each in results)
            was_reset = any(each.was_reset for each in results)
            table.index = labels.labels_for(table, as_pandas(partition), is_one_to_one, was_reset)
        elif self.keeps_index and table.index.names == [None] and self.empty.index.nlevels == 1:
            table = table.rename_axis(self.empty.index.name)
        if table.ndim == 1:
            table.name = self.empty.name
        return type(self.empty)(table) if is_on_device(self.empty) else table

    def _no_rows(self, partition: Any) -> Any:
        given = {(name, each.dtype) for name, each in _columns_of(partition)}
        made = {(name, each.dtype) for name, each in _columns_of(self.empty)} - given
        nested = {name: object for name, dtype in made if is_nested(dtype)}
        return self.empty.astype(nested) if nested else self.empty.copy()


def as_pandas(value: Any) -> Any:
    return value.to_pandas() if is_on_device(value) and hasattr(value, "to_pandas") else value


def _columns_of(table: Any) -> list[tuple[Any, Any]]:
    return list(table.items()) if table.ndim == 2 else [(table.name, table)]


def _as_column(values: Any) -> Any:
    """A series, or a scalar as it is. A matrix, such as of embeddings, gives each row a vector."""
    values = as_numpy(as_pandas(values))
    if isinstance(values, pd.Series) or not types.is_list_like(values):
        return values[()] if isinstance(values, np.ndarray) else values
    if isinstance(values, Iterator):
        return objects([host_copy(each) for each in values])
    is_typed = isinstance(values, np.ndarray | pd.Index | pd.api.extensions.ExtensionArray)
    if isinstance(values, np.ma.MaskedArray) and values.ndim == 1:
        return objects(values.tolist())
    if is_typed and values.ndim == 1 and not getattr(values.dtype, "names", None):
        return pd.Series(values, dtype=object if values.dtype == object else None, copy=False)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return pd.Series(values, dtype=pd.ArrowDtype(values.type))
    if isinstance(values, Mapping | set | pd.DataFrame):
        raise RigError(
            f"the step returned a {type(values).__name__} as a column; give a list or an array, "
            "with an item for each row"
        )
    return objects(list(values))


def _columns_in_rows(column: Any, names: list[Any]) -> list[tuple[Any, Any]]:
    """Each row is a record, a sequence with an item for each name, or the one column's value."""
    rows = column.tolist() if types.is_object_dtype(column) else []
    rows = [vars(row) if is_dataclass(row) else as_numpy(row) for row in rows]
    if rows and all(isinstance(row, Mapping | pd.Series) for row in rows):
        found = dict.fromkeys(name for row in rows for name in row.keys())  # noqa: SIM118
        return [(name, objects([row.get(name) for row in rows])) for name in found]
    widths = {len(row) if types.is_list_like(row) else None for row in rows}
    if widths == {len(names)}:
        return list(zip(names, (objects(list(c)) for c in zip(*rows, strict=True)), strict=True))
    if len(names) == 1 or not len(column):
        return [(names[0], column)] if names else []
    raise unlike_meta(
        f"rows of {min(filter(None, widths), default=1)} values",
        f"the {len(names)} columns {names}",
        "return a dict of columns",
    )


def _common_length(columns: list[tuple[Any, Any]]) -> int:
    lengths = {name: len(each) for name, each in columns if isinstance(each, pd.Series)}
    if len(set(lengths.values())) > 1:
        raise RigError(
            f"the step returned columns of different lengths, {lengths}; a dict's columns are "
            "matched by position, so give each the same number of rows"
        )
    if columns and not lengths:
        raise RigError("the step returned only scalars; put them in lists, or the dict in a list")
    return max(lengths.values(), default=0)


def _wider(asked: tuple[Any, Any], found: tuple[Any, Any]) -> tuple[Any, Any]:
    """A column with only missing values shows no type, so it needs the nullable one of its own."""
    return (asked[0], asked[1].convert_dtypes()) if found[1].isna().all() else found


def _meta_for(columns: list[tuple[Any, Any]], is_frame: bool) -> str:
    """As Python source."""
    dtypes = [
        (name, dtype_for(each if isinstance(each, pd.Series) else objects([each])))
        for name, each in columns
    ]
    if not is_frame:
        return f"({dtypes[0][0]!r}, {dtypes[0][1]})"
    return "{" + ", ".join(f"{name!r}: {dtype}" for name, dtype in dtypes) + "}"
