"""A step over a dataframe or a series: its `meta`, and the columns that it gets and keeps."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.dataframe.dispatch import make_meta
from dask.utils import is_dataframe_like, is_series_like

from dask_rig._upstream.frames import map_unfused
from dask_rig._upstream.graphs import meta_of
from dask_rig.errors import OptionError
from dask_rig.pipeline.copying import is_on_device
from dask_rig.pipeline.formats.columns import infer_dtype
from dask_rig.pipeline.formats.frame_format import (
    FrameFormat,
    FrameSampler,
    kept_and_returned,
    with_kept,
)
from dask_rig.pipeline.formats.results import columns_of
from dask_rig.pipeline.layer import StepLayer
from dask_rig.pipeline.request import StepRequest
from dask_rig.pipeline.sampling import samples_of

EXAMPLE = "{'label': 'int64'}"


def map_over(data: Any, request: StepRequest, meta: Any, keep: Any, columns: Any) -> Any:
    keep, columns = _names("keep", keep, data), _names("columns", columns, data)
    aside = [name for name in keep if columns and name not in columns]
    data = data[columns + aside] if columns else data
    given = meta_of(data)
    if meta is None:
        seen = data[columns] if aside else data
        samples = samples_of(
            request, FrameSampler(None), [seen], None, is_on_device(given), EXAMPLE
        )
        empty = _inferred(pd.concat(samples))
    else:
        empty = _declared(meta, given)
    if twice := [name for name, _ in columns_of(empty) if name in keep]:
        if meta is None or empty.ndim == 1:
            raise OptionError(kept_and_returned(twice))
        empty = empty.drop(columns=twice)  # It may describe the whole result.
    keeps_index = not any(empty.index.names) or empty.index.names == given.index.names
    if keeps_index:
        empty = empty.set_axis(given.index)
    batches = FrameFormat(empty, keeps_index, keep, bool(aside), is_inferred=meta is None)
    around = functools.partial(_selected, columns), functools.partial(with_kept, keep)
    has_device_data = is_on_device(given) or is_on_device(empty)
    layer = StepLayer(request, batches, has_device_data, around if aside else None)
    whole = with_kept(keep, (empty, np.arange(0)), given) if keep else empty
    result = map_unfused(data, layer, whole)
    return result if keeps_index else result.clear_divisions()


def _selected(columns: list[Any], partition: Any) -> Any:
    return partition[columns].copy()  # A view would be sent with all that it is a view of.


def _names(argument: str, given: Any, data: Any) -> list[Any]:
    if given is None:
        return []
    if data.ndim != 2:
        raise OptionError(f"{argument} names columns, and the data is a series; call to_frame()")
    names = list(given) if isinstance(given, list | tuple | pd.Index) else [given]
    have = list(data.columns)
    if unknown := [name for name in names if name not in have]:
        raise OptionError(f"{argument} has {unknown[0]!r}, which is no column; give some of {have}")
    if len(set(names)) < len(names):
        raise OptionError(f"{argument} has a column twice, in {names}; name each once")
    if argument == "columns" and not names:
        raise OptionError("columns is empty; name those that the step needs, or leave it out")
    return names


def _inferred(sample: Any) -> Any:
    """As in Dask, a column that has shown no value is taken to be text."""
    index = sample.index[:0]
    dtypes = [(name, infer_dtype(each)) for name, each in columns_of(sample)]
    own = [pd.Series([], index, "string" if d is None else d, name) for name, d in dtypes]
    return make_meta(pd.concat(own, axis=1, keys=sample.columns) if sample.ndim == 2 else own[0])


def _declared(meta: Any, given: Any) -> Any:
    try:
        empty = make_meta(_without_arrow_types(meta), parent_meta=given)
    except (TypeError, ValueError):
        empty = None
    if not (is_dataframe_like(empty) or is_series_like(empty)):
        raise OptionError(
            f"bad meta {meta!r:.80}; give {EXAMPLE} or a PyArrow schema for a dataframe, "
            "('label', 'int64') for a series, or an example of either"
        )
    return empty


def _without_arrow_types(meta: Any) -> Any:
    def dtype(each: Any) -> Any:
        return pd.ArrowDtype(each) if isinstance(each, pa.DataType) else each

    if isinstance(meta, pa.Schema):
        return {field.name: dtype(field.type) for field in meta}
    if isinstance(meta, pa.DataType | pa.Field):
        return getattr(meta, "name", None), dtype(getattr(meta, "type", meta))
    if isinstance(meta, Mapping):
        return {name: dtype(each) for name, each in meta.items()}
    if isinstance(meta, list):
        return [(name, dtype(each)) for name, each in meta]
    return tuple(map(dtype, meta)) if isinstance(meta, tuple) else meta
