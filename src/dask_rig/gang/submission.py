"""`gang.submit` and `gang.run`, which check their arguments and start a gang."""

import concurrent.futures
import inspect
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Never

import cloudpickle
from dask.utils import funcname
from distributed import Client, Future

from dask_rig.errors import (
    OptionError,
    UnknownOptionError,
    nearest,
)
from dask_rig.gang import partitions
from dask_rig.gang.display import progress_line
from dask_rig.gang.handle import Gang
from dask_rig.gang.messages import GangSpec
from dask_rig.gang.script import run_script
from dask_rig.gang.sharding import SPLITS
from dask_rig.gang.termination import deferring_sigterm
from dask_rig.options import values
from dask_rig.script import startup


def _worker_names(workers: Any) -> list[str]:
    is_many = isinstance(workers, Iterable) and not isinstance(workers, str)
    if not (names := sorted(map(values.text, workers if is_many else [workers]))):
        raise ValueError("it names no worker")
    return names


def _positive_duration(value: Any) -> float:
    if not (seconds := values.duration(value)):
        raise ValueError("expected a time above 0, such as 10m")
    return seconds


def _name_of(fn: Callable[..., Any], args: tuple[Any, ...]) -> str:
    """What `dask-rig status` calls the gang."""
    return os.path.basename(args[0]) if fn is run_script else str(funcname(fn))


def submit(
    client: Client,
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    size: int | None = None,
    data: Any = None,
    split: str = "rows",
    workers: str | int | Iterable[str | int] | None = None,
    whole_gpu: bool = False,
    retries: int = 0,
    max_interruptions: int = 100,
    timeout: float | str | None = None,
    stall: float | str | None = None,
    wait: float | str = "60s",
    exit_timeout: float | str | None = "30m",
    **others: Never,
) -> Gang:
    """Start `fn(*args, **kwargs)` in `size` ranks, and return a handle at once.

    `size` defaults to every GPU, or every worker of a CPU cluster, among `workers` if that is
    given: names, addresses or hosts. With `size=1` the rank has one worker's share of a GPU,
    unless `whole_gpu`. `data` is split into a shard per rank: by "rows", nearest first;
    "ordered", the same in every run; or in whole "partitions". After a failure the whole gang
    starts again, up to `retries` times; a stall, which is that long with no report, is a failure.
    A gang that looks for a notice, as of a pre-emption, and returns, starts again up to
    `max_interruptions` times. `timeout` limits it all; `wait` limits the wait for a cluster that
    is too small and has no workers coming; `exit_timeout`, the wait for threads, child processes
    and exit handlers once every rank has returned.
    """
    for name in others:
        close = nearest(name, inspect.signature(submit).parameters, cutoff=0.8)
        raise UnknownOptionError(
            f"a gang has no option {name!r}; to pass it to the function, write "
            f"kwargs={{{name!r}: ...}}" + f", or did you mean {close!r}?" * bool(close)
        )
    if not isinstance(client, Client) or not callable(fn):
        raise OptionError("a gang takes a distributed.Client, then a function")
    try:
        call = startup.dumps_call(client, fn, args, dict(kwargs or {}))
    except Exception as error:
        raise OptionError(f"the function or its arguments cannot be pickled: {error}") from error
    if any(isinstance(value, Future) for value in (*args, *(kwargs or {}).values())):
        raise OptionError("ranks cannot take futures as arguments; pass them as data=[...]")
    size = values.checked("size", values.whole_number(1, 10**6), size)
    count = values.whole_number(0, 10**6)
    spec = GangSpec(
        id=uuid.uuid4().hex,
        name=_name_of(fn, args),
        call=call,
        is_script=fn is run_script,
        layout=None,
        size=size,
        is_sharing=not values.checked("whole_gpu", values.boolean, whole_gpu) and size == 1,
        split=values.checked("split", values.one_of(*SPLITS), split) or "rows",
        workers=values.checked("workers", _worker_names, workers),
        retries=values.checked("retries", count, retries) or 0,
        wait=values.checked("wait", values.duration, wait) or 0,
        exit_timeout=values.checked("exit_timeout", values.duration, exit_timeout),
        stall=values.checked("stall", _positive_duration, stall),
        max_interruptions=values.checked("max_interruptions", count, max_interruptions) or 0,
    )
    seconds = values.checked("timeout", values.duration, timeout)
    if data is None:
        return Gang(client, spec, None, seconds)
    enough = size or client.scheduler_info().get("n_workers")
    computing = partitions.start_computing(client, data, enough)
    spec = spec._replace(layout=cloudpickle.dumps(computing.layout))
    return Gang(client, spec, computing, seconds)


def run(client: Client, fn: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Like `submit`, but wait, showing progress, and return one result per rank."""
    gang = submit(client, fn, *args, **options)
    if client.asynchronous:
        return _await_result(gang)
    try:
        with (
            progress_line() as show,
            deferring_sigterm(gang, gang._cancel_after_notice),  # noqa: SLF001
        ):
            reports = gang._reports  # noqa: SLF001
            while not concurrent.futures.wait([gang], 0.2).done:
                why = f" ({gang.reason})" if gang.reason else ""
                show(gang.status + why, gang.size, reports[-1] if reports else {})
        return gang.result()
    finally:
        gang.cancel()


async def _await_result(gang: Gang) -> Any:
    try:
        return await gang.result()
    finally:
        gang.cancel()
