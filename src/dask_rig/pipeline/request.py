"""The arguments that every kind of step has, checked."""

import contextlib
import functools
import inspect
import io
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import dask
from dask.base import tokenize
from dask.utils import funcname, parse_timedelta
from distributed import Future

from dask_rig.errors import OptionError
from dask_rig.options import values
from dask_rig.script.pickling import FileNamePickler

_USUAL_CONCURRENCY = 16
# Without `workers`, an async step that needs no resources gets a worker for this many calls.
_CALLS_PER_WORKER = 32


@dataclass(frozen=True)
class StepRequest:
    name: str
    #: The step, and its plain arguments by position or by name.
    pickled: bytes
    #: A delayed dict of the arguments that are futures or collections, if there are any.
    lazy: Any
    #: Equal for requests that can share an instance.
    identity: str
    batch_size: int | None
    spans_partitions: bool
    #: None asks for a worker that has no GPU, and an empty dict prefers one.
    resources: dict[str, float] | None
    workers: int | None
    #: None unless the step is async.
    concurrency: int | None
    max_bad_rows: float
    timeout: float | None
    fill_value: Any


def checked_request(
    step: Any,
    *,
    batch_size: int | None,
    span_partitions: bool,
    on: str | Mapping[str, float] | None,
    workers: int | None,
    concurrency: int | None,
    init_args: Sequence[Any],
    init_kwargs: Mapping[str, Any] | None,
    max_bad_rows: float,
    timeout: float | str | timedelta | None,
    fill_value: Any,
) -> StepRequest:
    name = funcname(step)
    arguments = _arguments(step, init_args, {} if init_kwargs is None else init_kwargs)
    batch_size = _count("batch_size", batch_size, "rows")
    workers = _count("workers", workers, "workers")
    concurrency = _count("concurrency", concurrency, "calls")
    limits = _max_bad_rows(max_bad_rows), _timeout(timeout)
    if not isinstance(span_partitions, bool):
        raise OptionError(f"bad span_partitions {span_partitions!r}; give True or False")
    if _is_async(step):
        concurrency = concurrency or _USUAL_CONCURRENCY
        resources = {} if on is None else _resources(on)
        workers = workers or (None if resources else math.ceil(concurrency / _CALLS_PER_WORKER))
    elif concurrency:
        raise OptionError(
            f"concurrency is for async steps, and {name} is not one; define it with async def, or "
            "limit its workers with workers"
        )
    else:
        resources = _resources("gpu" if on is None else on)
    lazy = {at: value for at, value in arguments.items() if _is_lazy(value)}
    plain = {at: value for at, value in arguments.items() if at not in lazy}
    try:
        FileNamePickler(file := io.BytesIO()).dump((step, plain))
    except Exception as error:
        raise OptionError(
            f"the step {name} or its arguments cannot be sent to workers ({error}); "
            "give a class, and make such things in its __init__"
        ) from error
    pickled = file.getvalue()
    delayed = dask.delayed(dict, pure=True)(list(lazy.items())) if lazy else None  # type: ignore[attr-defined]
    return StepRequest(
        name,
        pickled,
        delayed,
        tokenize(pickled, delayed, batch_size, concurrency, limits),
        batch_size,
        span_partitions and batch_size not in (None, 1),
        resources,
        workers,
        concurrency,
        *limits,
        fill_value,
    )


def _is_async(step: Any) -> bool:
    while isinstance(step, functools.partial):
        step = step.func
    candidates = [step, (step if isinstance(step, type) else type(step)).__call__]
    return any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in candidates)


def _is_lazy(value: Any) -> bool:
    return isinstance(value, Future) or dask.is_dask_collection(value)  # type: ignore[attr-defined]


def _count(name: str, given: Any, of: str) -> int | None:
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or given < 1:
        raise OptionError(f"bad {name} {given!r}; give a whole number of {of}, 1 or more")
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
        raise OptionError(
            f"the step is a {type(step).__name__}, which cannot be called; give the data first, "
            "and then a function or a class"
        )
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
        _check_takes_a_batch(name, step, "batch")
        return {}
    if not any("__call__" in vars(base) for base in step.__mro__):
        raise OptionError(f"instances of {name} cannot be called; give it __call__(self, batch)")
    if inspect.isfunction(call := inspect.getattr_static(step, "__call__")):
        _check_takes_a_batch(name, call, "self", "batch")
    try:
        inspect.signature(step).bind(*args, **kwargs)
    except TypeError as error:
        raise OptionError(
            f"{name} cannot be made with those arguments ({error}); change init_args or init_kwargs"
        ) from None
    except ValueError:
        pass  # A compiled class may have no signature.
    return {**dict(enumerate(args)), **kwargs}


def _check_takes_a_batch(name: str, function: Any, *arguments: str) -> None:
    try:
        # A decorator may supply arguments of the function that it wraps.
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        raise OptionError(
            f"the step {name} cannot be called with just a batch ({error}); give it one parameter, "
            "and pass the rest with functools.partial, or to a class with init_args"
        ) from None
    except ValueError:
        pass  # A compiled function may have no signature.
