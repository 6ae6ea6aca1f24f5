"""When a worker keeps freed memory for reuse: while it has work, and room to spare."""

import asyncio
import contextlib
import os
import sys
import time

import dask.config
from distributed import Worker

from dask_rig._upstream import distributed as upstream
from dask_rig._upstream import patches
from dask_rig.process import heap
from dask_rig.process.shared_page import SharedPage

#: With more, they could wait on each other for the one arena.
MOST_THREADS = 4

_BUSY_SECONDS, _IDLE_SECONDS = 0.05, 1.0
# Work that the worker cannot see, such as `client.run`'s, may have freed some.
_ANYWAY_SECONDS = 30.0
_UNWATCHED_SECONDS = 0.3
_PAUSE_SECONDS = 600.0
# Of the memory limit: how far below Dask's first threshold keeping stops, and the largest block.
_MARGIN, _LARGEST_BLOCK = 0.1, 1 / 8
# A trim that gave back less than this is not repeated for so many times its duration.
_LITTLE, _REST = 2**20, 20


def fraction_with_room() -> float:
    """Of its memory limit. A worker below it is not close to any of Dask's thresholds."""
    fractions = (
        dask.config.get(f"distributed.worker.memory.{name}")
        for name in ("spill", "pause", "terminate")
    )
    return float(min(filter(None, fractions), default=1)) - _MARGIN


class FreedMemory:
    def __init__(self, worker: Worker, page: SharedPage) -> None:
        self._worker, self._page = worker, page
        self._limit = upstream.memory_limit_or_share(worker)
        self._line = self._limit * fraction_with_room()
        self._timer = heap.TrimTimer()
        self._woken = asyncio.Event()
        self._is_keeping = False
        self._next_trim = self._trimmed_at = self._paused_until = 0.0
        self._overhead: int | None = None
        # Spilling, pausing and the dashboard all read this one method.
        self._measure = worker.monitor.get_process_memory
        patches.apply(
            patches.FREED_MEMORY, worker.monitor, get_process_memory=lambda _: self._memory_for_dask
        )
        os.register_at_fork(before=self._before_fork, after_in_child=heap.return_freed)

    def wake(self) -> None:
        """Before a task."""
        if not self._woken.is_set():
            self._woken.set()
            self._look()

    def pause(self) -> None:
        """A worker that kept memory was killed for its size, and its task may come here next."""
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        self._keep(False)
        self._trim()

    @property
    def kept(self) -> int | None:
        """An estimate: what has become resident since the last trim, and is not in use."""
        if not self._woken.is_set():
            return 0
        in_use = heap.in_use()
        if in_use is None or self._overhead is None:
            return None
        return max(0, heap.resident() - in_use - self._overhead)

    async def watch(self) -> None:
        self._note_overhead()
        settled = upstream.traces_of_work(self._worker)
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS):
                    await self._woken.wait()
            if self._woken.is_set():
                await self._watch_work()
            elif settled == upstream.traces_of_work(self._worker) and (
                time.monotonic() < self._trimmed_at + _ANYWAY_SECONDS
            ):
                continue
            settled = upstream.traces_of_work(self._worker)
            await asyncio.to_thread(self._trim)
            self._page.may_hold_freed = self._woken.is_set()
            self._note_overhead()

    async def _watch_work(self) -> None:
        traces, quiet_since = None, time.monotonic()
        while time.monotonic() < quiet_since + _IDLE_SECONDS:
            self._look()
            await asyncio.sleep(_BUSY_SECONDS)
            before, traces = traces, upstream.traces_of_work(self._worker)
            if traces != before or self._page.running_tasks:
                quiet_since = time.monotonic()
        self._woken.clear()
        self._timer.put_off(0)
        self._keep(False)

    def _before_fork(self) -> None:
        """The child would hold on to kept pages for as long as it lived."""
        if self._page.may_hold_freed:
            heap.trim()

    def _look(self) -> None:
        self._timer.put_off(_UNWATCHED_SECONDS)
        if self._memory_for_dask() < self._line - _MARGIN * self._limit:
            self._keep(time.monotonic() >= self._paused_until)

    def _keep(self, wanted: bool) -> None:
        if wanted and not self._is_keeping:
            self._page.may_hold_freed = True
            heap.keep_freed(int(self._limit * _LARGEST_BLOCK))
        elif self._is_keeping and not wanted:
            heap.return_freed()
        self._is_keeping = wanted

    def _memory_for_dask(self) -> int:
        """Dask never sees its thresholds passed by memory that could be given back."""
        if (memory := int(self._measure())) <= self._line:
            return memory
        self._keep(False)
        if (started := time.monotonic()) < self._next_trim:
            return memory
        self._trim()
        if memory - (left := int(self._measure())) < _LITTLE:
            self._next_trim = started + _REST * (time.monotonic() - started)
        return left

    def _trim(self) -> None:
        self._trimmed_at = time.monotonic()
        if pool := getattr(sys.modules.get("pyarrow"), "default_memory_pool", None):
            pool().release_unused()
        heap.trim()

    def _note_overhead(self) -> None:
        if (in_use := heap.in_use()) is not None and not self._woken.is_set():
            self._overhead = heap.resident() - in_use
