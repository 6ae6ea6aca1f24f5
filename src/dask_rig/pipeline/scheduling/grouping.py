"""Giving several small partitions to one task of a step, so that its batches are full.

Sizes are known only once the partitions have been computed, so the graph has a task for each. When
enough neighbours are ready, the scheduler adds a task for them all, and each of their own tasks
then only picks its result. That stays so, which gives a lost partition the same rows again.
"""

import itertools
import operator
from typing import NamedTuple

from distributed import Scheduler

from dask_rig._upstream import scheduling as upstream
from dask_rig._upstream.graphs import List, Task, TaskRef
from dask_rig._upstream.scheduling import TaskState
from dask_rig.pipeline.batching import run_partitions
from dask_rig.pipeline.layer import call_in
from dask_rig.pipeline.scheduling.state import PipelineTask, Stage, partition_of
from dask_rig.pipeline.spans import partitions_for_full_batches

_MOST_PARTITIONS = 512
# A group is planned to stay below the first, and is cut off at the second.
_USUAL_BYTES, MOST_BYTES = 32 << 20, 256 << 20

_serial = itertools.count()


def group_size(stage: Stage) -> int:
    measured, batch_size = stage.measured, stage.placement.batch_size
    if not (batch_size and stage.singles and measured.sizes):
        return 1
    fitting = int(_USUAL_BYTES / max(measured.input_bytes, 1))
    at_most = min(fitting, stage.left // max(stage.slots, 1))
    return partitions_for_full_batches(measured.sizes, batch_size, 1, at_most, _MOST_PARTITIONS)


class Group(NamedTuple):
    #: Neighbours that are ready, in order.
    members: list[PipelineTask]
    #: Those that it waits for.
    awaited: list[PipelineTask]


def group_around(first: PipelineTask, stage: Stage) -> Group:
    """Only neighbours can share batches, or rows could change their order."""
    size, number = stage.group_size, partition_of(first.task)
    if size == 1 or stage.singles.get(number) is not first:
        return Group([first], [])
    members, awaited, total = {number: first}, list[PipelineTask](), first.input_bytes
    for numbers in itertools.count(number - 1, -1), itertools.count(number + 1):
        is_adjacent = True
        for at in numbers:
            if (record := stage.singles.get(at)) is None or total >= MOST_BYTES:
                break
            if len(members) + len(awaited) >= size:
                break
            is_adjacent &= record in stage.ready
            if is_adjacent:
                members[at], total = record, total + record.input_bytes
            else:
                awaited.append(record)
    if total >= MOST_BYTES:
        awaited = []
    return Group([members[at] for at in sorted(members)], awaited)


def add_task_for(scheduler: Scheduler, members: list[TaskState]) -> TaskState:
    factories, numbers, inputs = zip(
        *filter(None, (call_in(t.run_spec) for t in members)), strict=True
    )
    name, _, token = str(members[0].key[0]).rpartition("-")  # type: ignore[index]
    key = f"{name}-batches-{token}", next(_serial), numbers[0]
    spec = Task(key, run_partitions, TaskRef(factories[0]), list(numbers), List(*inputs))
    return upstream.add_task(scheduler, spec, like=members[0])


def make_pickers(scheduler: Scheduler, members: list[TaskState], group: TaskState) -> None:
    specs = {
        task: Task(task.key, operator.getitem, TaskRef(group.key), position)
        for position, task in enumerate(members)
    }
    upstream.redefine(scheduler, specs)
