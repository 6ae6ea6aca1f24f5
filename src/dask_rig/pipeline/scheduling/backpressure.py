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
from dask_rig.pipeline.scheduling import grouping
from dask_rig.pipeline.scheduling.loading import Loading
from dask_rig.pipeline.scheduling.pools import Pools
from dask_rig.pipeline.scheduling.state import PipelineTask, Stage, in_dasks_order
from dask_rig.pipeline.scheduling.throughput import PER_SLOT

# Tasks to a thread before a worker gets no more roots, as in Dask's own queue.
_SATURATION = 1.1
# The inputs of an async step's many tasks may take this share of a worker's memory.
_MEMORY_SHARE = 0.25


class Backpressure:
    def __init__(
        self, scheduler: Scheduler, pools: Pools, loading: Loading, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when a stage has joined `stages`, or left it."""
        self._scheduler, self._pools, self._on_change = scheduler, pools, on_change
        self._loading = loading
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
                self.stages = dict.fromkeys(sorted([*self.stages, stage], key=lambda s: s.order))
                stage.begin()
                self._on_change()
            stage.add(record)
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
        if not all(stage.unfinished or stage.to_come for stage in self.stages):
            self.stages = {each: None for each in self.stages if each.unfinished or each.to_come}
            self._on_change()
        # Later steps first, since they make requests of the earlier.
        for stage in reversed(list(self.stages)):
            self._start_calls(stage)
        while asking := next(filter(self._can_request, self.stages), None):
            self._prepare(asking, asking.queued.peek())
        for stage in list(self.stages):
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
        if not stage.queued:
            return False
        threads, slots = self._pools.feeding_threads, stage.slots
        if self._loading.wants_more_input(stage, threads):
            return True
        if stage.permits:
            slots = math.ceil(stage.most_running / PER_SLOT)
        window = stage.throughput.window(slots, threads)
        if stage.group_size == 1 and not stage.permits:
            return stage.under_way < window
        # Many small inputs are wanted here, but they may turn out to be large.
        if len(stage.preparing) > 2 * threads + 2:
            return False
        if stage.ready and sum(each.input_bytes for each in stage.ready) >= grouping.MOST_BYTES:
            return False
        return stage.under_way < window + stage.group_size - 1

    def _prepare(self, stage: Stage, record: PipelineTask) -> None:
        stage.queued.discard(record)
        stage.preparing[record] = time.monotonic()
        self._release(record)
        self._request(self._inputs_of(record))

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
        passed_over: set[PipelineTask] = set()
        while first := _first_but(stage.ready, passed_over):
            members, awaited = grouping.group_around(first, stage)
            if awaited:
                # Its neighbours are needed now, even if no later step has asked for them yet.
                room = 2 * self._pools.feeding_threads + 2 - len(stage.preparing)
                for record in [each for each in awaited if not each.is_requested][: max(room, 0)]:
                    if not passed_over:
                        self._prepare(stage, record)
                passed_over.update(members, awaited)
                continue
            if not (workers := self._workers_for(first, stage)):
                return
            if len(members) > 1:
                first = self._group(stage, members)
            self._start(first, workers)
            stage.ready.discard(first)
            if first.task.state == "processing":
                stage.note_started(first)

    def _workers_for(self, record: PipelineTask, stage: Stage) -> list[WorkerState]:
        if len(stage.running) >= (most := stage.most_running):
            return []

        def has_room(worker: WorkerState) -> bool:
            own = stage.running.keys() & worker.processing
            if len(own) >= math.ceil(most * stage.slots_by_worker.get(worker, 0) / stage.slots):
                return False
            if not (stage.permits and worker.memory_limit and len(own) >= PER_SLOT):
                return True
            held = sum(self.tasks[task.key].input_bytes for task in own)
            return bool(held < _MEMORY_SHARE * worker.memory_limit)

        return list(filter(has_room, self._allowed(record))) if stage.slots else []

    def _group(self, stage: Stage, members: list[PipelineTask]) -> PipelineTask:
        tasks, first = [each.task for each in members], members[0]
        task = grouping.add_task_for(self._scheduler, tasks)
        group = PipelineTask(task, first.surroundings, stage, follows=first.follows)
        group.feeds = any(each.feeds for each in members)
        group.held, group.is_requested = first.held, True
        self.tasks[task.key] = group
        upstream.begin(self._scheduler, task)
        pool = self._pools.gpus if stage.placement.has_device_data else self._pools.cpus
        for record in members:
            stage.drop(record)
            record.stage, record.held, record.follows = None, None, True
            record.task.resource_restrictions = None
            record.task.worker_restrictions = pool
        grouping.make_pickers(self._scheduler, tasks, task)
        return group

    def _start_roots(self, peers: frozenset[Stage]) -> None:
        """Work after the step counts against the room too, so a slow writer slows the reader."""

        def has_room(worker: WorkerState) -> bool:
            limit = math.ceil(_SATURATION * worker.nthreads) + len(worker.long_running)
            tasks = worker.processing
            return len(tasks) < limit or sum(task.key in self.tasks for task in tasks) < limit

        queue = self._roots[peers]
        while queue and not _is_ahead((first := queue.peek()).task, peers):
            if not (workers := list(filter(has_room, self._allowed(first)))):
                break
            self._start(first, workers)
            queue.discard(first)
        if not queue:
            del self._roots[peers]

    def _allowed(self, record: PipelineTask) -> set[WorkerState]:
        assert record.held is not None
        return upstream.workers_allowed(self._scheduler, record.task, record.held)

    def _start(self, record: PipelineTask, workers: list[WorkerState]) -> None:
        self._unhold(record)
        upstream.start_on_best(self._scheduler, record.task, workers)


def _first_but(ready: HeapSet[PipelineTask], others: set[PipelineTask]) -> PipelineTask | None:
    if not others:
        return ready.peek() if ready else None
    rest: list[Any] = [each for each in ready if each not in others]
    return min(rest, key=lambda each: each.task.priority, default=None)


def _is_ahead(task: TaskState, peers: frozenset[Stage]) -> bool:
    """Of a partition that one of these has not yet asked for."""
    firsts: list[Any] = [stage.queued.peek().task.priority for stage in peers if stage.queued]
    return any(first < task.priority for first in firsts)
