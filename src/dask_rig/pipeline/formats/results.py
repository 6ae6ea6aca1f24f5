"""What a step returned for a batch of a dataframe, as named columns, whichever form it had."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from dask_rig.errors import RigError
from dask_rig.pipeline.contract import unlike_meta
from dask_rig.pipeline.copying import as_numpy, host_copy, is_on_device
from dask_rig.pipeline.formats import foreign, labels
from dask_rig.pipeline.formats.columns import dtype_for, is_nested, objects

#: Each with its name. One may be a scalar, which stands for every row.
Columns = list[tuple[Any, Any]]


def columns_in(result: Any, empty: Any) -> tuple[Columns, bool]:
    """With whether they make a frame and not a series. `empty` is the `meta`, or None."""
    names = [] if empty is None else [name for name, _ in columns_of(empty)]
    is_frame = None if empty is None else empty.ndim == 2
    if foreign.is_arrow_table(result):
        result = dict(zip(result.column_names, result.columns, strict=True))
    elif foreign.is_model_output(result):
        result = foreign.fields_of(result, names)
        if is_frame is False and len(result) == 1:
            (result,) = result.values()
    if isinstance(result, pd.DataFrame | pd.Series | Mapping):
        is_series = isinstance(result, pd.Series)
        items = result.items() if isinstance(result, Mapping) else columns_of(result)
        columns = [(name, _as_column(each)) for name, each in items]
        if is_series is is_frame and common_length(columns):
            returned, promised = type(result).__name__, type(empty).__name__
            meta = meta_source(columns, is_frame=not is_series)
            raise unlike_meta(f"a {returned}", f"a {promised}", f"give meta={meta}")
        return columns, not is_series
    values = as_numpy(result)
    if not types.is_list_like(values) or isinstance(values, set):
        raise RigError(f"the step returned a {type(result).__name__}; return rows or columns")
    if is_frame is False:
        return [(names[0], _as_column(values))], False
    if isinstance(values, np.ndarray) and values.dtype.names:
        return [(name, _as_column(values[name])) for name in values.dtype.names], True
    if is_frame and isinstance(values, np.ndarray) and values.shape[1:] == (len(names),):
        return list(zip(names, map(_as_column, values.T), strict=True)), True
    column = _as_column(values)
    if is_frame or (len(column) and all(map(_is_record, column))):
        return _columns_in_rows(column, names), True
    return [(None, column)], False


def assemble(parts: list[Any], rows: Any, empty: Any) -> Any:
    """One frame or series, from what a step yielded: parts of its result, or single rows."""
    parts = list(map(as_pandas, parts))
    if all(_is_one_row(part, empty) for part in parts):
        return parts
    tables = [table_of([each] if _is_one_row(each, empty) else each, rows, empty) for each in parts]
    if not (filled := [each for each in tables if each is not None]):
        return []
    if len({str([(n, c.dtype) for n, c in columns_of(table)]) for table in filled}) > 1:
        filled = [table.astype(object) for table in filled]  # pandas would round large integers.
    have_labels = all(labels.has_labels(table.index, rows) for table in filled)
    whole = pd.concat(filled, ignore_index=not have_labels)
    whole.attrs = next((table.attrs for table in filled if labels.is_marked(table)), {})
    return whole


def table_of(result: Any, rows: Any, empty: Any) -> Any:
    """As a frame or a series, with its values as they are. None if it has no rows."""
    columns, is_frame = columns_in(result, empty)
    if not (count := common_length(columns)):
        return None
    if isinstance(result, pd.DataFrame | pd.Series):
        return result
    index = index_in(columns, rows)
    own = [
        each.reset_index(drop=True) if isinstance(each, pd.Series) else objects([each] * count)
        for _, each in columns
    ]
    names = [name for name, _ in columns]
    table = pd.concat(own, axis=1, keys=names) if is_frame else own[0].rename(names[0])
    table.attrs = next((c.attrs for _, c in columns if getattr(c, "attrs", None)), {})
    return table if index is None else table.set_axis(index)


def index_in(columns: Columns, rows: Any) -> Any:
    """The labels that came with them, if any did."""
    given = (each.index for _, each in columns if isinstance(each, pd.Series))
    own = [index for index in given if labels.has_labels(index, rows)]
    if not all(index.equals(own[0]) for index in own[1:]):
        raise RigError(
            "the step returned a dict of series whose indexes differ, and a dict's columns are "
            "matched by position; put them in one order, or return a DataFrame instead"
        )
    return own[0] if own else None


def _is_record(row: Any) -> bool:
    return isinstance(row, Mapping | pd.Series) or is_dataclass(row)


def _is_one_row(part: Any, empty: Any) -> bool:
    """A value, or a record with one. A flat list is a value only where `meta` has lists."""
    if isinstance(part, pd.DataFrame) or foreign.is_model_output(part):
        return False
    if foreign.is_arrow_table(part) or (isinstance(part, pd.Series) and part.dtype != object):
        return False
    if isinstance(part, pd.Series):
        return empty is not None and empty.ndim == 2
    dtypes = {} if empty is None else {name: each.dtype for name, each in columns_of(empty)}
    if isinstance(part, Mapping):
        return any(_is_one_value(each, dtypes.get(name)) for name, each in part.items())
    only = next(iter(dtypes.values())) if len(dtypes) == 1 else None
    return isinstance(part, tuple) or _is_one_value(part, only)


def _is_one_value(value: Any, dtype: Any) -> bool:
    if isinstance(value, Mapping) or not types.is_list_like(value := as_numpy(value)):
        return True
    return is_nested(dtype) and len(value) > 0 and not any(map(types.is_list_like, value))


def as_pandas(value: Any) -> Any:
    return value.to_pandas() if is_on_device(value) and hasattr(value, "to_pandas") else value


def columns_of(table: Any) -> Columns:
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
        if pa.types.is_nested(values.type):
            return values.to_pandas(integer_object_nulls=True)
        return pd.Series(values, dtype=pd.ArrowDtype(values.type))
    if isinstance(values, Mapping | set | pd.DataFrame):
        raise RigError(
            f"the step returned a {type(values).__name__} as a column; give a list or an array, "
            "with an item for each row"
        )
    return objects(list(values))


def _columns_in_rows(column: Any, names: list[Any]) -> Columns:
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


def common_length(columns: Columns) -> int:
    lengths = {name: len(each) for name, each in columns if isinstance(each, pd.Series)}
    if len(set(lengths.values())) > 1:
        raise RigError(
            f"the step returned columns of different lengths, {lengths}; a dict's columns are "
            "matched by position, so give each the same number of rows"
        )
    if columns and not lengths:
        raise RigError("the step returned only scalars; put them in lists, or the dict in a list")
    return max(lengths.values(), default=0)


def meta_source(columns: Columns, is_frame: bool) -> str:
    """As Python source."""
    dtypes = [
        (name, dtype_for(each if isinstance(each, pd.Series) else objects([each])))
        for name, each in columns
    ]
    if not is_frame:
        return f"({dtypes[0][0]!r}, {dtypes[0][1]})"
    return "{" + ", ".join(f"{name!r}: {dtype}" for name, dtype in dtypes) + "}"
