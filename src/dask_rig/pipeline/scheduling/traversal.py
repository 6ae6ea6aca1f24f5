"""Finding the steps in a graph, and the tasks before, after and beside them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from dask_rig._upstream.graphs import literals_in
from dask_rig._upstream.scheduling import TaskState
from dask_rig.pipeline.factory import StepFactory
from dask_rig.pipeline.placement import StepPlacement


class Call(NamedTuple):
    """A task that runs a step."""

    placement: StepPlacement
    #: Its factory's key, which tells one use of a step from another.
    use: str


def calls_among(tasks: Iterable[TaskState]) -> dict[TaskState, Call]:
    calls = {}
    for factory in tasks:
        if getattr(factory.run_spec, "func", None) is StepFactory:
            for task in factory.dependents:
                found = (a for a in literals_in(task.run_spec) if isinstance(a, StepPlacement))
                if task.state == "released" and (placement := next(found, None)):
                    calls[task] = Call(placement, str(factory.key))
    return calls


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
