"""The scheduler's queue of root tasks: sending some early, and getting those back unstarted."""

import sys
import time
from collections.abc import Callable, Iterable

import dask.config
from dask.typing import Key
from distributed import Scheduler, Worker
from distributed.scheduler import TaskState, WorkerState

from dask_rig._upstream.distributed import free_key

_RETURN = "rig-return-tasks"
_SATURATION = "distributed.scheduler.worker-saturation"
_LEAST_TASK_SECONDS, _MOST_REPORT_SECONDS = 0.00025, 0.02


def has_default_saturation(scheduler: Scheduler) -> bool:
    defaults = dask.config.merge(*dask.config.defaults)
    return bool(dask.config.get(_SATURATION, config=defaults) == scheduler.WORKER_SATURATION)


def send_first_queued(scheduler: Scheduler, worker: WorkerState) -> TaskState:
    """Whether or not the worker is full. Dask's limit is the same afterwards."""
    task, usual = scheduler.queued.peek(), scheduler.WORKER_SATURATION
    scheduler.WORKER_SATURATION = sys.maxsize
    try:
        scheduler.check_idle_saturated(worker)
        scheduler.transitions({task.key: "processing"}, f"dask-rig-{time.time()}")
    finally:
        scheduler.WORKER_SATURATION = usual
        for each in list(scheduler.idle_task_count):
            scheduler.check_idle_saturated(each)
    return task


def ask_to_return(scheduler: Scheduler, worker: WorkerState, keys: list[Key]) -> None:
    """Only the worker knows which have not started, so none runs twice."""
    scheduler.worker_send(worker.address, {"op": _RETURN, "keys": keys})


def report_less_often_while_busy(worker: Worker) -> Callable[[], None]:
    """A message costs as much as a tiny task. Returns what to call before each task."""
    usual = worker.batched_stream.interval

    def set_interval() -> None:
        busy_for = _LEAST_TASK_SECONDS * len(worker.state.ready) / worker.state.nthreads
        worker.batched_stream.interval = max(usual, min(busy_for, _MOST_REPORT_SECONDS))

    return set_interval


def return_tasks_on_request(worker: Worker) -> None:
    def give_back(keys: Iterable[Key]) -> None:
        for key in keys:
            if (task := worker.state.tasks.get(key)) and task.state in ("ready", "waiting"):
                free_key(worker, key)
                stimulus = f"dask-rig-{time.time()}"
                worker.batched_send({"op": "reschedule", "key": key, "stimulus_id": stimulus})

    worker.stream_handlers[_RETURN] = give_back
