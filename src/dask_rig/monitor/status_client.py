"""Asking a scheduler, any scheduler, for its cluster's status."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any

from dask.utils import format_time

from dask_rig import extension
from dask_rig._upstream.distributed import send_recv
from dask_rig.errors import RigError
from dask_rig.launch.losses import EVENT_TOPIC
from dask_rig.monitor.observer import Observer
from dask_rig.monitor.roster import Roster
from dask_rig.monitor.status import ACTIVITIES_KEY, Status, status_of
from dask_rig.network import addresses, keys
from dask_rig.options import Options

_CLOCK_TOPIC = "dask-rig-clock"

#: It takes the name of one of the scheduler's handlers, and its keywords.
Request = Callable[..., Awaitable[Any]]


class StatusClient:
    """A scheduler with this version's monitor has the status ready. Any other has most of it."""

    def __init__(self, address: str, request: Request) -> None:
        self._address, self._request = address, request
        self._clock_lead: float | None = None

    async def status(self) -> Status:
        found = await self._request("get_metadata", keys=[extension.NAME], default=None)
        if extension.includes(found, Observer.name):
            ready: Status = await self._request("rig_status")
            return {**ready, "scheduler": self._address}
        events = await self._request("events", topic=EVENT_TOPIC)
        activities = await self._request("get_metadata", keys=[ACTIVITIES_KEY], default=None)
        # Before the workers, so that a slow reply does not make them look silent.
        now = await self._its_time()
        workers = (await self._request("identity", n_workers=-1))["workers"]
        roster = Roster.from_events(events, workers.values(), now)
        return status_of(self._address, workers, now, roster, activities)

    async def _its_time(self) -> float:
        """Our clock may differ, and a stock scheduler tells the time only by stamping an event."""
        if self._clock_lead is None:
            await self._request("log_event", topic=_CLOCK_TOPIC, msg=None)
            stamp, _ = (await self._request("events", topic=_CLOCK_TOPIC))[-1]
            self._clock_lead = stamp - time.time()
        return time.time() + self._clock_lead


async def statuses(
    given: str | None, options: Options, timeout: float
) -> AsyncGenerator[Status, None]:
    """A fresh one for each that is taken, over one connection."""
    async with _connected(given, options, timeout) as (address, request):
        client = StatusClient(address, request)
        while True:
            yield await client.status()


async def stacks(
    given: str | None, options: Options, timeout: float, all_threads: bool
) -> list[str]:
    """Sections of text. A scheduler without dask-rig's extension has no rank or step."""
    from dask_rig.monitor.stacks import Stacks

    async with _connected(given, options, timeout) as (_, request):
        scheduler: Any = _Requests(request)
        if not await extension.installed(scheduler):
            return []
        await extension.ensure_installed(scheduler, Stacks)
        return list(await request("rig_stacks", all_threads=all_threads))


class _Requests:
    """A `request` function in the form of an rpc."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def __getattr__(self, op: str) -> Callable[..., Awaitable[Any]]:
        return functools.partial(self._request, op)


@contextlib.asynccontextmanager
async def _connected(
    given: str | None, options: Options, timeout: float
) -> AsyncIterator[tuple[str, Request]]:
    """The scheduler's address, and a way to ask it that fails with a plain message."""
    if given and not options.scheduler_file and (os.path.isfile(given) or given.endswith(".json")):
        given, options = None, dataclasses.replace(options, scheduler_file=given)
    security = keys.security_of(options)
    address = addresses.running_scheduler(given, options, security)
    arguments = keys.connection_args(security, options, "client")
    comm = await addresses.reach_scheduler(address, arguments, timeout, "--timeout")

    async def request(op: str, **keywords: Any) -> Any:
        try:
            async with asyncio.timeout(timeout):
                return await send_recv(comm, op=op, **keywords)
        except TimeoutError:
            raise RigError(
                f"the scheduler at {address} did not answer within {format_time(timeout)}; "
                "raise --timeout"
            ) from None
        except OSError as error:
            raise RigError(f"the scheduler at {address} has gone") from error
        except Exception as error:
            raise RigError(
                f"{address} does not answer as a scheduler does ({error}); give the scheduler's "
                "address, not a worker's"
            ) from error

    try:
        await request("identity", n_workers=0)  # A worker refuses this, and ignores the rest.
        yield address, request
    finally:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(timeout):
                await comm.close()
