"""What surrounds each call in a worker's task threads."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

from dask.typing import Key
from distributed import Worker

from dask_rig._upstream import distributed as upstream
from dask_rig._upstream import patches
from dask_rig._upstream.distributed import DaskThreadPoolExecutor
from dask_rig._upstream.queuing import report_less_often_while_busy
from dask_rig.errors import name_the_host
from dask_rig.process import shutdown
from dask_rig.process.shared_page import SharedPage
from dask_rig.store.synchronization import activity
from dask_rig.worker.context_guard import ContextGuard
from dask_rig.worker.worker_class import take_task_key


class Observer(Protocol):
    """Called in the task's own thread, where the event loop does not wait for it."""

    def starting(self) -> None: ...

    def returned(self, outcome: dict[str, Any]) -> None: ...

    def raised(self, error: BaseException) -> None: ...


#: To be set around `Worker.execute`.
observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


class TaskGuard:
    """Counts running tasks for the launcher, and runs them under the context's guard."""

    def __init__(self, page: SharedPage, context: ContextGuard | None) -> None:
        self._page, self._context = page, context
        self._lock = threading.Lock()

    def install(self, worker: Worker, *before_tasks: Callable[[], None]) -> None:
        """Those are called on the event loop."""
        wakers = (
            _rest_profiler_while_idle(worker),
            report_less_often_while_busy(worker),
            *before_tasks,
        )
        for name, executor in worker.executors.items():
            in_threads = isinstance(executor, ThreadPoolExecutor | DaskThreadPoolExecutor)
            if in_threads and name != "offload":
                self._guard(executor, wakers)

    def stop(self) -> None:
        if self._context is not None:
            self._context.stop()

    def is_broken(self) -> bool:
        return self._context is not None and self._context.is_broken()

    def _guard(self, executor: Any, wakers: Sequence[Callable[[], None]]) -> None:
        submit = executor.submit

        def guarded(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            key = take_task_key()
            for wake in wakers if key is not None else ():
                wake()
            return submit(self._call, key, observer.get(), partial(function, *args, **kwargs))

        patches.apply(patches.TASK_EXECUTORS, executor, submit=lambda _: guarded)

    def _call(self, key: Key | None, watcher: Observer | None, call: Callable[[], Any]) -> Any:
        """`key` is None for an actor's method."""
        shutdown.mark_task_thread()
        with self._lock:
            self._page.running_tasks += 1
            self._page.has_run_a_task = True
        is_fatal = False
        try:
            if key is None:
                self.is_broken()  # Gives the thread its context.
                with activity.user_code():
                    return call()
            return self._run_task(key, watcher, call)
        except (SystemExit, KeyboardInterrupt):
            is_fatal = key is not None  # It ends the worker, which should be seen to die busy.
            raise
        finally:
            with self._lock:
                self._page.running_tasks -= not is_fatal

    def _run_task(self, key: Key, watcher: Observer | None, call: Callable[[], Any]) -> Any:
        def watched() -> Any:
            if watcher is not None:
                watcher.starting()
            with activity.user_code():
                return call()

        outcome = watched() if self._context is None else self._context.run(str(key), watched)
        if (error := upstream.error_in(outcome)) is not None and name_the_host(error):
            outcome.update(upstream.error_message(error))
        if watcher is not None:
            if error is None:
                watcher.returned(outcome)
            else:
                watcher.raised(error)
        return outcome


def _rest_profiler_while_idle(worker: Worker) -> Callable[[], None]:
    """Its 100 samples a second are half of an idle worker's CPU time. Returns how to wake it."""
    timer = worker.periodic_callbacks.get("profile")
    if timer is None:
        return lambda: None
    sample = timer.callback

    def sample_or_rest() -> Any:
        return sample() if upstream.is_running_tasks(worker) else timer.stop()

    patches.apply(patches.IDLE_PROFILER, timer, callback=lambda _: sample_or_rest)
    return lambda: None if timer.is_running() else timer.start()
