"""A GPU worker with its store: what its tasks and its transfers both need."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from dask.typing import Key
from distributed import Worker

from dask_rig._upstream import distributed as upstream
from dask_rig._upstream.worker_protocol import warning_event
from dask_rig.errors import LostValueError
from dask_rig.machine import cuda_driver
from dask_rig.store import Store
from dask_rig.store.serialization import Unusable

logger = logging.getLogger("dask_rig.store")

T = TypeVar("T")


class Endpoint:
    def __init__(self, worker: Worker, store: Store, is_broken: Callable[[], bool]) -> None:
        """`is_broken` asks about the CUDA context, and may block."""
        self.worker, self.store, self.is_broken = worker, store, is_broken
        # Two more than the tasks can occupy, so that transfers never wait behind them all.
        self._copying_threads = ThreadPoolExecutor(
            upstream.thread_count(worker) + 2, "dask-rig-move"
        )

    async def off_loop(self, function: Callable[..., T], *args: Any) -> T:
        def relaxed() -> T:
            cuda_driver.relax_capture_mode()
            return function(*args)

        return await asyncio.get_running_loop().run_in_executor(self._copying_threads, relaxed)

    def forget(self, key: Key, error: Exception) -> None:
        """Have it computed again if it was computed here; else fail whatever needs it.

        It may have been scattered, and the scheduler loses its way if such a value
        is released while a task is waiting for it.
        """
        if key not in self.store:
            return
        if (task := upstream.task_of(self.worker, key)) and task.run_spec is not None:
            text = f"{error}; it will be computed again"
            upstream.free_key(self.worker, key)
        else:
            text = f"{error}; it is lost, so release it, and scatter or compute it again"
            self.store[key] = Unusable(LostValueError(text))
            self.worker.log_event("warn", warning_event(f"{key}: {text}"))
        logger.error("%s", text)
        event = {"action": "result-lost", "message": text, "worker": self.worker.name, "key": key}
        self.worker.log_event("dask-rig", event)
