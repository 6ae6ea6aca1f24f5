"""A task's own work between two calls, done in another thread while the first waits for its GPU."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")

# The work begins this far into a call. At its start the step needs the GIL to launch its kernels.
_SHARE_OF_CALL = 0.25


class Overlap(Generic[T]):
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "dask-rig-overlap")
        self._is_awaited = threading.Event()
        self._result: Future[T] | None = None

    def start(self, work: Callable[[], T], call_seconds: float) -> None:
        """Just before a call that may take about that long."""

        def delayed() -> T:
            self._is_awaited.wait(_SHARE_OF_CALL * call_seconds)
            return work()

        self._is_awaited.clear()
        self._result = self._pool.submit(delayed)

    def result(self) -> T | None:
        """Of the work that was started last, once."""
        self._is_awaited.set()
        result, self._result = self._result, None
        return None if result is None else result.result()

    def close(self) -> None:
        self._is_awaited.set()
        self._pool.shutdown()
