"""Casting an array only where its values survive."""

from typing import Any

import numpy as np

_FAMILIES = ("biufc", "SUT", "M", "m")


def cast_exactly(values: Any, dtype: np.dtype[Any]) -> Any:
    """A copy of a NumPy or CuPy array, or None. One float type may be rounded to another."""
    source = values.dtype
    if source == dtype or dtype.kind == "O":
        return values.astype(dtype)
    if not values.size:
        return np.empty_like(values, dtype)
    if source.names or dtype.names:
        return _cast_fields(values, dtype) if source.names == dtype.names else None
    if source.kind != "O" and not any({source.kind, dtype.kind} <= set(f) for f in _FAMILIES):
        return None
    if source.kind == "c" and dtype.kind != "c":
        return None if values.imag.any() else cast_exactly(values.real, dtype)
    with np.errstate(all="ignore"):
        try:
            cast = values.astype(dtype)
            return cast if _are_kept(values, cast).all() else None
        except (TypeError, ValueError, OverflowError):
            return None


def _are_kept(values: Any, cast: Any) -> Any:
    source, target = values.dtype.kind, cast.dtype.kind
    if source == "O":
        is_float = np.vectorize(lambda item: isinstance(item, float | np.floating), [bool])
        rounded = (target in "fc") & is_float(values)
        kept = cast.astype(object) == values
        kept[rounded] = _are_kept(values[rounded].astype(float), cast[rounded])
        return kept
    if source in "fc" and target in "fc":
        return np.isinf(cast) == np.isinf(values)
    back = (cast.real if target == "c" else cast).astype(values.dtype)
    kept = (back == values) | ((back != back) & (values != values))
    # -1 comes back whole from an unsigned type.
    return kept & ((cast < 0) == (values < 0)) if {source, target} == {"i", "u"} else kept


def _cast_fields(values: Any, dtype: np.dtype[Any]) -> Any:
    cast = np.empty(values.shape, dtype)
    for name in dtype.names or ():
        field = cast_exactly(values[name], dtype[name].base)
        if field is None or field.shape != cast[name].shape:
            return None
        cast[name] = field
    return cast
