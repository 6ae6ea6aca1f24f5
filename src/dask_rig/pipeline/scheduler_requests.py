"""A worker's requests to the scheduler about its steps."""

import asyncio
import concurrent.futures
from collections.abc import Coroutine
from typing import Any, TypeVar

from distributed import Worker

T = TypeVar("T")

# A scheduler that is taking in a large graph answers late.
_ANSWER_SECONDS = 120.0


async def ask(worker: Worker, request: str, **arguments: Any) -> Any:
    """On the worker's event loop."""
    async with asyncio.timeout(_ANSWER_SECONDS):
        return await getattr(worker.scheduler, request)(**arguments)


def start_on(worker: Worker, work: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
    loop: Any = worker.loop
    return asyncio.run_coroutine_threadsafe(work, loop.asyncio_loop)


def wait_on(worker: Worker, work: Coroutine[Any, Any, T]) -> T:
    """From a task's thread."""
    return start_on(worker, work).result(3 * _ANSWER_SECONDS)
