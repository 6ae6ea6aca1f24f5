"""What a scheduler forgets with a worker: that it should be there, and its counts. No I/O.

A worker that goes with a fault is missing until another takes its place. One that leaves in
good order is no longer planned.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from dask_rig.launch.roles import is_handover_store
from dask_rig.monitor import faults
from dask_rig.monitor.faults import Fault, FaultLog
from dask_rig.monitor.worker_metrics import Counts, Identity, counts_of

# An adaptive cluster goes through names without end.
_MOST_REMEMBERED = 10_000
# A nanny's longest delay, and then its wait for device memory.
_RESTARTING_SECONDS = 60.0


@dataclass
class Departed:
    name: str
    host: str
    #: None for a plain Dask worker.
    launcher: str | None
    gpus: Sequence[Mapping[str, Any]]
    counts: Counts
    fault: Fault | None = None
    #: Its launcher's other workers have since left in good order, as when a job is scaled away.
    is_scaled_away: bool = False

    def is_restarting(self, now: float) -> bool:
        if self.fault is None or self.fault["action"] != faults.RESTARTING:
            return False
        return now < self.fault["time"] + _RESTARTING_SECONDS


class Roster:
    def __init__(self) -> None:
        self.faults = FaultLog()
        #: By IP address, so that plain workers are listed with ours.
        self.hostnames: dict[str, str] = {}
        #: By name: what earlier workers add to the counts of the present one.
        self.carried_over: dict[str, Counts] = {}
        #: By host: the counts that have not been carried over to a present worker.
        self.unclaimed: dict[str, Counts] = {}
        self._present: set[str] = set()
        self._launchers: Counter[str | None] = Counter()
        self._departed: dict[tuple[str, str], Departed] = {}
        self._missing: dict[str, Departed] = {}
        self._unexplained: dict[str, Fault] = {}

    @classmethod
    def from_events(
        cls, events: Iterable[tuple[float, Any]], workers: Collection[Identity], now: float
    ) -> Self:
        """As much as can be told afterwards, for a scheduler that nobody has been observing."""
        roster = cls()
        for time, event in events:
            roster.note_event(time, event)
        workers = [each for each in workers if not is_handover_store(each)]
        for worker in workers:
            roster._add(worker)
        hosts = set(map(roster.host_of, workers))
        for gone in roster.missing:
            was_relaunched = gone.launcher and gone.host in hosts and roster._is_orphan(gone)
            was_restarted = gone.fault and gone.fault["action"] == faults.RESTARTING
            if was_relaunched or (was_restarted and not gone.is_restarting(now)):
                del roster._missing[gone.name]
        return roster

    @property
    def missing(self) -> list[Departed]:
        return [gone for gone in list(self._missing.values()) if not gone.is_scaled_away]

    def host_of(self, worker: Identity) -> str:
        ours = worker.get("rig", {}).get("hostname")
        return str(ours or self.hostnames.get(worker["host"], worker["host"]))

    def note_joining(self, now: float, worker: Identity) -> None:
        info = worker.get("rig", {})
        if self._add(worker) and not info.get("restarts"):
            self._replace_missing(now, self.host_of(worker), info)
        self._mark_scaled_away(info.get("launcher"), False)

    def note_leaving(self, now: float, worker: Identity, trouble: str | None) -> None:
        """`trouble` follows the worker's name, if it did not leave in good order."""
        name, host, info = str(worker["name"]), self.host_of(worker), worker.get("rig", {})
        launcher = info.get("launcher")
        counts = counts_of(worker).plus(self.carried_over.pop(name, Counts()))
        gone = Departed(name, host, launcher, info.get("gpus", ()), counts)
        self._keep_departed(gone)
        self._present.discard(name)
        self._launchers -= Counter([launcher])
        if trouble is None:
            self._mark_scaled_away(launcher, not self._launchers[launcher])
            return
        event = {"action": faults.VANISHED, "message": f"worker {name} {trouble}"}
        gone.fault = self.faults.add(now, {**event, "worker": name, "host": host})
        _put(self._unexplained, name, gone.fault)
        _put(self._missing, name, gone)

    def note_event(self, time: float, event: Any) -> None:
        """An event on dask-rig's topic."""
        if isinstance(event, Mapping) and event.get("action") == "worker-draining":
            # It was running, so no earlier fault explains its absence.
            self._missing.pop(str(event.get("worker")), None)
        if not faults.is_fault(event):
            return
        if faults.KINDS[event["action"]] != "worker" or "worker" not in event:
            self.faults.add(time, event)
            return
        name, host = str(event["worker"]), str(event.get("host"))
        seen = self._unexplained.pop(name, None)
        if seen and time < seen["time"] + _RESTARTING_SECONDS:
            fault = faults.explain(seen, event)
        else:
            fault = self.faults.add(time, event)
        # A replacement can be quicker than the news.
        if name in self._present:
            return
        gone = self._take_departed(host, name) or Departed(name, host, None, (), Counts())
        if slot := event.get("slot"):
            gone.launcher, gone.gpus = slot["launcher"], slot["gpus"]
            gone.counts = gone.counts._replace(restarts=max(gone.counts.restarts, slot["restarts"]))
        gone.fault, gone.is_scaled_away = fault, False
        self._keep_departed(gone)
        _put(self._missing, name, gone)
        self._mark_scaled_away(gone.launcher, False)

    def forget_missing(self, launcher: str) -> None:
        self._missing = {n: gone for n, gone in self._missing.items() if gone.launcher != launcher}

    def _add(self, worker: Identity) -> bool:
        """Returns whether its name is new."""
        name, info = str(worker["name"]), worker.get("rig", {})
        if info:
            self.hostnames[worker["host"]] = info["hostname"]
        self._present.add(name)
        self._launchers[info.get("launcher")] += 1
        was_missing = self._missing.pop(name, None) is not None
        if (earlier := self._take_departed(self.host_of(worker), name)) is None:
            return not was_missing
        # A nanny counts its own restarts, but a slot that is filled afresh has a new nanny.
        own = info.get("restarts", 0)
        uncounted = max(0, earlier.counts.restarts + min(own, 1) - own)
        self.carried_over[name] = earlier.counts._replace(restarts=uncounted)
        return False

    def _replace_missing(self, now: float, host: str, info: Mapping[str, Any]) -> None:
        """A new job or a new launch has new names, and may be on another host."""
        launcher, gpus = info.get("launcher"), _uuids(info.get("gpus", ()))
        vacant = [gone for gone in self.missing if not gone.is_restarting(now)]
        same = [gone for gone in vacant if gone.host == host and _uuids(gone.gpus) == gpus]
        alike = [
            gone
            for gone in vacant
            if self._is_orphan(gone)
            and bool(gone.gpus) == bool(gpus)
            and (gone.launcher is None) == (launcher is None)
        ]
        for gone in (same or alike)[:1]:
            del self._missing[gone.name]

    def _is_orphan(self, gone: Departed) -> bool:
        return gone.launcher is None or not self._launchers[gone.launcher]

    def _mark_scaled_away(self, launcher: str | None, is_scaled_away: bool) -> None:
        for gone in self._missing.values() if launcher else ():
            if gone.launcher == launcher:
                gone.is_scaled_away = is_scaled_away

    def _keep_departed(self, gone: Departed) -> None:
        _put(self._departed, (gone.host, gone.name), gone)
        self.unclaimed[gone.host] = self.unclaimed.get(gone.host, Counts()).plus(gone.counts)

    def _take_departed(self, host: str, name: str) -> Departed | None:
        if gone := self._departed.pop((host, name), None):
            self.unclaimed[host] = self.unclaimed[host].plus(gone.counts, times=-1)
        return gone


def _uuids(gpus: Iterable[Mapping[str, Any]]) -> list[str]:
    return [gpu["uuid"] for gpu in gpus]


def _put(bounded: dict[Any, Any], key: Any, value: Any) -> None:
    bounded[key] = value
    if len(bounded) > _MOST_REMEMBERED:
        del bounded[next(iter(bounded))]
