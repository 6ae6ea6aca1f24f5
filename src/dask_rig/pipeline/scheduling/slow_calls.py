"""Reporting a call that runs far longer than the step's others, with its stack."""

import asyncio
import pickle
import time
from collections.abc import Iterable

from dask.utils import format_time
from distributed import Scheduler

from dask_rig._upstream import scheduling as upstream
from dask_rig._upstream.scheduling import TaskState, WorkerState
from dask_rig.background import Background
from dask_rig.pipeline.batching import describe_call
from dask_rig.pipeline.missing_resources import warn
from dask_rig.pipeline.scheduling.state import SlowCall, Stage, partition_of

# A call is slow after this many times as long as a task usually takes, and this long at least.
_TIMES, _SECONDS = 10, 10.0
# With no other to compare it with.
_FIRST_SECONDS = 300.0
_ANSWER_SECONDS = 5.0


class SlowCalls:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._background = Background("looking at a slow call")

    def close(self) -> None:
        self._background.cancel()

    def check(self, stages: Iterable[Stage]) -> None:
        now = time.monotonic()
        for stage in stages:
            usual = _usual_seconds(stage)
            limit = _FIRST_SECONDS if usual is None else max(_SECONDS, _TIMES * usual)
            for task, looked_at in stage.running.items():
                worker = task.processing_on
                if worker and now - looked_at > limit and task not in stage.slow_calls:
                    stage.running[task] = now
                    self._background.start(self._look(stage, task, worker, limit, now - looked_at))

    async def _look(
        self, stage: Stage, task: TaskState, worker: WorkerState, limit: float, waited: float
    ) -> None:
        number = partition_of(task)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                arguments = worker.address, _pickled_call, stage.placement.use, number, limit
                call = pickle.loads(await upstream.run_in_worker(self._scheduler, *arguments))
        except TimeoutError:
            on_it = [each for each in stage.running if each.processing_on is worker]
            first = min(on_it, key=lambda t: (t not in worker.executing, t.priority), default=None)
            stack = "Its worker does not answer, so the call may be holding the GIL."
            call = ("", number, f"partition {number}", waited, stack) if task is first else None
        except OSError:
            return
        if call is None or task not in stage.running:
            return  # It waits behind another, or has many batches.
        _, number, rows, seconds, stack = call
        where = f"{rows}, on {worker.name}"
        stage.slow_calls[task] = SlowCall(number, where, time.monotonic() - seconds, stack)
        usual = _usual_seconds(stage)
        compared = f", where a task takes {format_time(usual)}" if usual else ""
        text = (
            f"the step {stage.placement.name} has spent {format_time(seconds)} in one call, for "
            f"{where}{compared}; give timeout to limit a call.\n{stack}"
        )
        warn(self._scheduler, "slow-call", text)


def _usual_seconds(stage: Stage) -> float | None:
    each = stage.throughput.seconds_each
    return each and each * (stage.placement.concurrency or 1)


def _pickled_call(use: str, number: int, least: float) -> bytes:
    return pickle.dumps(describe_call(use, number, least))
