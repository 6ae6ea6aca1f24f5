"""Sending queued root tasks to workers early, while tasks are measured to be short and small.

Dask gives a worker about one root task for each thread, so that large results cannot pile up.
With tiny tasks the worker then mostly waits, and every message carries one task.

Each group of queued tasks has a *window*: how many tasks beyond its threads a worker may hold
when it is sent one of them. The window opens slowly as the group's own tasks finish. Any task
that is long or large closes all windows, since it may be what the small ones lead to.
"""

from collections import defaultdict
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskGroup, TaskState, WorkerState

from dask_rig._upstream import queuing
from dask_rig.extension import VERSION_KEY, Part

# A window holds no more than this many tasks, bytes of results, or seconds for each thread.
_MOST_TASKS, _MOST_BYTES, _MOST_SECONDS = 128, 16 * 2**20, 0.25
# For each task that finishes on every worker.
_GROWTH = 0.25
# Tasks are taken back once they prove this many times too long or too large for their window.
_MISJUDGED = 4


class ShortTasks(Part):
    name = "dask-rig-short-tasks"

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._windows: dict[TaskGroup, float] = {}
        #: Those that were sent early, and have not finished.
        self._sent: set[TaskState] = set()
        #: The widest window that any of those was sent under.
        self._widest = 0.0
        self._to_refill: set[WorkerState] = set()

    def update_graph(self, scheduler: Scheduler, **_: Any) -> None:
        """New tasks may join a group, as with one function that is mapped twice."""
        self._windows.clear()

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if start != "processing":
            return
        task = self.scheduler.tasks[key]
        if finish == "memory" and (worker := self.scheduler.workers.get(details.get("worker", ""))):
            self._measure(task, worker, details.get("startstops", ()))
        self._sent.discard(task)

    def _measure(self, task: TaskState, worker: WorkerState, spans: Any) -> None:
        if not (self.scheduler.queued or self._sent):
            self._windows.clear()
            return
        seconds = sum(span["stop"] - span["start"] for span in spans if span["action"] == "compute")
        fitting = 1 / max(
            1 / _MOST_TASKS, task.nbytes / _MOST_BYTES, seconds / worker.nthreads / _MOST_SECONDS
        )
        if (group := task.group).states["queued"]:
            wider = self._windows.get(group, 0) + _GROWTH / len(self.scheduler.workers)
            self._windows[group] = min(wider, _MOST_TASKS)
        if fitting < _MOST_TASKS:
            self._windows = {
                group: min(window, fitting)
                for group, window in self._windows.items()
                if group.states["queued"]
            }
        if self._sent and fitting * _MISJUDGED < self._widest:
            self._take_back()
        # Only dask-rig's workers can give tasks back.
        if self._windows and VERSION_KEY in worker.extra:
            if not self._to_refill:
                # The scheduler is in the middle of a transition, and of a batch of reports.
                self.scheduler.loop.add_callback(self._refill)
            self._to_refill.add(worker)

    def _refill(self) -> None:
        workers, self._to_refill = self._to_refill, set()
        for worker in workers:
            # Dask reckons half a second for a kind of task that has not been measured yet.
            if worker.occupancy > _MOST_SECONDS * worker.nthreads:
                continue
            for _ in range(_MOST_TASKS if worker in self.scheduler.running else 0):
                window = self._window_for_next()
                if not window or len(worker.processing) >= worker.nthreads + int(window):
                    break
                self._widest = max(self._widest, window) if self._sent else window
                self._sent.add(queuing.send_first_queued(self.scheduler, worker))

    def _window_for_next(self) -> float:
        if not (queue := self.scheduler.queued):
            return 0
        # When a worker dies, Dask counts that against every task that it held.
        if (task := queue.peek()).suspicious or not self.scheduler.allowed_failures:
            return 0
        # The last tasks are shared evenly.
        return min(self._windows.get(task.group, 0), len(queue) / len(self.scheduler.running))

    def _take_back(self) -> None:
        by_worker: dict[WorkerState, list[Key]] = defaultdict(list)
        for task in self._sent:
            if task.processing_on and VERSION_KEY in task.processing_on.extra:
                by_worker[task.processing_on].append(task.key)
        self._sent.clear()
        for worker, keys in by_worker.items():
            queuing.ask_to_return(self.scheduler, worker, keys)
