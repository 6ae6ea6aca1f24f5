"""Backpressure: work before a step is held back until the step asks for it.

A step asks for its next few partitions, and with them for all that they need, so no graph can
deadlock. An earlier step that is asked for queues the request, and passes it on at its own rate.
The `note_` methods are called in the middle of Dask's transitions, so only `advance` starts tasks.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from distributed import Scheduler

from dask_rig._upstream import scheduling as upstream
from dask_rig._upstream.scheduling import HeapSet, TaskState, WorkerState
from dask_rig.pipeline.scheduling.pools import Pools
from dask_rig.pipeline.scheduling.state import PipelineTask, Stage, in_dasks_order
from dask_rig.pipeline.scheduling.throughput import PER_SLOT

# Tasks to a thread before a worker gets no more roots, as in Dask's own queue.
_SATURATION = 1.1


class Backpressure:
    def __init__(self, scheduler: Scheduler, pools: Pools, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a stage has joined `stages`, or left it."""
        self._scheduler, self._pools, self._on_change = scheduler, pools, on_change
        self.tasks: dict[Any, PipelineTask] = {}
        #: Those with work left, oldest first.
        self.stages: dict[Stage, None] = {}
        self._to_review: set[PipelineTask] = set()
        #: Roots that could start, by their peers.
        self._roots: dict[frozenset[Stage], HeapSet[PipelineTask]] = defaultdict(in_dasks_order)

    def note_waiting(self, record: PipelineTask) -> None:
        """For the first time, or again after a worker was lost."""
        if record.held is None and (record.needs_request or record.is_root):
            record.held = upstream.hold(record.task)
        if stage := record.stage:
            if stage not in self.stages:
                self.stages[stage] = None
                stage.begin()
                self._on_change()
            stage.unfinished.add(record)
        self.review(record)

    def note_ready(self, record: PipelineTask) -> None:
        if record.held is None or (record.needs_request and not record.is_requested):
            return
        if stage := record.stage:
            if (requested_at := stage.preparing.pop(record, None)) is not None:
                stage.throughput.note_ready(time.monotonic() - requested_at)
            stage.ready.add(record)
        else:
            self._roots[record.peers].add(record)

    def note_ended(self, record: PipelineTask) -> None:
        """Done, failed or released. It may have been why others were held back."""
        record.is_requested = False
        self._dequeue(record)
        if record.stage:
            record.stage.drop(record)
        for each in self._inputs_of(record):
            self.review(each)

    def review(self, record: PipelineTask) -> None:
        if record.needs_request and record.is_pending:
            self._to_review.add(record)

    def make_feeder(self, record: PipelineTask) -> None:
        """A step must never wait for what is waiting for a step."""
        self._dequeue(record)
        record.feeds, record.peers = True, frozenset()
        self.review(record)

    def advance(self) -> None:
        reviewed, self._to_review = self._to_review, set()
        self._request([each for each in reviewed if self._is_needed_now(each)])
        if not all(stage.unfinished for stage in self.stages):
            self.stages = {stage: None for stage in self.stages if stage.unfinished}
            self._on_change()
        while stage := next(filter(self._can_request, self.stages), None):
            record = stage.queued.pop()
            stage.preparing[record] = time.monotonic()
            self._release(record)
            self._request(self._inputs_of(record))
        for stage in self.stages:
            self._start_calls(stage)
        for peers in sorted(self._roots, key=len, reverse=True):
            self._start_roots(peers)

    def _dequeue(self, record: PipelineTask) -> None:
        if queue := self._roots.get(record.peers):
            queue.discard(record)

    def _inputs_of(self, record: PipelineTask) -> Iterator[PipelineTask]:
        return filter(None, (self.tasks.get(each.key) for each in record.task.dependencies))

    def _is_needed_now(self, record: PipelineTask) -> bool:
        """Unless all that waits for it can wait for a step to ask."""
        if record.task.who_wants:
            return True
        will_be_requested = False
        for task in record.task.waiters or ():
            waiter = self.tasks.get(task.key)
            if waiter is None or waiter.is_requested:
                return True
            will_be_requested |= waiter.needs_request
        return not will_be_requested

    def _can_request(self, stage: Stage) -> bool:
        return bool(stage.queued) and stage.under_way < stage.throughput.window(
            stage.slots, self._pools.feeding_threads
        )

    def _request(self, wanted: Iterable[PipelineTask]) -> None:
        stack = list(wanted)
        while stack:
            record = stack.pop()
            if record.is_requested or not record.is_pending:
                continue
            if record.stage:
                record.stage.queued.add(record)
            else:
                self._release(record)
                stack += self._inputs_of(record)

    def _release(self, record: PipelineTask) -> None:
        record.is_requested = True
        if not (record.stage or record.is_root):
            self._unhold(record)
            upstream.start(self._scheduler, [record.task])
        elif record.task.state == "no-worker":
            self.note_ready(record)

    def _unhold(self, record: PipelineTask) -> None:
        if record.held is not None:
            upstream.unhold(record.task, record.held)
            record.held = None

    def _start_calls(self, stage: Stage) -> None:
        def has_room(worker: WorkerState) -> bool:
            limit = PER_SLOT * stage.slots_by_worker.get(worker, 0)
            return len(stage.running.keys() & worker.processing) < limit

        while stage.ready and self._start(first := stage.ready.peek(), has_room):
            stage.ready.discard(first)
            if first.task.state == "processing":
                stage.running[first.task] = time.monotonic()

    def _start_roots(self, peers: frozenset[Stage]) -> None:
        """Work after the step counts against the room too, so a slow writer slows the reader."""

        def has_room(worker: WorkerState) -> bool:
            limit = math.ceil(_SATURATION * worker.nthreads) + len(worker.long_running)
            tasks = worker.processing
            return len(tasks) < limit or sum(task.key in self.tasks for task in tasks) < limit

        queue = self._roots[peers]
        while queue and not _is_ahead((first := queue.peek()).task, peers):
            if not self._start(first, has_room):
                break
            queue.discard(first)
        if not queue:
            del self._roots[peers]

    def _start(self, record: PipelineTask, has_room: Callable[[WorkerState], bool]) -> bool:
        assert record.held is not None
        allowed = upstream.workers_allowed(self._scheduler, record.task, record.held)
        if workers := list(filter(has_room, allowed)):
            self._unhold(record)
            upstream.start_on_best(self._scheduler, record.task, workers)
        return bool(workers)


def _is_ahead(task: TaskState, peers: frozenset[Stage]) -> bool:
    """Of a partition that one of these has not yet asked for."""
    firsts: list[Any] = [stage.queued.peek().task.priority for stage in peers if stage.queued]
    return any(first < task.priority for first in firsts)
