"""Models that are loaded before their step has input: ahead of it, or to find its `meta`."""

import itertools
import time
from collections.abc import Collection, Iterable
from typing import Any

from distributed import Scheduler

from dask_rig._upstream import scheduling as upstream
from dask_rig._upstream.graphs import Task, TaskRef
from dask_rig._upstream.scheduling import TaskState
from dask_rig.pipeline.batching import load
from dask_rig.pipeline.scheduling.state import Stage

# A model that was loaded to find `meta` stays this long, if nothing computes the result.
_KEEP_SECONDS = 600.0
#: How much input each CPU thread prepares while a model loads. The time also bounds values whose
#: size Dask cannot measure.
AHEAD_BYTES, AHEAD_SECONDS = 32 << 20, 2.0
# A shorter load is over before the usual window of inputs has been prepared.
_SLOW_SECONDS = 0.2
# Dask's own client for tasks that are released once they have run.
_NOBODY = "fire-and-forget"


def is_load(task: TaskState) -> bool:
    return getattr(task.run_spec, "func", None) is load


class Loading:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._serial = scheduler, itertools.count()
        self._loads: dict[Stage, list[Any]] = {}
        #: By identity: the client that it is kept for, and until when.
        self._sampled: dict[str, tuple[str, float]] = {}

    def note_graph(self, stages: Collection[Stage], client: str) -> None:
        identities = [stage.placement.identity for stage in stages]
        if any(stage.placement.is_sample for stage in stages):
            until = time.monotonic() + _KEEP_SECONDS
            self._sampled.update(dict.fromkeys(identities, (client, until)))
        else:
            self.drop_samples(identities)  # From here on they are kept while they have work.

    def drop_samples(self, identities: Iterable[str]) -> None:
        for identity in identities:
            self._sampled.pop(identity, None)

    def drop_client(self, client: str) -> None:
        self.drop_samples([each for each, (own, _) in self._sampled.items() if own == client])

    def sampled(self) -> set[str]:
        now = time.monotonic()
        self.drop_samples([each for each, (_, until) in self._sampled.items() if until < now])
        return set(self._sampled)

    def is_loading(self, stage: Stage) -> bool:
        tasks = map(self._scheduler.tasks.get, self._loads.get(stage, ()))
        return any(task and task.state == "processing" for task in tasks)

    def wants_more_input(self, stage: Stage, threads: int) -> bool:
        """Beyond its usual window, since the workers that feed it would be idle."""
        return (
            0 < time.monotonic() - stage.began_at - _SLOW_SECONDS < AHEAD_SECONDS
            and len(stage.preparing) < 2 * threads
            and self.is_loading(stage)
            and sum(each.input_bytes for each in stage.ready) < threads * AHEAD_BYTES
        )

    def advance(self, stages: Collection[Stage]) -> None:
        for stage in [each for each in self._loads if each not in stages]:
            self._scheduler.client_releases_keys(self._loads.pop(stage), _NOBODY)
        for at, stage in enumerate(stages):
            if stage not in self._loads:
                self._loads[stage] = []
                self._start(stage, list(stages)[:at])

    def _start(self, stage: Stage, earlier: list[Stage]) -> None:
        """Only on workers that would be idle, and whose memory no other work is waiting for."""
        placement, first = stage.placement, next(iter(stage.unfinished), None)
        if not placement.resources or placement.has_device_data or placement.is_sample or not first:
            return
        idle = [
            w for w in stage.slots_by_worker if not any(w in s.slots_by_worker for s in earlier)
        ]
        for worker in idle if len(idle) <= stage.total else ():
            key = f"load-{placement.name}-{placement.identity}", next(self._serial)
            spec = Task(key, load, TaskRef(placement.use))
            task = upstream.add_task(self._scheduler, spec, like=first.task)
            task.resource_restrictions = dict(placement.resources)
            task.worker_restrictions, task.host_restrictions = {worker.address}, None
            self._scheduler.client_desires_keys([key], _NOBODY)
            upstream.begin(self._scheduler, task)
            self._loads[stage].append(key)
