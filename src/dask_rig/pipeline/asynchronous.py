"""An async step: one instance on an event loop of its own, which many tasks call at once.

The worker's own loop will not do, since a step that blocked it would stop the heartbeats.
"""

import asyncio
import atexit
import collections
import concurrent.futures
import contextlib
import inspect
import logging
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from dask_rig.errors import RigError, StepTimeoutError
from dask_rig.pipeline.contract import Copied
from dask_rig.pipeline.factory import Call, Instance, StepFactory

logger = logging.getLogger("dask_rig")

_CLOSE_SECONDS = 30.0
# A call that is still there this long after its time limit cannot be cancelled.
_STUCK_SECONDS = 30.0

#: Given the calls that this worker may have in flight, and all that it has: how many it may have
#: from now on, or None if the computation is over; and when to ask again.
AskForPermits = Callable[[int, int], Awaitable[tuple[int | None, float]]]


class AsyncInstance(Instance):
    def __init__(self, factory: StepFactory, ask: AskForPermits | None) -> None:
        """With no `ask`, this is the step's only instance."""
        self._placement, self._ask = factory.placement, ask
        concurrency = self._placement.concurrency or 1
        self.most_calls = 2 * concurrency  # So that one is waiting whenever another ends.
        self._permits = 0 if ask else concurrency
        self._waiting: collections.deque[Call] = collections.deque()
        self._in_flight: dict[Call, asyncio.Task[None]] = {}
        #: Calls that have returned, each with what gives its result.
        self._returned: collections.deque[tuple[Call, Callable[[], Any]]] = collections.deque()
        self._asking: asyncio.Task[None] | None = None
        self._step: Any = None
        self._checked_at = time.monotonic()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name=f"dask-rig-{self._placement.name}", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)
        try:
            asyncio.run_coroutine_threadsafe(self._make(factory), self._loop).result()
        except BaseException:
            self.close()
            raise

    async def _make(self, factory: StepFactory) -> None:
        step = factory.make_step()
        if hasattr(step, "__aenter__"):
            await step.__aenter__()
        self._step = step

    def start(self, call: Call) -> None:
        call.rows = Copied(call.rows, call.factory.format.copy(call.rows))
        self._waiting.append(call)
        self._loop.call_soon_threadsafe(self._advance)

    def cancel(self, call: Call) -> None:
        def cancel() -> None:
            if call in self._in_flight:
                self._in_flight[call].cancel()
            elif call in self._waiting:
                self._waiting.remove(call)

        self._loop.call_soon_threadsafe(cancel)

    def _advance(self) -> None:
        while self._waiting and len(self._in_flight) < self._permits:
            call = self._waiting.popleft()
            self._in_flight[call] = task = self._loop.create_task(self._run(call))
            task.add_done_callback(lambda task, call=call: self._note_end(call, task))  # type: ignore[misc]
        if self._ask and self._waiting and (self._asking is None or self._asking.done()):
            self._asking = self._loop.create_task(self._renew_permits(self._ask))

    def _note_end(self, call: Call, task: "asyncio.Task[None]") -> None:
        del self._in_flight[call]
        if task.cancelled():
            call.end(error=RigError("the call was cancelled"))
        self._advance()

    async def _run(self, call: Call) -> None:
        call.began, timeout = time.monotonic(), self._placement.timeout
        limit = asyncio.timeout(timeout)
        try:
            async with limit:
                finish = await call.factory.format.apply_async(self._step, call.rows)
        except Exception as error:
            if limit.expired():
                late = StepTimeoutError(f"the call did not return within timeout={timeout:g} s")
                late.__cause__ = error.__cause__  # It shows what the call was waiting for.
                error = late
            call.end(error=error)
        else:
            if not self._returned:
                self._loop.call_soon(self._finish_one)
            self._returned.append((call, finish))

    def _finish_one(self) -> None:
        """One to a turn of the loop, or the next calls would wait for a whole wave of results."""
        call, finish = self._returned.popleft()
        if self._returned:
            self._loop.call_soon(self._finish_one)
        try:
            result = finish()
        except Exception as error:
            call.end(error=error)
        else:
            call.end(result)

    async def _renew_permits(self, ask: AskForPermits) -> None:
        """For as long as there are calls. The last request gives all permits back."""
        while True:
            calls = len(self._waiting) + len(self._in_flight)
            self._permits = self._permits if calls else 0
            held, reason = max(self._permits, len(self._in_flight)), "the computation has ended"
            try:
                permits, seconds = await ask(held, calls)
            except Exception as error:
                permits, seconds, reason = None, 0, f"the scheduler does not answer ({error!r})"
            if not calls and not self._waiting:
                return
            self._permits = permits or 0
            if permits is None:
                while self._waiting:
                    self._waiting.popleft().end(error=RigError(reason))
                for task in self._in_flight.values():
                    task.cancel()
            self._advance()
            await asyncio.sleep(seconds if calls else 0)

    def make_ready(self) -> None:
        timeout, now = self._placement.timeout, time.monotonic()
        if timeout is None or now - self._checked_at < 1:
            return
        for call in self._in_flight.copy():
            if now - (call.began or now) > timeout + _STUCK_SECONDS:
                raise RigError(
                    f"a call could not be stopped at timeout={timeout:g} s, since it blocks its "
                    "event loop or ignores cancellation; await whatever takes time, or make the "
                    f"step a plain function\n{self.stack(call)}"
                )
        self._checked_at = now

    def stack(self, call: Call) -> str:
        """A suspended call is on no thread's stack, so this follows what it awaits."""
        task = self._in_flight.get(call)
        awaited: Any = task and task.get_coro()
        frames = []
        while frame := getattr(awaited, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            awaited = awaited.cr_await
        return "".join(traceback.StackSummary.extract(iter(frames[2:])).format()).rstrip()

    def close(self) -> None:
        if threading.current_thread() is self._thread:  # By the garbage collector.
            threading.Thread(target=self.close, daemon=True).start()
            return
        atexit.unregister(self.close)
        if not self._thread.is_alive():
            return
        try:
            asyncio.run_coroutine_threadsafe(self._close(), self._loop).result(_CLOSE_SECONDS)
        except (Exception, concurrent.futures.CancelledError) as error:
            logger.warning("the step %s did not close: %r", self._placement.name, error)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_CLOSE_SECONDS)
        if not self._thread.is_alive():
            self._loop.close()

    async def _close(self) -> None:
        self._waiting.clear()
        await _cancel(*self._in_flight.values())
        step, self._step = self._step, None
        try:
            if hasattr(step, "__aexit__"):
                await step.__aexit__(None, None, None)
            elif not await _close(step):
                for attribute in list(getattr(step, "__dict__", {}).values()):
                    if hasattr(attribute, "__aexit__"):  # A session or a client.
                        await _close(attribute)
        finally:
            await _cancel(*asyncio.all_tasks() - {asyncio.current_task()})
            await self._loop.shutdown_asyncgens()


async def _close(value: Any) -> bool:
    """Returns whether it has a way to be closed."""
    close = getattr(value, "aclose", None) or getattr(value, "close", None)
    if close is not None and inspect.isawaitable(closing := close()):
        await closing
    return close is not None


async def _cancel(*tasks: Any) -> None:
    for task in tasks:
        task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.gather(*tasks, return_exceptions=True)
