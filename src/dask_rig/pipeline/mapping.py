"""`map_batches`: its arguments, and which kind of collection the data is."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from dask_rig.errors import OptionError
from dask_rig.pipeline.contract import check_fill_value
from dask_rig.pipeline.request import checked_request

# A library that has not been imported cannot have made the data.
_FORMATS = [
    ("dask.dataframe", ("DataFrame", "Series"), "frames"),
    ("dask.array", ("Array",), "arrays"),
    ("dask.bag", ("Bag",), "bags"),
    ("xarray", ("DataArray", "Dataset"), "xarrays"),
]


def map_batches(
    data: Any,
    step: Any,
    *,
    batch_size: int | None = None,
    span_partitions: bool = True,
    on: str | Mapping[str, float] | None = None,
    workers: int | None = None,
    concurrency: int | None = None,
    init_args: Sequence[Any] = (),
    init_kwargs: Mapping[str, Any] | None = None,
    meta: Any = None,
    keep: str | Sequence[Any] | None = None,
    columns: str | Sequence[Any] | None = None,
    max_bad_rows: float = 0,
    timeout: float | str | timedelta | None = None,
    fill_value: Any = None,
) -> Any:
    """Call `step` on each batch of `data`, on the workers that `on` names.

    The work before it runs on CPU workers, and only far enough ahead to keep the step busy.

    Parameters
    ----------
    data
        A Dask dataframe, series, array or bag, or a chunked xarray object.
    step
        A function of one batch, or a class whose instances are. It may be async, and it may yield
        its result in parts. Unless it is async, calls to one instance never overlap: a GPU worker
        makes one, and a CPU worker one for each thread that runs the step.
    batch_size
        The most rows in a batch; by default a partition. It is halved if GPU memory runs out.
    span_partitions
        Whether a batch may take rows from several partitions, to reach `batch_size`.
    on
        "gpu", "cpu", or the resources that one call needs, as in `{"GPU": 0.5}`. The default is
        "gpu", but an async step goes to CPU workers, or to any worker if there are none.
    workers
        The most workers that load the step.
    concurrency
        For an async step, the most calls in flight over the whole cluster; by default 16.
    init_args, init_kwargs
        For the class. A future or a Dask collection among them arrives as its value.
    meta
        An example of what the step returns, as for `map_partitions` and `map_blocks`; a PyArrow
        schema or types; or `data` itself if the result is like it. Without it, this call runs the
        first batch on the cluster to find out. A bag needs neither.
    keep
        For a dataframe, input columns to copy to the result.
    columns
        For a dataframe, the columns that the step gets; by default all. Others that are kept stay
        on the CPU workers.
    max_bad_rows
        How many rows the step may fail on: a count, or below 1 a fraction of all rows. Those rows
        are found, recorded and left out. By default an error fails the run.
    timeout
        The longest that one call may take, in seconds or as in "5m". With this or `max_bad_rows`,
        a step that is not async runs in a process of its own, so that a call can be stopped or
        can crash.
    fill_value
        What an array or an xarray object gets in place of a bad row's result.

    Returns
    -------
    A lazy collection of the same kind, with the same partitions, in the same order.
    """
    request = checked_request(
        step,
        batch_size=batch_size,
        span_partitions=span_partitions,
        on=on,
        workers=workers,
        concurrency=concurrency,
        init_args=init_args,
        init_kwargs=init_kwargs,
        max_bad_rows=max_bad_rows,
        timeout=timeout,
        fill_value=fill_value,
    )
    for library, classes, name in _FORMATS:
        module = sys.modules.get(library)
        if module and isinstance(data, tuple(getattr(module, each) for each in classes)):
            check_fill_value(fill_value, request.max_bad_rows, name in ("arrays", "xarrays"))
            mapper = importlib.import_module(f"dask_rig.pipeline.formats.{name}")
            if name == "frames":
                return mapper.map_over(data, request, meta, keep, columns)
            if keep is not None or columns is not None:
                raise OptionError(
                    "keep and columns name a dataframe's columns, and the data is not one; leave "
                    "them out, and have the step return what you want to keep"
                )
            return mapper.map_over(data, request, meta)
    kind = f"{type(data).__module__.partition('.')[0]}.{type(data).__name__}"
    raise OptionError(
        f"map_batches takes a Dask dataframe, array or bag, or an xarray object, not a {kind}; "
        "make one with dask.dataframe.from_pandas, dask.array.from_array or dask.bag.from_sequence"
    )
