"""Every private or undocumented name of Dask and `distributed` that dask-rig relies on.

A test fails, by name, when one of them changes.
"""

import asyncio
import contextlib
import datetime
import logging
import threading
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import distributed.system_monitor
import distributed.worker
import pynvml
from dask import _task_spec as task_spec
from dask.typing import Key
from distributed import (
    Adaptive,
    Reschedule,
    Scheduler,
    SpecCluster,
    Status,
    Worker,
    threadpoolexecutor,
)
from distributed import worker_state_machine as events
from distributed.core import ConnectionPool as ConnectionPool
from distributed.core import PooledRPCCall, error_message, rpc
from distributed.core import Server as Server
from distributed.core import send_recv as send_recv
from distributed.deploy.cluster import Cluster
from distributed.diagnostics import nvml
from distributed.protocol.compression import compressions as compressions
from distributed.protocol.compression import get_compression_settings as get_compression_settings
from distributed.protocol.compression import maybe_compress as maybe_compress
from distributed.protocol.utils import host_array as host_array
from distributed.sizeof import safe_sizeof as safe_sizeof
from distributed.spill import SpilledSize as SpilledSize
from distributed.utils_comm import gather_from_workers as gather_from_workers
from distributed.worker_memory import parse_memory_limit

from dask_rig._upstream.worker_protocol import release_all_keys
from dask_rig.errors import RigError

logger = logging.getLogger("dask_rig")

DaskThreadPoolExecutor = threadpoolexecutor.ThreadPoolExecutor
#: Such as `client.scheduler`. Its attributes call the scheduler's handlers.
SchedulerRpc = PooledRPCCall | rpc


def _start_nvml_if_possible() -> None:
    """distributed expects three of NVML's errors, and not, say, a driver version mismatch."""
    try:
        nvml.init_once()
    except pynvml.NVMLError:
        nvml.NVML_STATE = nvml.NVMLState.DISABLED_LIBRARY_NOT_FOUND


@contextlib.contextmanager
def servers_without_gpu_metrics() -> Iterator[None]:
    """Schedulers and nannies made inside watch no GPU.

    distributed would look up the first entry of the launcher's mask, and fail on a
    UUID prefix, -1 or a lost GPU. Its own switch would disable NVML for good, and the
    dashboard's GPU page with it.
    """
    _start_nvml_if_possible()
    namespace = vars(distributed.system_monitor)
    namespace["nvml"] = SimpleNamespace(device_get_count=lambda: 0)
    try:
        yield
    finally:
        namespace["nvml"] = nvml


def report_no_gpu() -> None:
    """For a CPU worker: distributed reads an empty mask as GPU 0."""
    nvml.NVML_STATE = nvml.NVMLState.DISABLED_CONFIG


def report_gpu(identity: Callable[[], Any], readings: Callable[[], Any]) -> None:
    """Make this process's GPU metrics come from these two functions."""
    _start_nvml_if_possible()
    vars(nvml).update(one_time=identity, real_time=readings)


def key_run_by(function: Callable[..., Any]) -> Any:
    """The task's key if this, given to a worker's executor, is the closure that runs a task."""
    if getattr(function, "__module__", None) != "distributed.utils":
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if "func" not in cells or cells["func"].cell_contents is not distributed.worker._run_task:
        return None
    return cells["args"].cell_contents[3]


def runs_in_executor(worker: Worker, key: Key) -> bool:
    """A task that is a coroutine runs on the event loop."""
    task = worker.state.tasks.get(key)
    return bool(task and task.run_spec and not task.run_spec.is_coro)


def error_in(outcome: dict[str, Any]) -> BaseException | None:
    """What the task raised, itself: by the time `execute` returns there is only a pickle."""
    return None if outcome["op"] == "task-finished" else outcome["actual_exception"]


def result_in(outcome: dict[str, Any]) -> Any:
    return outcome["result"]


def defer_contained_inputs(
    task: Any, contain: Callable[[Any], Any], converter_to: Callable[[type], Any]
) -> set[Any]:
    """The keys that the task gets only as items of lists, tuples and dicts.

    From now on, each such container passes through `contain` when it has been built.
    """
    contained: set[Any] = set()
    direct: set[Any] = set()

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


def log_history(worker: Worker) -> Any:
    """The handler whose records `get_logs` returns."""
    return worker._deque_handler


def _stimulus() -> str:
    return f"dask-rig-{time.time()}"


def is_success(event: Any) -> bool:
    return isinstance(event, events.ExecuteSuccessEvent)


def task_of(worker: Worker, key: Any) -> Any:
    """Its TaskState, or None."""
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


def next_tasks(worker: Worker, count: int) -> list[Any]:
    """The TaskStates that are first in line, with their inputs on this worker."""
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


def is_plain_in_memory(worker: Worker, key: Any) -> bool:
    """Whether reading it from the worker's mapping loads nothing."""
    data: Any = worker.data
    if key not in data:
        return False
    return (
        bool(data.is_plain(key))
        if hasattr(data, "is_plain")
        else key in getattr(data, "fast", data)
    )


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


def failure_event(worker: Worker, key: Any, error: BaseException) -> Any:
    run_id = worker.state.tasks[key].run_id
    return events.ExecuteFailureEvent.from_exception(
        error, key=key, run_id=run_id, stimulus_id=_stimulus()
    )


def reschedule_event(key: Any) -> Any:
    return events.RescheduleEvent(key=key, stimulus_id=_stimulus())


def received_event(peer: str, total_nbytes: int) -> Any:
    """What `Worker.gather_dep` returns on success, with no data yet."""
    return events.GatherDepSuccessEvent(
        worker=peer, total_nbytes=total_nbytes, data={}, stimulus_id=_stimulus()
    )


def unreachable_event(peer: str, total_nbytes: int) -> Any:
    return events.GatherDepNetworkFailureEvent(
        worker=peer, total_nbytes=total_nbytes, stimulus_id=_stimulus()
    )


def received_data(event: Any) -> dict[Any, Any] | None:
    return event.data if isinstance(event, events.GatherDepSuccessEvent) else None


def free_key(worker: Worker, key: Any) -> None:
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


def correct_size(worker: Worker, key: Any, size: int) -> None:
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


class ReconcilingCluster(SpecCluster):
    """A SpecCluster that leaves starting and stopping workers to its subclass.

    SpecCluster's own way never retires a worker before closing it (it passes names
    for addresses), and its lost-worker timer goes by name, so it closes a later
    worker of that name if it fires during a restart.
    """

    def before_start(self) -> None:
        """Called on the cluster's loop before the scheduler is made."""

    async def after_start(self) -> None:
        """Called once the scheduler is up. If it raises, the cluster closes."""

    async def reconcile(self) -> None:
        """Make `workers` match `worker_spec`. Calls never overlap."""

    async def before_close(self) -> None:
        """Called while the scheduler is still up."""

    def after_close(self) -> None:
        """Called however the closing went."""

    def as_html(self) -> str:
        raise NotImplementedError

    def _repr_html_(self, cluster_status: Any = None) -> str:
        return self.as_html()

    async def _start(self) -> None:
        is_first = self.status == Status.created
        self.before_start()
        try:
            await super()._start()  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            if isinstance(error.__cause__, RigError):
                raise error.__cause__ from error.__cause__.__cause__
            raise
        try:
            if is_first:
                await self.after_start()
        except BaseException:
            await self._close()
            raise

    async def _correct_state_internal(self) -> None:
        async with self._lock:
            self._correct_state_waiting = None
            await self.reconcile()

    def _update_worker_status(self, op: str, msg: Any) -> None:
        Cluster._update_worker_status(self, op, msg)

    async def _close(self) -> None:
        while self.status == Status.closing:
            await asyncio.sleep(0.01)
        try:
            if isinstance(self.scheduler, Scheduler):
                # Or each worker that leaves would be said to lose what it holds.
                release_all_keys(self.scheduler)
            # A client that loses its scheduler redials, unless its cluster is closing.
            before, self.status = self.status, Status.closing
            try:
                await self.before_close()
            finally:
                self.status = before
            if getattr(self.scheduler, "status", None) in (Status.closing, Status.closed):
                # After client.shutdown(), SpecCluster would dial it until its time ran out.
                self.shutdown_scheduler = False
            await super()._close()  # type: ignore[no-untyped-call]
        finally:
            self.after_close()

    def reconcile_soon(self) -> None:
        assert self.loop is not None
        self.loop.add_callback(self._correct_state)

    def abandon_start(self) -> None:
        """Release what a constructor that raised has left running."""
        if not hasattr(self, "_loop_runner"):
            self.status = Status.closed
            return
        with contextlib.suppress(Exception):
            self.sync(self.before_close)  # type: ignore[no-untyped-call]
            self.close(timeout=10)
        self._loop_runner.stop()

    def adopt_adaptive(self, make: Callable[[], Adaptive]) -> Adaptive:
        """Unlike `adapt`, this keeps no settings from the call before."""
        if self._adaptive is not None:
            self._adaptive.stop()
        self._adaptive = adaptive = make()
        return adaptive

    async def wait_for_loss_of_scheduler(self) -> None:
        assert self._watch_worker_status_task is not None
        await asyncio.wait([self._watch_worker_status_task])

    def keep_log_line(self, text: str) -> None:
        """For `get_logs`."""
        self._cluster_manager_logs.append((datetime.datetime.now(), text))

    @property
    def is_adaptive(self) -> bool:
        return self._adaptive is not None and self._adaptive.state in ("starting", "running")
