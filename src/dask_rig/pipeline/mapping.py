"""`map_batches`: its arguments, and which kind of collection the data is."""

import contextlib
import importlib
import inspect
import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from dask.utils import funcname, parse_timedelta

from dask_rig.errors import OptionError
from dask_rig.options import values
from dask_rig.pipeline.contract import check_fill_value
from dask_rig.pipeline.layer import StepRequest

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
    on: str | Mapping[str, float] = "gpu",
    init_args: Sequence[Any] = (),
    init_kwargs: Mapping[str, Any] | None = None,
    meta: Any = None,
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
        A function of one batch, or a class whose instances are. Calls to one instance never
        overlap: a GPU worker makes one, and a CPU worker one for each thread that runs the step.
    batch_size
        The most rows in a batch; by default a partition. It is halved if GPU memory runs out.
    on
        "gpu", "cpu", or the resources that one call needs, as in `{"GPU": 0.5}`.
    init_args, init_kwargs
        For the class. A future or a Dask collection among them arrives as its value.
    meta
        An example of what the step returns, as for `map_partitions` and `map_blocks`, or `data`
        itself if it is alike. Only a bag needs none, since the step is never tried here.
    max_bad_rows
        How many rows the step may fail on: a count, or below 1 a fraction of all rows. Those rows
        are found, recorded and left out. By default an error fails the run.
    timeout
        The longest that one call may take, in seconds or as in "5m". With this or `max_bad_rows`,
        the step runs in a process of its own, so that a call can be stopped or can crash.
    fill_value
        What an array or an xarray object gets in place of a bad row's result.

    Returns
    -------
    A lazy collection of the same kind, in the same order.
    """
    arguments = _arguments(step, init_args, {} if init_kwargs is None else init_kwargs)
    request = StepRequest(
        step,
        _batch_size(batch_size),
        _resources(on),
        arguments,
        _max_bad_rows(max_bad_rows),
        _timeout(timeout),
        fill_value,
    )
    for library, classes, name in _FORMATS:
        module = sys.modules.get(library)
        if module and isinstance(data, tuple(getattr(module, each) for each in classes)):
            check_fill_value(fill_value, request.max_bad_rows, name in ("arrays", "xarrays"))
            mapper = importlib.import_module(f"dask_rig.pipeline.formats.{name}")
            return mapper.map_over(data, request, meta)
    kind = f"{type(data).__module__.partition('.')[0]}.{type(data).__name__}"
    raise OptionError(
        f"map_batches takes a Dask dataframe, array or bag, or an xarray object, not a {kind}; "
        "make one with dask.dataframe.from_pandas, dask.array.from_array or dask.bag.from_sequence"
    )


def _batch_size(given: Any) -> int | None:
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or given < 1:
        raise OptionError(f"bad batch_size {given!r}; give a whole number of rows, 1 or more")
    return int(given)


def _max_bad_rows(given: Any) -> float:
    if isinstance(given, numbers.Integral) and not isinstance(given, bool) and int(given) >= 0:
        return int(given)
    # 1.0 could mean one row or all of them.
    if isinstance(given, float) and (0 <= given < 1 or (given > 1 and given.is_integer())):
        return given
    raise OptionError(
        f"bad max_bad_rows {given!r}; give a count, as in 100, or a fraction below 1, as in 0.01"
    )


def _timeout(given: Any) -> float | None:
    if given is None:
        return None
    with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError):
        if not isinstance(given, bool) and 0 < (seconds := parse_timedelta(given)) < math.inf:
            return float(seconds)
    raise OptionError(f"bad timeout {given!r}; give seconds above 0, or a time such as '5m'")


def _resources(on: Any) -> dict[str, float] | None:
    if isinstance(on, str) and on.lower() in ("gpu", "cpu"):
        return {"GPU": 1} if on.lower() == "gpu" else None
    if isinstance(on, Mapping) and on:
        amounts: dict[str, float] = values.checked("on", values.resources, on)
        if min(amounts.values()) > 0:
            return amounts
    raise OptionError(
        f"bad on {on!r}; give 'gpu', 'cpu', or resources with amounts above 0, as in {{'GPU': 1}}"
    )


def _arguments(step: Any, args: Any, kwargs: Any) -> dict[int | str, Any]:
    name = funcname(step)
    if not callable(step):
        raise OptionError(f"the step {name} cannot be called; give a function or a class")
    if not isinstance(args, tuple | list):
        raise OptionError(f"init_args is a {type(args).__name__}; give a tuple, as in (path,)")
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise OptionError("init_kwargs does not map names to values; give a dict of keywords")
    if not isinstance(step, type):
        if args or kwargs:
            raise OptionError(
                f"init_args and init_kwargs are for a class, and the step {name} is not one; "
                "use functools.partial"
            )
        return {}
    if not any("__call__" in vars(base) for base in step.__mro__):
        raise OptionError(f"instances of {name} cannot be called; give it __call__(self, batch)")
    try:
        inspect.signature(step).bind(*args, **kwargs)
    except TypeError as error:
        raise OptionError(
            f"{name} cannot be made with those arguments ({error}); change init_args or init_kwargs"
        ) from None
    except ValueError:
        pass  # A compiled class may have no signature.
    return {**dict(enumerate(args)), **kwargs}
