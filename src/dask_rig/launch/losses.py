"""Naming what a cluster has lost with a worker."""

import asyncio
import heapq
import time
from collections.abc import Hashable, Mapping
from typing import Any

from dask.typing import Key
from distributed import Scheduler, Status

from dask_rig import extension
from dask_rig._upstream import worker_protocol as protocol
from dask_rig._upstream.distributed import SchedulerRpc
from dask_rig.planning.records import counted

EVENT_TOPIC = "dask-rig"
_KEYS_IN_TEXT = 3
# A large graph can keep a scheduler silent for minutes.
_ANSWER_SECONDS = 600.0


class LossReporter(extension.Part):
    """In the scheduler, so that a loss is reported even if the launcher has gone too."""

    name = "dask-rig-data-loss"

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._names = {address: worker.name for address, worker in scheduler.workers.items()}

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._names[worker] = scheduler.workers[worker].name

    def log_event(self, topic: str, msg: Any) -> None:
        is_closing = self.scheduler.status in (Status.closing, Status.closed)
        if protocol.is_removal(msg) and topic in self._names and not is_closing:
            for report in reports_of(msg, self._names.pop(topic)):
                self.scheduler.log_event(*report)


async def account_for(
    scheduler: SchedulerRpc, address: str, name: Hashable
) -> Mapping[str, Any] | None:
    """Strike off a worker that has ended. Returns the scheduler's record of that, if it has one."""
    async with asyncio.timeout(_ANSWER_SECONDS):
        await scheduler.unregister(address=address, stimulus_id=f"nanny-close-{time.time()}")
        removal = protocol.removal_among(await scheduler.events(topic=address))
        reports = reports_of(removal, name) if removal else []
        if reports and not await extension.has(scheduler, LossReporter.name):
            for topic, event in reports:
                await scheduler.log_event(topic=topic, msg=event)
    return removal


def reports_of(removal: Mapping[str, Any], worker: Hashable) -> list[tuple[str, dict[str, Any]]]:
    """The topics and events for the scheduler's record of removing a worker."""
    scattered, computed = (
        list(removal[f"lost-{kind}-tasks"]) for kind in ("scattered", "computed")
    )
    parts = []
    if scattered:
        what = f"{counted(len(scattered), 'scattered value')} ({_some(scattered)})"
        parts.append(f"{what}, which you must scatter again")
    if computed:
        what = f"{counted(len(computed), 'result')} ({_some(computed)})"
        parts.append(f"{what}, which will be computed again")
    if not parts:
        return []
    text = f"worker {worker} left with the only copy of {', and of '.join(parts)}"
    details = {"worker": worker, "scattered": scattered, "computed": len(computed)}
    event = {"action": "data-lost", "message": text, **details}
    # Clients show the second topic as warnings.
    return [(EVENT_TOPIC, event), *[("warn", protocol.warning_event(text))] * bool(scattered)]


def _some(keys: list[Key]) -> str:
    return ", ".join(heapq.nsmallest(_KEYS_IN_TEXT, map(str, keys))) + (
        ", ..." if len(keys) > _KEYS_IN_TEXT else ""
    )
