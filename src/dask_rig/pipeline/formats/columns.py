"""Casting a pandas column only where its values survive, and naming a dtype that would fit it."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.dataframe.utils import has_known_categories
from pandas.api import types

from dask_rig.pipeline.copying import host_copy, numpy_copy
from dask_rig.pipeline.formats.casting import cast_exactly

_REFUSALS = (TypeError, ValueError, OverflowError, pa.ArrowException)
_ARROW_NAMES = {
    "halffloat": "float16()",
    "float": "float32()",
    "double": "float64()",
    "bool": "bool_()",
    "date32[day]": "date32()",
}


def objects(items: list[Any], index: Any = None) -> Any:
    """A column of just these. pandas would round integers that stand beside a None."""
    return pd.Series(np.fromiter(items, object, len(items)), index, dtype=object, copy=False)


def cast_column(column: Any, example: Any, keep_arrow: bool = False) -> Any:
    """A copy with the dtype of `example`, or None. One float type may be rounded to another."""
    dtype = example.dtype
    if types.is_object_dtype(dtype):
        return objects(host_copy(column.tolist()))
    if types.is_object_dtype(column):
        column = objects(numpy_copy(column.tolist()))
    try:
        if isinstance(dtype, pd.CategoricalDtype):
            if not has_known_categories(example):
                return column.infer_objects().astype("category").copy()
            if not column.dropna().isin(dtype.categories).all():
                return None
        if not isinstance(dtype, pd.ArrowDtype):
            return _cast_scalars(column, dtype)
        array = _cast_arrow(column, dtype.pyarrow_dtype)
    except _REFUSALS:
        return None
    if array is None:
        return None
    # Arrow may have wrapped the step's own buffer, and concatenating always copies.
    array = pa.concat_arrays([array])
    if is_nested(dtype) and column.dtype != dtype and not keep_arrow:
        return array.to_pandas(integer_object_nulls=True)
    return pd.Series(array, dtype=dtype)


def is_nested(dtype: Any) -> bool:
    """Such columns are held as objects: pandas cannot read its Parquet file of a nested dtype."""
    return isinstance(dtype, pd.ArrowDtype) and pa.types.is_nested(dtype.pyarrow_dtype)


def _cast_scalars(column: Any, dtype: Any) -> Any:
    if column.dtype == dtype:
        return column.copy()
    if all(isinstance(each, np.dtype) and each.kind != "O" for each in (column.dtype, dtype)):
        values = cast_exactly(column.to_numpy(), dtype)
        return None if values is None else pd.Series(values)
    held, missing = types.infer_dtype(column), column.isna().to_numpy()
    if held == "string" and isinstance(dtype, pd.StringDtype):
        return column.astype(dtype)
    if types.is_object_dtype(column):
        if any(map(types.is_list_like, column)):
            return None
        column = column.where(~missing, None)
    with np.errstate(all="ignore"):
        cast = column.astype(dtype).copy()
    if not np.array_equal(cast.isna(), missing):
        return None
    before, after = column[~missing], cast[~missing]
    if types.is_float_dtype(dtype) and held in ("floating", "mixed-integer-float"):
        is_kept = np.array_equal(np.isinf(before.to_numpy(float)), np.isinf(after.to_numpy(float)))
    else:
        is_kept = before.tolist() == after.tolist()
    return cast if is_kept else None


def _cast_arrow(column: Any, wanted: Any) -> Any:
    if not pa.types.is_nested(wanted):
        cast = _cast_scalars(column, pd.ArrowDtype(wanted))
        return None if cast is None else _as_arrow(cast)
    if pa.types.is_map(wanted):
        # Arrow infers no maps, and its own conversion refuses what it would cut.
        return pa.array(column.tolist(), wanted, mask=column.isna().to_numpy())
    array = _as_arrow(column)
    if array.type == wanted:
        return array
    return array.cast(wanted, safe=False) if _fits(array, wanted) else None


def _fits(array: Any, wanted: Any) -> bool:
    """Arrow's safe cast still drops fields, parses text, and lets floats overflow."""
    if array.type == wanted or array.null_count == len(array):
        return True
    if pa.types.is_struct(array.type) and pa.types.is_struct(wanted):
        return all(
            field.name in wanted.names and _fits(values, wanted.field(field.name).type)
            for field, values in zip(array.type, array.flatten(), strict=True)
        )
    if pa.types.is_nested(array.type) or pa.types.is_nested(wanted):
        are_lists = hasattr(array.type, "value_type") and hasattr(wanted, "value_type")
        return are_lists and _fits(array.flatten(), wanted.value_type)
    values = array.drop_null()
    if all(pa.types.is_floating(t) or pa.types.is_integer(t) for t in (array.type, wanted)):
        return cast_exactly(values.to_numpy(), np.dtype(wanted.to_pandas_dtype())) is not None
    return bool(values.cast(wanted).to_pylist() == values.to_pylist())


def _as_arrow(column: Any) -> Any:
    if types.is_object_dtype(column):
        cells, missing = list(map(_as_lists, column)), column.isna().to_numpy()
        if len({cell.dtype for cell in cells if isinstance(cell, np.ndarray)}) > 1:
            # Arrow takes vectors of one dtype only.
            cells = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells]
        array = pa.array(cells, mask=missing)
    else:
        array = pa.array(column)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _as_lists(cell: Any) -> Any:
    """Arrow takes arrays of one dimension only."""
    if isinstance(cell, dict):
        return {name: _as_lists(each) for name, each in cell.items()}
    is_matrix = isinstance(cell, np.ndarray) and cell.ndim > 1
    is_nested = isinstance(cell, list) and cell and not types.is_scalar(cell[0])
    return list(map(_as_lists, cell)) if is_matrix or is_nested else cell


def infer_dtype(column: Any) -> Any:
    """One that holds this column and others like it, or None if it has no value to go by."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"  # Other batches may have other categories.
    if not types.is_object_dtype(column):
        return column.dtype
    try:
        found = _as_arrow(column).type
    except _REFUSALS:
        return np.dtype(object)
    if "null" in _leaves_of(found):
        return None
    if pa.types.is_string(found):
        return pd.StringDtype()
    plain = column.dropna().infer_objects()
    if plain.dtype == object:
        return pd.ArrowDtype(found)
    needs_nulls = column.hasnans and plain.dtype.kind in "iub"
    return plain.convert_dtypes().dtype if needs_nulls else plain.dtype


def _leaves_of(found: Any) -> list[str]:
    fields = (found.field(at).type for at in range(found.num_fields))
    return [leaf for each in fields for leaf in _leaves_of(each)] or [str(found)]


def dtype_for(column: Any) -> str:
    """Python source for a dtype that holds this column, and that Dask can write as Parquet."""
    if types.is_object_dtype(column):
        column = objects(numpy_copy(column.tolist()))
        if not column.hasnans:
            column = column.infer_objects()
    if not types.is_object_dtype(column) and not isinstance(column.dtype, pd.ArrowDtype):
        return repr(str(column.dtype))
    found = arrow_type_for(column)
    return {None: "'object'", "pa.string()": "'string'"}.get(found, f"pd.ArrowDtype({found})")


def arrow_type_for(column: Any) -> str | None:
    """As Python source."""
    if types.is_object_dtype(column):
        column = objects(numpy_copy(column.tolist()))
    try:
        found = _as_arrow(column).type
    except _REFUSALS:
        return None
    return None if pa.types.is_null(found) else _source_of(found)


def _source_of(found: Any) -> str:
    if pa.types.is_struct(found):
        fields = ", ".join(f"{field.name!r}: {_source_of(field.type)}" for field in found)
        return f"pa.struct({{{fields}}})"
    if pa.types.is_map(found):
        return f"pa.map_({_source_of(found.key_type)}, {_source_of(found.item_type)})"
    if pa.types.is_dictionary(found):
        return _source_of(found.value_type)
    if pa.types.is_nested(found):
        return f"pa.list_({_source_of(found.value_type)})"
    if pa.types.is_timestamp(found):
        return f"pa.timestamp({found.unit!r}, {found.tz!r})"
    if pa.types.is_decimal(found):
        return f"pa.decimal128(38, {found.scale})"
    name = _ARROW_NAMES.get(str(found), str(found).replace("[", "('").replace("]", "')"))
    return f"pa.{name}" if name.endswith(")") else f"pa.{name}()"
