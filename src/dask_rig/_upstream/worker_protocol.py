"""What distributed's workers and its scheduler say to each other, where we take part in it."""

import contextlib
import contextvars
import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

from dask._task_spec import Task
from dask.typing import Key
from distributed import Scheduler, Worker
from distributed import worker_state_machine as events
from distributed.comm.core import Comm
from distributed.core import clean_exception, error_message, send_recv
from distributed.protocol import core
from distributed.protocol import pickle as dask_pickle
from distributed.protocol.serialize import Serialized
from distributed.scheduler import WorkerState
from distributed.spill import MaxSpillExceeded
from distributed.versions import get_versions
from zict import Buffer

from dask_rig._upstream import patches

#: Why a worker closes when its scheduler has not told it to.
CUT_OFF_REASONS = ("worker-handle-scheduler-connection-broken", "worker-heartbeat-missing")
SCHEDULER_CLOSED = "scheduler-close"
SHUFFLE_REQUESTS = ("shuffle_receive", "shuffle_inputs_done")
#: The replies of a worker that has no tasks, plugins or logs.
EMPTY_REPLIES: Mapping[str, Any] = {
    "ping": b"pong",
    "call_stack": {},
    "get_logs": [],
    "run": {"status": "OK", "result": None},
    "run_coroutine": {"status": "OK", "result": None},
    "plugin_add": {"status": "OK"},
    "plugin_remove": {"status": "OK"},
}


def registration(
    address: str, name: str, folder: str, metrics: Any, extra: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Of a worker that is already leaving, so that it is given neither tasks nor data."""
    return {
        "op": "register-worker",
        "reply": False,
        "status": "closing_gracefully",
        "address": address,
        "name": name,
        "local_directory": folder,
        "metrics": metrics,
        "nanny": None,
        "nthreads": 1,  # Dask's dashboard divides by it.
        "memory_limit": 0,
        "resources": {},
        "services": {},
        "extra": dict(extra or {}),
        "versions": get_versions(),
        "pid": os.getpid(),
        "now": time.time(),
        "server_id": uuid.uuid4().hex,
        "stimulus_id": name,
    }


def idle_metrics(like: Mapping[str, Any], on_disk: int) -> dict[str, Any]:
    """With the fields of a real worker's, which Dask's pages expect of every worker."""

    def zeroed(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: zeroed(item) for name, item in value.items()}
        return 0 if isinstance(value, int | float) else value

    return {
        **zeroed({k: v for k, v in like.items() if not k.startswith(("rig", "gpu"))}),
        # The scheduler averages this into its own estimate.
        "bandwidth": {"total": like["bandwidth"]["total"], "workers": {}, "types": {}},
        "digests_total_since_heartbeat": {},
        "task_counts": {},
        "managed_bytes": on_disk,
        "spilled_bytes": {"memory": on_disk, "disk": on_disk},
        "time": time.time(),
    }


async def forward(scheduler: Scheduler, worker: str, msg: dict[str, Any], serializers: Any) -> Any:
    """As `Scheduler.proxy`, which logs a failure, and leaves a task running if it is cancelled."""
    comm = await scheduler.rpc.connect(worker)
    try:
        return await send_recv(comm, close=True, serializers=serializers, **msg)
    finally:
        scheduler.rpc.reuse(worker, comm)


async def ask_for_frames(comm: Comm, keys: Sequence[Key]) -> dict[Key, Serialized] | None:
    """Those that the worker could serialise, or None if it is busy. `comm` must not unpickle."""
    reply = await send_recv(
        comm, op="get_data", keys=keys, who=None, serializers=["dask", "pickle", "error"]
    )
    if reply["status"] != "OK":
        return None
    await comm.write("OK")
    return {key: value for key, value in reply["data"].items() if not _is_error(value.header)}


def _is_error(header: Mapping[str, Any]) -> bool:
    return header.get("serializer") == "error" or any(map(_is_error, header.get("sub-headers", ())))


async def answer_with_frames(comm: Comm, values: Mapping[Key, Serialized]) -> None:
    await comm.write({"status": "OK", "data": dict(values)})
    await comm.read()


def refusal(text: str) -> Any:
    """A reply that raises in whoever asked."""
    return error_message(RuntimeError(text), status="uncaught-error")


def removal_among(worker_events: Sequence[tuple[float, Any]]) -> Mapping[str, Any] | None:
    """The event with `expected`, `lost-scattered-tasks` and `lost-computed-tasks`."""
    return next((event for _, event in reversed(worker_events) if is_removal(event)), None)


def is_removal(event: object) -> bool:
    return isinstance(event, Mapping) and event.get("action") == "remove-worker"


def warning_event(text: str) -> dict[str, bytes]:
    """For the topic "warn". A client may not have dask-rig, so the category is a plain one."""
    return {"message": pickle.dumps(text), "category": pickle.dumps(RuntimeWarning)}


def release_all_keys(scheduler: Scheduler) -> None:
    for client, state in list(scheduler.clients.items()):
        scheduler.client_releases_keys([task.key for task in state.wants_what], client)


def workers_to_retire(
    scheduler: Scheduler, workers: Any = None, names: Any = None, **rest: Any
) -> list[WorkerState]:
    """Those that `retire_workers` would choose, given these arguments."""
    if names is not None:
        wanted = set(map(str, names))
        return [worker for worker in scheduler.workers.values() if str(worker.name) in wanted]
    if workers is None:
        own = ("close_workers", "remove", "stimulus_id")
        workers = scheduler.workers_to_close(**{k: v for k, v in rest.items() if k not in own})
    return [scheduler.workers[at] for at in workers if at in scheduler.workers]


def honour_loose_restrictions(scheduler: Scheduler) -> None:
    """Dask forgets `allow_other_workers` for a task that met a moment with no worker at all."""

    def loose_tasks() -> dict[Key, str]:
        loose = [task for task in scheduler.unrunnable if task.loose_restrictions]
        # A worker that lacks a resource would take the task, and never run it.
        return {task.key: "processing" for task in loose if not task.resource_restrictions}

    patches.apply(
        patches.LOOSE_RESTRICTIONS,
        scheduler,
        bulk_schedule_unrunnable_after_adding_worker=lambda usual: (
            lambda worker: loose_tasks() | usual(worker)
        ),
    )


def read_despite_a_full_disk(data: Any) -> None:
    """Dask's read of a spilled value fails if it cannot spill another in its place."""

    def tolerant(usual: Any) -> Any:
        def slow_to_fast(key: Key) -> Any:
            try:
                return usual(key)
            except (OSError, MaxSpillExceeded):
                return data.fast[key] if key in data.fast else data.slow[key]

        return slow_to_fast

    if isinstance(data, Buffer):
        patches.apply(patches.READ_WITH_FULL_DISK, data, slow_to_fast=tolerant)


def failed_fetch_error(event: events.StateMachineEvent) -> BaseException | None:
    """Why `gather_dep` could not read its reply, which Dask answers by waiting for ever."""
    if not isinstance(event, events.GatherDepFailureEvent):
        return None
    return clean_exception(event.exception.data)[1]


def drop_idle_connections(worker: Worker, peer: str) -> None:
    for comm in worker.rpc.available.get(peer, ()):
        comm.abort()


def end_flights(worker: Worker, keys: Iterable[Key]) -> None:
    """Of values that have come another way. Were one released first, the worker would crash."""
    patches.apply(patches.FETCH_OF_DELIVERED_VALUE)
    state = worker.state
    for task in filter(None, map(state.tasks.get, keys)):
        if task.state == "memory" and (peer := task.coming_from):
            # A new set, since the fetch is still using the old one.
            state.in_flight_workers[peer] = state.in_flight_workers[peer] - {task.key}
            state.in_flight_tasks.discard(task)
            task.coming_from = None


def fail_tasks_that_need(worker: Worker, key: Key, error: BaseException) -> None:
    """The scheduler then takes them back from this worker."""
    told = error_message(error)
    for task in worker.state.tasks[key].dependents if key in worker.state.tasks else ():
        if task.state == "waiting":
            message = {"op": "task-erred", "key": task.key, "run_id": task.run_id, **told}
            worker.batched_send({**message, "stimulus_id": f"dask-rig-{time.time()}"})


_is_reading_tasks = contextvars.ContextVar("is_reading_tasks", default=False)


@contextlib.contextmanager
def unpickling_errors_as_tasks(explain: Callable[[BaseException], None]) -> Iterator[None]:
    """In a message that is read inside, a task that cannot be unpickled raises when it runs."""

    def loads(*args: Any, **kwargs: Any) -> Any:
        try:
            return dask_pickle.loads(*args, **kwargs)
        except (Exception, SystemExit) as error:
            if not _is_reading_tasks.get():
                raise
            cause = error if isinstance(error, Exception) else ImportError(repr(error))
            explain(cause)
            return Task(None, _raise, cause)

    if vars(core)["pickle"] is dask_pickle:
        lenient = SimpleNamespace(dumps=dask_pickle.dumps, loads=loads)
        patches.apply(patches.UNPICKLING_ERRORS, core, pickle=lambda _: lenient)
    reset = _is_reading_tasks.set(True)
    try:
        yield
    finally:
        _is_reading_tasks.reset(reset)


def _raise(error: BaseException) -> NoReturn:
    raise error
