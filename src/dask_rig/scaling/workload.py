"""The part of the extension that tells a cluster with pools what kinds of work there are."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypedDict

from distributed import Scheduler
from distributed.scheduler import TaskState

from dask_rig import extension
from dask_rig._upstream.scheduler_records import is_staying, staying
from dask_rig.demand import Demand, seconds_each
from dask_rig.pipeline.placement import has_gpu

# Dask asks for more workers when results fill this much of their memory.
_MEMORY_SHARE = 0.6
# Of queued tasks, which have no restrictions.
_SAMPLE = 100
# Of the scheduler's time, at most, for looking at each waiting task.
_TIME_SHARE = 0.02


class Work(TypedDict):
    #: Each a `Demand`.
    demands: list[tuple[Any, ...]]
    #: The workers that should be the last of their pools to go.
    busy: list[str]


class Workload(extension.Part):
    name = "dask-rig-workload"

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._demands: list[Demand] = []
        self._good_until = 0.0

    def handlers(self) -> Mapping[str, Callable[..., Any]]:
        return {"rig_workload": self._describe}

    def _describe(self, seconds: float) -> Work:
        if (began := time.monotonic()) >= self._good_until:
            of_parts = (p.demands(seconds) for p in extension.parts_of(self.scheduler))
            self._demands = [*self._demands_of_tasks(seconds), *itertools.chain(*of_parts)]
            self._good_until = began + (time.monotonic() - began) / _TIME_SHARE
        demands = list(self._demands)
        if held := sum(worker.nbytes for worker in self.scheduler.workers.values()):
            demands.append(Demand("byte", held / _MEMORY_SHARE))
        return {"demands": list(map(tuple, demands)), "busy": list(self._busy(seconds))}

    def _demands_of_tasks(self, seconds: float) -> Iterator[Demand]:
        """By Dask's own rule, but for each set of resources apart."""
        scheduler, parts = self.scheduler, extension.parts_of(self.scheduler)
        claims = [p.answers_for for p in parts if type(p).demands is not extension.Part.demands]
        # A worker that leaves finishes what it has begun, and the rest must go elsewhere.
        running = (
            task
            for worker in scheduler.workers.values()
            for task in worker.processing
            if is_staying(worker) or task not in worker.executing
        )
        sample = list(itertools.islice(scheduler.queued, _SAMPLE))
        counts: defaultdict[Any, defaultdict[Any, float]] = defaultdict(lambda: defaultdict(float))
        for tasks, weight in [
            (itertools.chain(running, scheduler.unrunnable), 1.0),
            (sample, len(scheduler.queued) / max(1, len(sample))),
        ]:
            for task in tasks:
                if not any(claim(task) for claim in claims):
                    counts[tuple(self._needs(task).items())][task.group] += weight
        for resources, by_group in counts.items():
            work = sum(n * seconds_each(group) for group, n in by_group.items())
            number = round(sum(by_group.values()))
            yield Demand("task", work / seconds, dict(resources), limit=number)
        # Or a graph whose CPU and GPU tasks take turns would queue for its GPUs each time.
        later = {
            tuple(task.resource_restrictions.items())
            for task in scheduler.tasks.values()
            if task.resource_restrictions and task.state == "waiting"
        }
        for resources in later - counts.keys():
            yield Demand("task", 1, dict(resources), limit=1, is_due=False)

    def _needs(self, task: TaskState) -> Mapping[str, float]:
        """A task that only GPU workers are allowed to run needs a GPU, though it asks for none."""
        if task.resource_restrictions or not task.worker_restrictions:
            return task.resource_restrictions or {}
        named = (self.scheduler.aliases.get(each, each) for each in task.worker_restrictions)
        workers = map(self.scheduler.workers.get, named)
        return {"GPU": 1} if all(worker and has_gpu(worker) for worker in workers) else {}

    def _busy(self, seconds: float) -> Iterator[str]:
        """With an actor, or a long task. Not a GPU worker whose long task needs no GPU."""
        for worker in staying(self.scheduler):
            long = (task for task, age in worker.executing.items() if age > seconds)
            if worker.actors or any(self._needs(task) or not has_gpu(worker) for task in long):
                yield worker.address
