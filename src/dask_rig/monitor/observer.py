"""The scheduler extension's part that keeps the roster, and answers requests for the status."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from distributed import Scheduler
from distributed.scheduler import WorkerState

from dask_rig import extension
from dask_rig._upstream import scheduler_records as records
from dask_rig._upstream.worker_protocol import is_removal
from dask_rig.launch.losses import EVENT_TOPIC
from dask_rig.launch.roles import is_handover_store
from dask_rig.monitor import wording
from dask_rig.monitor.roster import Roster
from dask_rig.monitor.status import ACTIVITIES_KEY, Status, silent_after, status_of
from dask_rig.monitor.worker_metrics import SpillMeter


class Observer(extension.Part):
    name = "dask-rig-status"

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self.roster = _roster_from_events(scheduler)
        # By address. The scheduler has dropped its own record by the time it logs a removal.
        self._workers: dict[str, WorkerState] = {}
        self._closing_reasons: dict[str, str] = {}
        self._meters: dict[str, SpillMeter] = {}
        self._hears_heartbeats = records.before_heartbeats(scheduler, self._meter)
        for address in scheduler.workers:
            self._follow(address)
        self.restart(scheduler)

    def handlers(self) -> dict[str, Callable[[], Status]]:
        return {"rig_status": lambda: status_in(self.scheduler)}

    async def start(self, scheduler: Scheduler) -> None:
        self.restart(scheduler)

    def restart(self, scheduler: Scheduler) -> None:
        """A scheduler empties its metadata when it starts or restarts."""
        scheduler.set_metadata([records.HTTP_PREFIX_KEY], records.http_prefix(scheduler))

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if self._follow(worker):
            self.roster.note_joining(time.time(), self._workers[worker].identity())

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == EVENT_TOPIC:
            self.roster.note_event(time.time(), self._with_name(msg))
        elif topic not in self._workers:
            return
        elif reason := records.closing_reason(msg):
            self._closing_reasons[topic] = reason
        elif is_removal(msg):
            self._meters.pop(topic, None)
            worker = self._workers.pop(topic).identity()
            trouble = self._trouble(worker, self._closing_reasons.pop(topic, None))
            self.roster.note_leaving(time.time(), worker, None if msg["expected"] else trouble)

    def _follow(self, address: str) -> bool:
        worker = self.scheduler.workers[address]
        if is_handover_store(worker.extra):
            return False
        self._workers[address] = worker
        if self._hears_heartbeats and "rig" not in worker.extra:
            self._meters[address] = SpillMeter()
            self._meter(address, worker.metrics)
        return True

    def _meter(self, address: str, metrics: dict[str, Any]) -> None:
        if meter := self._meters.get(address):
            meter.add_totals(metrics)

    def _with_name(self, event: Any) -> Any:
        """Dask puts a worker's address in the events that it sends itself."""
        sender = isinstance(event, Mapping) and self._workers.get(str(event.get("worker")))
        if not sender:
            return event
        return {**event, "worker": sender.name, "host": self.roster.host_of(sender.identity())}

    def _trouble(self, worker: Mapping[str, Any], closing_reason: str | None) -> str | None:
        if closing_reason is not None:
            is_faulty = records.is_faulty_closing(closing_reason)
            return f"closed itself ({closing_reason})" if is_faulty else None
        silence = time.time() - worker["last_seen"]
        if silence > silent_after(len(self._workers)):
            return f"was dropped after {wording.span(silence)} of silence"
        return "went without closing: it was killed, or its host or its connection failed"


def status_in(scheduler: Scheduler) -> Status:
    """Of any scheduler in this process."""
    observer = extension.find(scheduler, Observer)
    roster = observer.roster if observer else _roster_from_events(scheduler)
    activities = scheduler.get_metadata([ACTIVITIES_KEY], default=None)
    return status_of(scheduler.address, _identities(scheduler), time.time(), roster, activities)


def _identities(scheduler: Scheduler) -> dict[str, Any]:
    return {address: worker.identity() for address, worker in list(scheduler.workers.items())}


def _roster_from_events(scheduler: Scheduler) -> Roster:
    workers = _identities(scheduler).values()
    return Roster.from_events(scheduler.get_events(EVENT_TOPIC), workers, time.time())


def forget_missing(scheduler: Scheduler, launcher: str) -> None:
    """For a launcher that has been given a new number of workers. Call it on the loop."""
    if observer := extension.find(scheduler, Observer):
        observer.roster.forget_missing(launcher)
