"""The scheduler's records: of a task in a pipeline, and of one use of a step."""

import itertools
import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask_rig._upstream.scheduling import HeapSet, Restrictions, TaskState, WorkerState
from dask_rig.pipeline.layer import call_in
from dask_rig.pipeline.placement import StepPlacement, has_gpu
from dask_rig.pipeline.scheduling.measurements import Measurements
from dask_rig.pipeline.scheduling.permits import Permits
from dask_rig.pipeline.scheduling.pools import slots_on
from dask_rig.pipeline.scheduling.throughput import PER_SLOT, Surroundings, Throughput
from dask_rig.pipeline.tally import Tally

_serial = itertools.count()


@dataclass(eq=False)
class PipelineTask:
    task: TaskState
    #: Of its graph.
    surroundings: Surroundings
    #: If it runs a step.
    stage: "Stage | None" = None
    #: Whether a step needs its result, directly or not.
    feeds: bool = False
    #: Whether it comes after a step, as a write does.
    follows: bool = False
    #: Whether Dask would have queued it, rather than sent it to its inputs.
    is_root: bool = False
    #: The steps whose results it is to meet, and which it should not run ahead of.
    peers: "frozenset[Stage]" = frozenset()
    has_started: bool = False
    #: Whether it is needed now. Only for those that feed a step, or run one.
    is_requested: bool = False
    #: Its own restrictions, while it is held back.
    held: Restrictions | None = None

    @property
    def needs_request(self) -> bool:
        return self.feeds or self.stage is not None

    @property
    def partitions(self) -> int:
        """Of a step's task. One that has several is given a list of their numbers."""
        numbers = getattr(self.task.run_spec, "args", ())[1:2]
        return len(numbers[0]) if numbers and isinstance(numbers[0], list) else 1

    @property
    def input_bytes(self) -> int:
        use = self.stage and self.stage.placement.use
        return sum(each.get_nbytes() for each in self.task.dependencies if each.key != use)

    @property
    def is_pending(self) -> bool:
        return self.task.state in ("waiting", "no-worker")


def in_dasks_order() -> HeapSet[PipelineTask]:
    def priority(record: PipelineTask) -> Any:
        return record.task.priority

    return HeapSet(key=priority)


def partition_of(task: TaskState) -> int:
    """The first, of a task that runs a step."""
    key: Any = task.key
    return int(key[-1])


class SlowCall(NamedTuple):
    partition: int
    where: str
    began_at: float
    stack: str


class Stage:
    """One use of a step. Its tasks are `queued`, `preparing`, `ready` and then `running`."""

    def __init__(self, tally: Tally, surroundings: Surroundings, permits: Permits | None) -> None:
        self.placement: StepPlacement = tally.placement
        self.tally, self.surroundings, self.permits = tally, surroundings, permits
        #: A step comes after those that feed it.
        self.order = next(_serial)
        #: How many partitions a `write` has for it in all, and how many of them it has submitted.
        self.expected = self.submitted = 0
        #: The partitions of the unfinished tasks.
        self.left = 0
        #: Those that wait and may be grouped, by their partitions.
        self.singles: dict[int, PipelineTask] = {}
        #: Also those that a later step has yet to ask for, which are in none of the four.
        self.unfinished: set[PipelineTask] = set()
        self.queued = in_dasks_order()
        #: With when their inputs were asked for.
        self.preparing: dict[PipelineTask, float] = {}
        self.ready = in_dasks_order()
        #: With when each was sent to its worker, or was last looked at.
        self.running: dict[TaskState, float] = {}
        self.slow_calls: dict[TaskState, SlowCall] = {}
        self.slots_by_worker: dict[WorkerState, int] = {}
        self.slots = 0
        self.begin()

    def begin(self) -> None:
        self.throughput, self.done, self.has_warned = Throughput(), 0, False
        self.measured, self.began_at = Measurements(), time.monotonic()
        self.group_size, self.is_divided = 1, False

    def usable(self, workers: list[WorkerState]) -> list[WorkerState]:
        if (resources := self.placement.resources) == {}:
            return [worker for worker in workers if not has_gpu(worker)] or workers
        return [worker for worker in workers if slots_on(worker, resources)]

    def assign(self, workers: list[WorkerState]) -> None:
        resources = self.placement.resources
        self.slots_by_worker = {w: 1 if self.permits else slots_on(w, resources) for w in workers}
        self.slots = sum(self.slots_by_worker.values())

    @property
    def lanes(self) -> int:
        """How many seconds of work its reports can add up to in a second."""
        return min(self.slots, 1) if self.permits else self.slots

    @property
    def chain(self) -> object:
        """Equal for the steps of one graph that each need the same whole GPUs."""
        resources = self.placement.resources or {}
        is_whole = resources.get("GPU", 0) >= 1
        return (self.surroundings, frozenset(resources.items())) if is_whole else self

    @property
    def to_come(self) -> int:
        return max(0, self.expected - self.submitted)

    @property
    def total(self) -> int:
        return self.done + self.left + self.to_come

    @property
    def seconds_left(self) -> float:
        return (self.left + self.to_come) * self.measured.seconds

    @property
    def tasks_left(self) -> int:
        return math.ceil((self.left + self.to_come) / self.measured.partitions_per_task)

    @property
    def most_running(self) -> int:
        """How many of its tasks its workers should have."""
        sizes, batch_size = self.measured.sizes, self.placement.batch_size
        if self.singles and not sizes:
            return self.slots  # More would be sent as they are, however small.
        if self.permits is None:
            return PER_SLOT * self.slots
        calls: float | None = None
        if sizes:
            each = sum(sizes) / len(sizes) / batch_size if batch_size else 1
            calls = each * self.measured.partitions_per_task
        return self.permits.tasks_wanted(len(self.running), calls)

    def add(self, record: PipelineTask) -> None:
        if record not in self.unfinished:
            self.unfinished.add(record)
            self.left += record.partitions
        placement = self.placement
        if (
            placement.spans_partitions
            and placement.may_be_grouped
            and call_in(record.task.run_spec)
        ):
            self.singles[partition_of(record.task)] = record

    def note_started(self, record: PipelineTask) -> None:
        self.running[record.task] = time.monotonic()
        self._drop_single(record)

    def _drop_single(self, record: PipelineTask) -> None:
        if self.singles.get(number := partition_of(record.task)) is record:
            del self.singles[number]

    @property
    def under_way(self) -> int:
        return len(self.preparing) + len(self.ready) + len(self.running)

    def drop(self, record: PipelineTask) -> None:
        if record in self.unfinished:
            self.unfinished.remove(record)
            self.left -= record.partitions
        self._drop_single(record)
        self.queued.discard(record)
        self.preparing.pop(record, None)
        self.ready.discard(record)
        self.running.pop(record.task, None)
        self.slow_calls.pop(record.task, None)
