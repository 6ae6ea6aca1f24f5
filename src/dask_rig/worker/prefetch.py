"""While a task runs: loading the next one's inputs, and spilling for those that follow."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from dask.typing import Key

from dask_rig._upstream import distributed as upstream
from dask_rig.background import Background
from dask_rig.machine import cuda_driver
from dask_rig.store.synchronization import DefaultStreamEvent
from dask_rig.transfer.endpoint import Endpoint

_TASKS = 2
# An allocator may wait for the GPU, which is then not short of work.
_RESERVING_SECONDS = 0.05


class _Upcoming(NamedTuple):
    inputs: list[Hashable]
    #: What it will add to the device: its spilled inputs, and its result.
    need: int


class Prefetcher:
    def __init__(
        self, endpoint: Endpoint, result_size: Callable[[upstream.WorkerTask], int]
    ) -> None:
        self._endpoint, self._store, self._result_size = endpoint, endpoint.store, result_size
        self._background = Background("loading the next task's inputs")
        self._spiller = ThreadPoolExecutor(1, "dask-rig-spill-ahead")
        self._job: asyncio.Task[None] | None = None
        self._is_task_running = False

    def end(self) -> None:
        """Its result is about to be stored, and must not be counted as expected too."""
        self._is_task_running = False

    async def begin(self, inputs: Collection[Key], expected: int, reloaded: int) -> None:
        """Just before a task starts, with its inputs on the device.

        `expected` is its result's size, and `reloaded` what had to be brought back for it.
        """
        tiers = self._store.tiers
        if self._job is not None and not self._job.done():
            return
        room = tiers.device_usage.room - expected - sum(self._store.device_sizes(inputs).values())
        upcoming = self._that_fit(room, set(inputs))
        # With no task in sight, the next is likely to be like this one.
        need = sum(task.need for task in upcoming) if upcoming else reloaded * (reloaded <= room)
        has_spilled = upcoming and self._store.spilled_among(upcoming[0].inputs)
        if not has_spilled and (not need or tiers.has_room_for(expected + need)):
            return
        loop, reserved = asyncio.get_running_loop(), asyncio.Event()

        def release_task() -> None:
            loop.call_soon_threadsafe(reserved.set)

        self._is_task_running, evict = True, tiers.evictions_for(expected + need)
        work = self._endpoint.off_loop(self._prepare, upcoming, expected, need, evict, release_task)
        self._job = self._background.start(work)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RESERVING_SECONDS if has_spilled else 0):
                await reserved.wait()

    def _that_fit(self, room: float, counted: set[Key]) -> list[_Upcoming]:
        upcoming = []
        for task in upstream.next_tasks(self._endpoint.worker, _TASKS):
            inputs = [each.key for each in task.dependencies if each.key not in counted]
            sizes, result = self._store.device_sizes(inputs), self._result_size(task)
            if (room := room - result - sum(sizes.values())) < 0:
                break
            counted.update(inputs)
            spilled = sum(sizes[key] for key in self._store.spilled_among(sizes))
            upcoming.append(_Upcoming(list(sizes), spilled + result))
        return upcoming

    def _prepare(
        self,
        upcoming: list[_Upcoming],
        expected: int,
        need: int,
        evict: Callable[[], None],
        release_task: Callable[[], None],
    ) -> None:
        """What goes wrong here is met again, and reported, when that task starts."""
        tiers, keys = self._store.tiers, [key for task in upcoming for key in task.inputs]
        with contextlib.suppress(Exception), tiers.prefetching, self._store.holding(keys) as away:
            first = [away[key] for task in upcoming[:1] for key in task.inputs if key in away]
            try:
                # A caching allocator may give out memory that the task's kernels are using.
                # Taken before it starts, that memory needs no wait for them.
                reservations = tiers.reserve(first, keeping_free=expected)
                is_marked = reservations and cuda_driver.is_in_use()
                allocated = DefaultStreamEvent(0) if is_marked else None
            finally:
                release_task()
            # The link carries both directions at once.
            spilling = self._spiller.submit(evict)
            while reservations:
                entry, buffers = reservations.pop()
                tiers.load_into(entry, buffers, allocated)
                need -= sum(buffer.size for buffer in buffers)
                del buffers
            spilling.result()
            if not self._is_task_running:
                return
            tiers.settle(incoming=expected + max(0, need))
            for entry in first:
                if entry.footprint is None and tiers.has_room_for(expected + entry.size):
                    tiers.load_into(entry)
