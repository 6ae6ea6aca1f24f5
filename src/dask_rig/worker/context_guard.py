"""Keeping tasks off a broken CUDA context, and giving its error to the task that broke it."""

import threading
from collections.abc import Callable, Container
from typing import Any

from dask_rig._upstream import distributed as upstream
from dask_rig.errors import DriverError
from dask_rig.machine import cuda_driver, nvidia
from dask_rig.store.synchronization import activity
from dask_rig.worker.context import CudaContext
from dask_rig.worker.fault_attribution import FaultTracker

IDLE_CHECK_SECONDS = 1.0
# A task that may have broken a context runs alone, unless that means a longer wait than this.
_ALONE_SECONDS = 10.0
_ADVICE = "run it with CUDA_LAUNCH_BLOCKING=1 or under compute-sanitizer to find the kernel"

Outcome = dict[str, Any]


class ContextGuard:
    def __init__(
        self,
        context: CudaContext,
        faults: FaultTracker,
        on_broken: Callable[[str, dict[str, int]], Container[str]],
    ) -> None:
        """`on_broken` gets the error's name and the new counts, and may block for a moment.

        It returns the tasks that are known to be free to run on another worker.
        """
        self._context, self._faults, self._on_broken = context, faults, on_broken
        self._movable: Container[str] = ()
        self._changed = threading.Condition()
        self._running = self._waiting_to_run_alone = 0
        self._error: str | None = None
        self._cause: str | None = None
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="dask-rig-context", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        cuda_driver.relax_capture_mode()
        while not self._stopped.wait(IDLE_CHECK_SECONDS) and not self.is_broken():
            pass

    def is_broken(self) -> bool:
        with self._changed:
            if self._error is not None:
                return True
            # Asked first, so that a kernel cannot fail between the two questions unseen.
            has_settled = self._faults.has_unsettled and not self._running and self._is_idle()
            if error := self._context.fatal_error():
                self._error = error
                is_lost = nvidia.is_lost(self._context.gpu)
                self._cause, counts = (None, {}) if is_lost else self._faults.attribute()
                self._movable = self._on_broken(error, counts)
            elif has_settled:
                self._faults.note_gpu_idle()
            return error is not None

    def _is_idle(self) -> bool:
        # An actor or `client.run` may be capturing a graph, which this would invalidate.
        with activity.exclusive() as is_alone:
            return is_alone and self._context.is_idle()

    def _synchronize(self) -> None:
        with activity.exclusive() as is_alone:
            if is_alone:
                self._context.synchronize()

    def run(self, key: str, task: Callable[[], Outcome]) -> Outcome:
        """In the task's own thread."""
        if self._faults.has_failed_too_often(key):
            text = (
                f"task {key} had run on {self._faults.counts[key]} workers whose CUDA contexts "
                f"then broke, so it is not run again; {_ADVICE}"
            )
            return upstream.failed_outcome(DriverError(text))
        runs_alone = key in self._faults.counts
        if not self._begin(key, runs_alone):
            return upstream.rescheduled_outcome()
        try:
            outcome = task()
            if runs_alone:
                self._synchronize()
        finally:
            with self._changed:
                self._running -= 1
                self._waiting_to_run_alone -= runs_alone
                self._changed.notify_all()
                is_broken = self.is_broken()
        if not is_broken:
            return outcome
        if key != self._cause:
            return upstream.rescheduled_outcome()
        if upstream.error_in(outcome) is not None:
            return outcome
        if key in self._movable and not self._faults.has_failed_before(key):
            return upstream.rescheduled_outcome()  # The fault may have been the GPU's.
        text = f"task {key} broke its worker's CUDA context ({self._error}); {_ADVICE}"
        return upstream.failed_outcome(DriverError(text))

    def _begin(self, key: str, runs_alone: bool) -> bool:
        with self._changed:
            if runs_alone:
                self._waiting_to_run_alone += 1
                if self._changed.wait_for(lambda: not self._running, _ALONE_SECONDS):
                    self._synchronize()
            elif self._waiting_to_run_alone:
                self._changed.wait_for(lambda: not self._waiting_to_run_alone, _ALONE_SECONDS)
            if self.is_broken():
                self._waiting_to_run_alone -= runs_alone
                self._changed.notify_all()
                return False
            self._running += 1
            self._faults.note_start(key)
            return True
