"""The parts of the scheduler's and a worker's state through which a pipeline is scheduled."""

import contextlib
import logging
import pickle
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from dask._task_spec import Task
from distributed import Scheduler, Worker
from distributed.collections import HeapSet as HeapSet
from distributed.metrics import monotonic
from distributed.protocol.serialize import deserialize
from distributed.scheduler import TaskState as TaskState
from distributed.scheduler import WorkerState as WorkerState
from distributed.shuffle._core import id_from_key
from distributed.utils import thread_state  # type: ignore[attr-defined]

#: No worker offers this, so a task that asks for it stays in the state "no-worker".
HELD = "dask-rig-turn"


class Restrictions(NamedTuple):
    resources: dict[str, float] | None
    are_loose: bool


def hold(task: TaskState) -> Restrictions:
    """Keep it from being started. Returns what `unhold` needs."""
    own = Restrictions(task.resource_restrictions, task.loose_restrictions)
    task.resource_restrictions, task.loose_restrictions = {HELD: 1}, False
    return own


def unhold(task: TaskState, own: Restrictions) -> None:
    task.resource_restrictions, task.loose_restrictions = own


@contextlib.contextmanager
def _as_if_unheld(task: TaskState, own: Restrictions) -> Iterator[None]:
    unhold(task, own)
    try:
        yield
    finally:
        hold(task)


def workers_allowed(scheduler: Scheduler, task: TaskState, own: Restrictions) -> set[WorkerState]:
    """The running workers that a held task could go to."""
    with _as_if_unheld(task, own):
        valid = scheduler.valid_workers(task)
    return scheduler.running if valid is None else valid


def start(scheduler: Scheduler, tasks: Iterable[TaskState]) -> None:
    """Have the scheduler place those that it had found no worker for."""
    ready = {task.key: "processing" for task in tasks if task.state == "no-worker"}
    if ready:
        scheduler.transitions(ready, f"dask-rig-{time.time()}")  # type: ignore[arg-type]


def start_on_best(scheduler: Scheduler, task: TaskState, workers: Iterable[WorkerState]) -> None:
    """By Dask's own measure. Dask would consider only those that hold one of its inputs."""
    best = min(workers, key=lambda worker: scheduler.worker_objective(task, worker))
    own = task.worker_restrictions, task.host_restrictions
    task.worker_restrictions, task.host_restrictions = {best.address}, None
    try:
        start(scheduler, [task])
    finally:
        task.worker_restrictions, task.host_restrictions = own


def unplaced(scheduler: Scheduler) -> list[TaskState]:
    return list(scheduler.unrunnable)


def restart_timeout(scheduler: Scheduler, task: TaskState) -> None:
    """Of `no-workers-timeout`, which relies on the oldest being first."""
    del scheduler.unrunnable[task]
    scheduler.unrunnable[task] = monotonic()


def is_root(scheduler: Scheduler, task: TaskState) -> bool:
    """Whether Dask would queue it, which it does for no task that has restrictions."""
    return not task.dependencies or scheduler.is_rootish(task)


def is_placed_by_shuffle(task: TaskState) -> bool:
    """P2P deals its outputs to the workers that its barrier is restricted to."""
    return any(id_from_key(each.key) for each in task.dependencies)


def fills_a_shuffle(task: TaskState) -> bool:
    """P2P's transfers and barrier return a number, and leave their rows in workers' buffers."""
    return any(id_from_key(each.key) for each in (task, *task.dependents))


def add_task(scheduler: Scheduler, spec: Task, like: TaskState) -> TaskState:
    """With the other's priority and restrictions. `begin` sets it going."""
    task = scheduler.new_task(
        spec.key, spec, "released", next(reversed(scheduler.computations), None)
    )
    task.priority, task.retries = like.priority, like.retries
    task.resource_restrictions = like.resource_restrictions
    task.worker_restrictions = like.worker_restrictions
    task.host_restrictions = like.host_restrictions
    task.group.span_id = like.group.span_id
    for key in spec.dependencies:
        task.add_dependency(scheduler.tasks[key])
    return task


def begin(scheduler: Scheduler, task: TaskState) -> None:
    scheduler.transitions({task.key: "waiting"}, f"dask-rig-{time.time()}")


def redefine(scheduler: Scheduler, specs: Mapping[TaskState, Task]) -> None:
    """Give other work to tasks in the state "no-worker". Another task must need their inputs."""
    for task, spec in specs.items():
        for each in task.dependencies:
            each.dependents.discard(task)
            (each.waiters or set()).discard(task)
        task.run_spec, task.dependencies = spec, set()
        for key in spec.dependencies:
            task.add_dependency(scheduler.tasks[key])
    released: Any = dict.fromkeys((task.key for task in specs), "released")
    scheduler.transitions(released, f"dask-rig-{time.time()}")


def _is_not_about_ours(record: logging.LogRecord) -> bool:
    """A graph that is submitted again meets the tasks that we changed. Dask rightly keeps those."""
    text = str(record.msg)
    return not (text.startswith("Detected different") and _OURS.search(text))


_OURS = re.compile(r"old run_spec: .* loads\(|old dependencies: \{\('.*-batches-")
logging.getLogger("distributed.scheduler").addFilter(_is_not_about_ours)


def replace_by_value(scheduler: Scheduler, task: TaskState, pickled: bytes) -> None:
    """From now on it needs no inputs, and running it gives this value."""
    task.run_spec = Task(task.key, pickle.loads, pickled)
    inputs, task.dependencies = task.dependencies, set()
    for each in inputs:
        each.dependents.discard(task)

    def forget_unused() -> None:
        unused = (t for t in inputs if t.state != "forgotten" and not (t.dependents or t.who_wants))
        forgotten: Any = {each.key: "forgotten" for each in unused}
        scheduler.transitions(forgotten, f"dask-rig-{time.time()}")

    # The scheduler may be in the middle of a transition.
    scheduler.loop.add_callback(forget_unused)


async def run_in_worker(
    scheduler: Scheduler, address: str, function: Callable[..., bytes], *arguments: Any
) -> bytes:
    """As `Client.run` does."""
    answer = await scheduler.rpc(address).run(
        function=pickle.dumps(function), args=pickle.dumps(arguments)
    )
    result = answer["result"]  # The scheduler's connections do not deserialise.
    return bytes(deserialize(result.header, result.frames))


def is_status_change(event: Any) -> bool:
    return isinstance(event, dict) and event.get("action") == "worker-status-change"


def send_with_result(worker: Worker, name: str, value: Any) -> None:
    """In a task. Scheduler plugins get it in the `metadata` of the move to "memory"."""
    if task := worker.state.tasks.get(thread_state.key):
        task.metadata[name] = value
