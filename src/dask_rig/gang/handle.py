"""The client's handle on a gang, which follows it over a connection to the scheduler."""

import asyncio
import concurrent.futures
import contextlib
import functools
import pickle
import sys
import threading
import warnings
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, Never

from distributed import Client
from distributed.comm.core import Comm, CommClosedError
from distributed.protocol.serialize import deserialize_bytes

from dask_rig import extension
from dask_rig._upstream import patches
from dask_rig.errors import (
    GangCancelledError,
    GangError,
    GangInterruptedError,
    GangTimeoutError,
    RigWarning,
    printable,
)
from dask_rig.gang import partitions
from dask_rig.gang.coordinator import WAITING_FOR_DATA, Coordinator
from dask_rig.gang.display import LabelledOutput
from dask_rig.gang.messages import GangSpec
from dask_rig.gang.queue import listed
from dask_rig.gang.termination import deferring_sigterm

_ENDING_SECONDS = 15.0
# Each has a connection from the client's pool of 512, and needs another now and then.
_MOST_AT_SCHEDULER = 256
_NOT_A_FUTURE = "a gang is not a Dask future; use gang.wait, gang.as_completed or gang.gather"


class Report(dict[str, Any]):
    """The values of one call to `gang.report`, and who made it."""

    rank: int
    attempt: int


class _Connections:
    """Connects a client's gangs to the scheduler, in the order that they were submitted."""

    def __init__(self) -> None:
        self._available = asyncio.Semaphore(_MOST_AT_SCHEDULER)
        self._connecting = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def open(self, client: Any, spec: GangSpec) -> AsyncIterator[Comm]:
        async with self._available, contextlib.AsyncExitStack() as stack:
            async with self._connecting:
                await extension.ensure_installed(client.scheduler, Coordinator)
                # From the client's pool, so that closing the client ends the gang.
                comm = await client.rpc.connect(client.scheduler.address)
                stack.callback(client.rpc.reuse, client.scheduler.address, comm)
                stack.callback(comm.abort)
                await comm.write({"op": "rig_gang", "spec": spec._asdict()})
            yield comm


_connections: "weakref.WeakKeyDictionary[Client, _Connections]" = weakref.WeakKeyDictionary()


def _refusing_gangs(gather: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(gather)
    def checked(futures: Any, *args: Any, **kwargs: Any) -> Any:
        members = futures.values() if isinstance(futures, dict) else futures
        is_flat = isinstance(futures, list | tuple | set | dict)
        if Gang in map(type, members if is_flat else [futures]):
            raise TypeError(_NOT_A_FUTURE)
        return gather(futures, *args, **kwargs)

    return checked


class Gang(concurrent.futures.Future[list[Any]]):
    """A gang that is waiting, running or over, as a future of its ranks' results."""

    def __init__(
        self, client: Client, spec: GangSpec, data: partitions.Data | None, timeout: float | None
    ) -> None:
        super().__init__()
        #: "waiting", "running", then "finished", "failed" or "cancelled".
        self.status = "waiting"
        self.size = spec.size
        #: What it waits for, to start or to exit.
        self.reason: str | None = None
        #: Whether `result` must be awaited.
        self.asynchronous = bool(client.asynchronous)
        if client not in _connections:
            patches.apply(patches.GATHER_REFUSES_GANGS, client, gather=_refusing_gangs)
            _connections.setdefault(client, _Connections())
        self._client: Any = client
        self._reports: list[Report] = []
        self._news = threading.Condition()
        self._cancel_wanted = asyncio.Event()
        #: How long the ranks then have to save.
        self._grace = 0.0
        self._loop = client.loop.asyncio_loop  # type: ignore[union-attr]
        self._task = asyncio.run_coroutine_threadsafe(self._run(spec, data, timeout), self._loop)
        self._task.add_done_callback(self._settle)

    def __repr__(self) -> str:
        return f"<Gang: {self.status}, size {self.size}, {len(self._reports)} reports>"

    def __format__(self, spec: str) -> str:
        """This is all that `distributed.as_completed` quotes when it refuses one."""
        return format(f"{self!r} ({_NOT_A_FUTURE})", spec)

    def __dask_graph__(self) -> Never:
        """`distributed.wait` asks this of whatever is not a future, and would then return."""
        raise TypeError(_NOT_A_FUTURE)

    def running(self) -> bool:
        return self.status == "running"

    def cancelled(self) -> bool:
        return self.status == "cancelled"

    def result(self, timeout: float | None = None) -> Any:
        """One result per rank. Running out of `timeout` here leaves the gang running."""
        if self.asynchronous:
            return asyncio.wait_for(asyncio.shield(asyncio.wrap_future(self._task)), timeout)
        with deferring_sigterm(self, self._cancel_after_notice):
            return super().result(timeout)

    def _cancel_after_notice(self, seconds: float) -> None:
        self._grace = seconds
        self._loop.call_soon_threadsafe(self._cancel_wanted.set)

    def cancel(self) -> bool:
        """End every rank, even if they run. With a blocking client, wait until they are gone."""
        if self.done():
            return self.cancelled()
        self._loop.call_soon_threadsafe(self._cancel_wanted.set)
        if not self._client.asynchronous:
            concurrent.futures.wait([self], _ENDING_SECONDS)
        return self.cancelled() or not self.done()

    def reports(self, wait: bool = True) -> Iterator[Report]:
        """Every report so far, then each new one until the gang ends, if `wait`."""
        seen = 0
        while True:
            with self._news:
                while wait and seen == len(self._reports) and not self.done():
                    if self._client.asynchronous:
                        raise GangError("waiting would block the event loop; use wait=False")
                    self._news.wait()
                fresh = self._reports[seen:]
            if not fresh:
                return
            seen += len(fresh)
            yield from fresh

    def _settle(self, task: "concurrent.futures.Future[list[Any]]") -> None:
        if task.cancelled():
            self.status = "cancelled"
            self.set_exception(GangCancelledError("the gang ended because its client closed"))
        elif (error := task.exception()) is not None:
            self.set_exception(error)
        else:
            self.set_result(task.result())
        self._announce()

    def _announce(self) -> None:
        with self._news:
            self._news.notify_all()

    async def _run(
        self, spec: GangSpec, data: partitions.Data | None, timeout: float | None
    ) -> list[Any]:
        self._comm: Comm | None = None
        self._stacks: str | None = None
        following = asyncio.ensure_future(self._follow(spec, data))
        cancelled = asyncio.ensure_future(self._cancel_wanted.wait())
        try:
            await asyncio.wait(
                [following, cancelled], timeout=timeout, return_when="FIRST_COMPLETED"
            )
            if following.done():
                self.status = "failed" if following.exception() else "finished"
                return following.result()
            was = self.status
            why = f", since {self.reason}" if self.reason else ""
            if self._comm is not None:
                error = None
                if not cancelled.done():
                    error = f"it was still {was} after {timeout:g} s; raise timeout"
                await _cancel(self._comm, error, self._grace)
                await asyncio.wait([following], timeout=self._grace + _ENDING_SECONDS)
            if cancelled.done():
                self.status = "cancelled"
                raise GangCancelledError("the gang was cancelled")
            self.status = "failed"
            text = f"the gang was still {was} after {timeout:g} s{why}; raise timeout"
            raise GangTimeoutError(_paragraphs(text, self._stacks))
        finally:
            self.reason = None
            following.cancel()
            cancelled.cancel()
            await asyncio.gather(following, return_exceptions=True)

    async def _follow(self, spec: GangSpec, data: partitions.Data | None) -> list[Any]:
        output = LabelledOutput()
        try:
            async with _connections[self._client].open(self._client, spec) as comm:
                message = await self._converse(comm, data, output)
        except CommClosedError as error:
            raise GangError("the gang ended because its client lost the scheduler") from error
        finally:
            output.flush()
        if message["op"] != "finished":
            self._stacks = message.get("stacks")
            raise _error_from(message)
        return await asyncio.to_thread(lambda: list(map(deserialize_bytes, message["results"])))

    async def _converse(
        self, comm: Comm, data: partitions.Data | None, output: LabelledOutput
    ) -> Any:
        """Returns the scheduler's last message."""
        if data is not None:
            self.reason = WAITING_FOR_DATA
            try:
                sources = await partitions.measure(self._client, data)
            except Exception as error:
                await _cancel(comm, f"its data could not be computed: {error!r}")
                raise
            await comm.write({"op": "measured", "sources": sources})
        self._comm = comm
        while (message := await comm.read())["op"] not in ("finished", "failed", "cancelled"):
            self._take(message, output)
        return message

    def _take(self, message: Mapping[str, Any], output: LabelledOutput) -> None:
        if message["op"] == "output":
            output.write(message["rank"], message["stream"], message["text"])
        elif message["op"] == "report":
            report = Report(deserialize_bytes(message["values"]))
            report.rank, report.attempt = message["rank"], message["attempt"]
            self._reports.append(report)
            self._announce()
        elif message["op"] == "started":
            self.status, self.size, self.reason = "running", message["size"], None
        elif message["op"] == "waiting":
            self.reason = message["reason"]
        elif message["op"] == "outlasted":
            text = (
                f"rank {message['rank']} left {listed(message['names'])} running, and that has "
                "been killed; wait for a subprocess whose work matters, and end any other"
            )
            warnings.warn(printable(text), RigWarning, stacklevel=1)
        elif message["op"] == "retrying":
            self.status = "waiting"
            output.flush()
            stacks = message.get("stacks") if message.get("is_stalled") else None
            text = _paragraphs(f"{message['message']}; starting the gang again", stacks)
            print(printable(text), file=sys.stderr)
        elif message["op"] == "stopping":
            text = f"{message['why']}, so the gang has up to {message['seconds']:.0f} s to save"
            print(printable(text), file=sys.stderr)


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


async def _cancel(scheduler: Comm, error: str | None, grace: float = 0) -> None:
    """With an error, `status` lists the gang as failed."""
    with contextlib.suppress(OSError):
        await scheduler.write({"op": "cancel", "error": error, "grace": grace})


def _error_from(message: Mapping[str, Any]) -> GangError:
    text = message.get("message", "the scheduler cancelled the gang")
    kind = GangInterruptedError if message.get("is_interrupted") else GangError
    kind = GangTimeoutError if message.get("is_stalled") else kind
    error = kind(_paragraphs(text, message.get("traceback"), message.get("stacks")))
    error.rank, error.host, error.exit_code = map(message.get, ("rank", "host", "exit_code"))
    with contextlib.suppress(Exception):  # Its class may exist only in the rank.
        error.__cause__ = pickle.loads(message["error"])
    return error
