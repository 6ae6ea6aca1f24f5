"""A warning for tasks that ask for a resource which no worker has, nor is going to have."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from distributed import Scheduler

from dask_rig import extension
from dask_rig._upstream import scheduling as upstream
from dask_rig._upstream.scheduler_records import is_staying, staying
from dask_rig._upstream.scheduling import TaskState
from dask_rig._upstream.worker_protocol import warning_event
from dask_rig.errors import nearest, printable
from dask_rig.launch.losses import EVENT_TOPIC
from dask_rig.options import Options
from dask_rig.options.resolve import with_overrides
from dask_rig.pipeline.placement import has_gpu

Resources = Mapping[str, float]

_OFFERS_TOPIC = "dask-rig-offers"
_PATIENCE_SECONDS = 3.0
# A job's GPU workers may join well after its CPU workers.
_LAUNCH_SECONDS = 20.0
# A worker that has left may be restarting.
_RETURN_SECONDS = 30.0
_UNFINISHED = ("waiting", "no-worker", "queued", "processing")


class Offering(Protocol):
    @property
    def resources(self) -> Resources: ...


async def announce_slots(scheduler: Any, slots: Iterable[Offering]) -> None:
    """For a cluster that knows each worker that it may ever start."""
    offers = [dict(each) for each in {tuple(slot.resources.items()) for slot in slots}]
    await scheduler.log_event(topic=_OFFERS_TOPIC, msg={"offers": offers, "are_certain": True})


async def announce_guess(scheduler: Any, options: Options, may_have_gpus: bool) -> None:
    """For a cluster that has yet to see its hosts. It counts until its workers have come."""
    kinds = ["GPU", "CPU"] if may_have_gpus else ["CPU"]
    each = [with_overrides(options, entry) for entry in options.workers or ()] or [options]
    offers = [{kind: math.inf, **(own.resources or {})} for kind in kinds for own in each]
    await scheduler.log_event(topic=_OFFERS_TOPIC, msg={"offers": offers, "are_certain": False})


def warn(scheduler: Scheduler, action: str, text: str) -> None:
    """Clients show the second topic as warnings."""
    scheduler.log_event(EVENT_TOPIC, {"action": action, "message": printable(text)})
    scheduler.log_event("warn", warning_event(printable(text)))


def listed(resources: Resources) -> str:
    return " ".join(f"{name}={amount:g}" for name, amount in resources.items())


@dataclass
class _Need:
    who: str
    #: None is for any worker without a GPU.
    resources: Resources | None
    keys: list[Any] = field(default_factory=list)
    unmet_since: float | None = None
    is_reported: bool = False


class MissingResources(extension.Part):
    name = "dask-rig-missing-resources"
    tick_seconds = 1.0

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._needs: dict[Any, _Need] = {}
        self._present = {worker.address: _offer_of(worker) for worker in staying(scheduler)}
        self._first_joined_at = -math.inf
        #: When a worker with each offer last left.
        self._departed: dict[frozenset[tuple[str, float]], float] = {}

    def update_graph(
        self, scheduler: Scheduler, *, annotations: Mapping[str, Any], **_: Any
    ) -> None:
        alike = defaultdict(list)
        for key, resources in annotations.get("resources", {}).items():
            if resources and not (task := scheduler.tasks[key]).loose_restrictions:
                alike[tuple(resources.items())].append(task)
        for resources, tasks in alike.items():
            self.watch(f"the task {tasks[0].prefix.name}", dict(resources), tasks)

    def watch(self, who: str, resources: Resources | None, tasks: Iterable[TaskState]) -> None:
        name = resources and frozenset(resources.items())
        if name not in self._needs or not self._has_tasks(self._needs[name]):
            self._needs[name] = _Need(who, resources)
        self._needs[name].keys += [task.key for task in tasks]

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if not is_staying(scheduler.workers[worker]):
            return
        others = (each for each in scheduler.workers.values() if each.address != worker)
        if not any(map(is_staying, others)):
            self._first_joined_at = time.monotonic()
        self._present[worker] = _offer_of(scheduler.workers[worker])

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        if offer := self._present.pop(worker, None):
            self._departed[frozenset(offer.items())] = time.monotonic()

    def could_come(self, resources: Resources | None) -> bool:
        """Whether growing the cluster is sure to bring such a worker."""
        return any(_meets(offer, resources) for offer in self._announced(are_certain=True))

    def _announced(self, are_certain: bool) -> list[Resources]:
        events: Any = self.scheduler.get_events(_OFFERS_TOPIC)
        alike = (event for _, event in events if event["are_certain"] == are_certain)
        return [offer for event in alike for offer in event["offers"]]

    def _offers(self) -> list[Resources]:
        """Empty if nothing is known of the workers to come."""
        offers = [_offer_of(worker) for worker in staying(self.scheduler)]
        now = time.monotonic()
        if offers:
            offers += [dict(o) for o, at in self._departed.items() if now - at < _RETURN_SECONDS]
        if not offers or now - self._first_joined_at < _LAUNCH_SECONDS:
            offers += self._announced(are_certain=False)
        return offers + self._announced(are_certain=True)

    def _has_tasks(self, need: _Need) -> bool:
        while need.keys:
            task = self.scheduler.tasks.get(need.keys[-1])
            if task is not None and task.state in _UNFINISHED:
                return True
            need.keys.pop()
        return False

    def tick(self) -> None:
        self._needs = {name: need for name, need in self._needs.items() if self._has_tasks(need)}
        offers, now = self._offers() if self._needs else [], time.monotonic()
        for need in self._needs.values():
            if not offers or any(_meets(offer, need.resources) for offer in offers):
                need.unmet_since, need.is_reported = None, False
            elif need.unmet_since is None:
                need.unmet_since = now
            elif now - need.unmet_since >= _PATIENCE_SECONDS and not need.is_reported:
                need.is_reported = True
                warn(self.scheduler, "resource-missing", explain(need.who, need.resources, offers))


def _offer_of(worker: upstream.WorkerState) -> Resources:
    return {"GPU": 0, **worker.resources} if has_gpu(worker) else dict(worker.resources)


def _meets(offer: Resources, resources: Resources | None) -> bool:
    if resources is None:
        return "GPU" not in offer
    return all(name in offer and offer[name] >= amount for name, amount in resources.items())


def explain(who: str, resources: Resources | None, offers: list[Resources]) -> str:
    names = {name for offer in offers for name in offer}
    kinds = sorted({listed(offer).replace("=inf", "") for offer in offers} - {""})
    on_offer = " or ".join(kinds) or "no resources"
    if resources is None:
        wanted, fix = "a CPU worker, and there is none", "start some with cpu_workers"
    else:
        wanted = f"{listed(resources)}, which no worker has"
        unknown = next((name for name in resources if name not in names), None)
        by_case = {name.lower(): name for name in names}
        if unknown is None:
            fix = "ask for less, or give a worker more with resources"
        elif (like := nearest(unknown.lower(), by_case, 0.75)) is not None:
            fix = f"write {by_case[like]!r} for {unknown!r}"
        elif unknown == "GPU":
            fix = "add GPU workers, or do without one (for a step, on='cpu')"
        else:
            fix = f"give workers {unknown} with resources (--resources)"
    return f"{who} is waiting for {wanted} (workers offer {on_offer}); {fix}"
