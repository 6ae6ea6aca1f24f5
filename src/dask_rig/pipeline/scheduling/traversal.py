"""Finding the steps in a graph, and the tasks before, after and beside them."""

from collections.abc import Callable, Iterable

from dask_rig._upstream.scheduling import TaskState
from dask_rig.pipeline.layer import placement_in
from dask_rig.pipeline.placement import StepPlacement
from dask_rig.pipeline.scheduling.loading import is_load


def calls_among(tasks: Iterable[TaskState]) -> dict[TaskState, StepPlacement]:
    """The tasks that run a step, and have yet to be scheduled."""
    return {
        task: placement
        for factory in tasks
        if (placement := placement_in(factory.run_spec))
        for task in factory.dependents
        if task.state == "released" and not is_load(task)
    }


def reached(
    starts: Iterable[TaskState], neighbours: Callable[[TaskState], Iterable[TaskState]]
) -> set[TaskState]:
    """Those one or more moves away."""
    found: set[TaskState] = set()
    stack = list(starts)
    while stack:
        fresh = set(neighbours(stack.pop())) - found
        found |= fresh
        stack += fresh
    return found


def after(calls: Iterable[TaskState], among: set[TaskState]) -> set[TaskState]:
    return reached(calls, lambda task: task.dependents & among)


def before(tasks: Iterable[TaskState], among: set[TaskState]) -> set[TaskState]:
    return reached(tasks, lambda task: task.dependencies & among)
