"""The owner of tasks that nobody awaits: it reports their failures, and cancels them."""

import asyncio
import logging
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

logger = logging.getLogger("dask_rig")

T = TypeVar("T")


class Background:
    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_cancelled = False

    def start(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        """After `cancel`, the work is not begun."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finish)
        if self._is_cancelled:
            task.cancel()
        return task

    def _finish(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("%s failed in the background: %r", self._owner, error, exc_info=error)

    def cancel(self) -> None:
        """All but the caller, which may be closing its own owner."""
        self._is_cancelled = True
        for task in self._others():
            task.cancel()

    async def wait(self, timeout: float | None = None) -> None:
        if tasks := self._others():
            await asyncio.wait(tasks, timeout=timeout)

    def _others(self) -> "set[asyncio.Task[Any]]":
        return self._tasks - {asyncio.current_task()}


async def unless(interruption: Awaitable[object], work: Awaitable[T]) -> T | None:
    """The work's result, or None if the interruption comes first. Neither is left running."""
    working, interrupting = asyncio.ensure_future(work), asyncio.ensure_future(interruption)
    try:
        await asyncio.wait([working, interrupting], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        interrupting.cancel()
