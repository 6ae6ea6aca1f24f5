"""The scheduler's records: of a task in a pipeline, and of one use of a step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from dask_rig._upstream.scheduling import HeapSet, Restrictions, TaskState, WorkerState
from dask_rig.pipeline.placement import StepPlacement
from dask_rig.pipeline.scheduling.pools import slots_on
from dask_rig.pipeline.scheduling.throughput import Surroundings, Throughput
from dask_rig.pipeline.tally import Tally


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
    def is_pending(self) -> bool:
        return self.task.state in ("waiting", "no-worker")


def in_dasks_order() -> HeapSet[PipelineTask]:
    def priority(record: PipelineTask) -> Any:
        return record.task.priority

    return HeapSet(key=priority)


def partition_of(task: TaskState) -> int:
    """Of a task that runs a step."""
    key: Any = task.key
    return int(key[-1])


class SlowCall(NamedTuple):
    partition: int
    where: str
    began_at: float
    stack: str


class Stage:
    """One use of a step. Its tasks are `queued`, `preparing`, `ready` and then `running`."""

    def __init__(self, tally: Tally, surroundings: Surroundings) -> None:
        self.placement: StepPlacement = tally.placement
        self.tally, self.surroundings = tally, surroundings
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

    def count_slots(self, workers: list[WorkerState]) -> None:
        counts = {worker: slots_on(worker, self.placement.resources) for worker in workers}
        self.slots_by_worker = {worker: count for worker, count in counts.items() if count}
        self.slots = sum(counts.values())

    @property
    def under_way(self) -> int:
        return len(self.preparing) + len(self.ready) + len(self.running)

    def drop(self, record: PipelineTask) -> None:
        self.unfinished.discard(record)
        self.queued.discard(record)
        self.preparing.pop(record, None)
        self.ready.discard(record)
        self.running.pop(record.task, None)
        self.slow_calls.pop(record.task, None)
