"""Undocumented names of `distributed`, and a worker's state: its tasks, events and transfers."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from dask import _task_spec as task_spec
from dask.typing import Key
from distributed import (
    Reschedule,
    Scheduler,
    Status,
    Worker,
    threadpoolexecutor,
)
from distributed import worker_state_machine as events
from distributed.core import ConnectionPool as ConnectionPool
from distributed.core import PooledRPCCall, rpc
from distributed.core import Server as Server
from distributed.core import error_message as error_message
from distributed.core import send_recv as send_recv
from distributed.protocol.compression import compressions as compressions
from distributed.protocol.compression import get_compression_settings as get_compression_settings
from distributed.protocol.compression import maybe_compress as maybe_compress
from distributed.protocol.utils import host_array as host_array
from distributed.sizeof import safe_sizeof as safe_sizeof
from distributed.spill import SpilledSize as SpilledSize
from distributed.utils_comm import gather_from_workers as gather_from_workers
from distributed.worker_memory import parse_memory_limit

from dask_rig._upstream import patches

logger = logging.getLogger("dask_rig")

DaskThreadPoolExecutor = threadpoolexecutor.ThreadPoolExecutor
#: Such as `client.scheduler`. Its attributes call the scheduler's handlers.
SchedulerRpc = PooledRPCCall | rpc
#: What `Worker.execute` and `Worker.gather_dep` return.
Event = events.StateMachineEvent
Success = events.ExecuteSuccessEvent
WorkerTask = events.TaskState


def runs_in_executor(worker: Worker, key: Key) -> bool:
    """A task that is a coroutine runs on the event loop."""
    task = worker.state.tasks.get(key)
    return bool(task and task.run_spec and not task.run_spec.is_coro)


def error_in(outcome: dict[str, Any]) -> BaseException | None:
    """What the task raised, itself: by the time `execute` returns there is only a pickle."""
    return None if outcome["op"] == "task-finished" else outcome["actual_exception"]


def result_in(outcome: dict[str, Any]) -> Any:
    return outcome["result"]


def take_result_from(outcome: dict[str, Any]) -> None:
    """Once `execute` has returned. The task's thread may hold on to the outcome for a while."""
    outcome.pop("result", None)


def defer_contained_inputs(
    task: Any, contain: Callable[[Any], Any], converter_to: Callable[[type], Any]
) -> set[Key]:
    """The keys that the task gets only as items of lists, tuples and dicts.

    From now on, each such container passes through `contain` when it has been built.
    """
    patches.apply(patches.LAZY_INPUTS)
    contained: set[Key] = set()
    direct: set[Key] = set()

    def visit(node: Any, is_item: bool) -> None:
        if isinstance(node, task_spec.List | task_spec.Tuple | task_spec.Dict):
            build = type(node).constructor
            node.kwargs["constructor"] = lambda items: contain(build(items))
            for position, item in enumerate(node.args):
                visit(item, is_item=node.klass is not dict or position % 2 == 1)
        elif isinstance(node, task_spec.TaskRef | task_spec.Alias):
            key = node.target if isinstance(node, task_spec.Alias) else node.key
            (contained if is_item else direct).add(key)
        elif isinstance(node, task_spec.Task):
            if node.func is list or node.func is tuple:
                node.func = converter_to(node.func)
            for argument in (*node.args, *node.kwargs.values()):
                visit(argument, is_item=False)
        elif isinstance(node, task_spec.GraphNode):
            direct.update(node.dependencies)

    visit(task, is_item=False)
    return contained - direct


def rescheduled_outcome() -> dict[str, Any]:
    """What that call returns when the task should run elsewhere."""
    return {"op": "task-erred", "actual_exception": Reschedule(), "thread": threading.get_ident()}


def failed_outcome(error: BaseException) -> dict[str, Any]:
    times = dict.fromkeys(("start", "stop"), time.time())
    return {**rescheduled_outcome(), **error_message(error), "actual_exception": error, **times}


def log_history(worker: Worker) -> logging.Handler:
    """The handler whose records `get_logs` returns."""
    return worker._deque_handler


def _stimulus() -> str:
    return f"dask-rig-{time.time()}"


def task_of(worker: Worker, key: Key) -> WorkerTask | None:
    return worker.state.tasks.get(key)


def thread_count(worker: Worker) -> int:
    return worker.state.nthreads


def is_running_tasks(worker: Worker) -> bool:
    return bool(worker.active_keys)


def has_tasks_under_way(worker: Worker) -> bool:
    """Those too whose inputs are being loaded, or whose results are being measured."""
    return bool(worker.state.executing or worker.state.long_running)


def has_seceded_tasks(worker: Worker) -> bool:
    return bool(worker.state.long_running)


def next_tasks(worker: Worker, count: int) -> list[WorkerTask]:
    """Those that are first in line, with their inputs on this worker."""
    queues = worker.state.ready, worker.state.constrained
    firsts = [task for queue in queues for task in queue.peekn(count)]
    return sorted(firsts, key=lambda task: task.priority or ())[:count]


def traces_of_work(worker: Worker) -> tuple[int, ...]:
    """It changes when a task has run, or data has come, gone or been sent."""
    state = worker.state
    return state.executed_count, state.nbytes, worker.transfer_outgoing_count_total


def memory_limit_or_share(worker: Worker) -> int:
    limit = worker.memory_manager.memory_limit
    return limit or parse_memory_limit("auto", worker.state.nthreads, logger=logger) or 0


def is_sending_too_much(worker: Worker) -> bool:
    """By Dask's own limit for peers on the same host."""
    return worker.transfer_outgoing_count >= 2 * worker.transfer_outgoing_count_limit > 0


@contextlib.contextmanager
def counted_as_sending(worker: Worker) -> Iterator[None]:
    worker.transfer_outgoing_count += 1
    try:
        yield
    finally:
        worker.transfer_outgoing_count -= 1


def failure_event(worker: Worker, key: Key, error: BaseException) -> Event:
    run_id = worker.state.tasks[key].run_id
    return events.ExecuteFailureEvent.from_exception(
        error, key=key, run_id=run_id, stimulus_id=_stimulus()
    )


def reschedule_event(key: Key) -> Event:
    return events.RescheduleEvent(key=key, stimulus_id=_stimulus())


def received_event(peer: str, total_nbytes: int) -> events.GatherDepSuccessEvent:
    """What `Worker.gather_dep` returns on success, with no data yet."""
    return events.GatherDepSuccessEvent(
        worker=peer, total_nbytes=total_nbytes, data={}, stimulus_id=_stimulus()
    )


def unreachable_event(peer: str, total_nbytes: int) -> Event:
    return events.GatherDepNetworkFailureEvent(
        worker=peer, total_nbytes=total_nbytes, stimulus_id=_stimulus()
    )


def received_data(event: Event) -> dict[Key, Any] | None:
    return event.data if isinstance(event, events.GatherDepSuccessEvent) else None


def free_key(worker: Worker, key: Key) -> None:
    """Drop a result, and tell the scheduler that this worker no longer has it."""
    worker.handle_stimulus(events.FreeKeysEvent(keys=[key], stimulus_id=_stimulus()))


@contextlib.contextmanager
def withholding(worker: Worker, resource: str) -> Iterator[Callable[[], bool]]:
    """Start no task that needs this resource. Gives a test of whether none is running."""
    amount, available = (
        worker.state.total_resources.get(resource, 0),
        worker.state.available_resources,
    )
    if amount:
        available[resource] -= amount
    try:
        yield lambda: available.get(resource, 0) > -1e-9
    finally:
        if amount:
            available[resource] += amount
            if worker.status == Status.running:
                # Makes it look for tasks that it can now start.
                worker.handle_stimulus(events.UnpauseEvent(stimulus_id=_stimulus()))


def correct_size(worker: Worker, key: Key, size: int) -> None:
    task = worker.state.tasks[key]
    worker.state.nbytes += size - (task.nbytes or 0)
    task.nbytes = size


def schedulers_on_this_loop() -> list[Scheduler]:
    """A scheduler unpickles a graph on its own loop."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return []
    running = (each for each in list(Scheduler._instances) if each.status == Status.running)
    return [each for each in running if each.loop.asyncio_loop is loop]  # type: ignore[attr-defined]


def is_scheduler_in_this_process(address: str) -> bool:
    running = (each for each in list(Scheduler._instances) if each.status == Status.running)
    return any(each.address == address for each in running)
