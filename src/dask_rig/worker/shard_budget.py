"""How much of a shuffle a worker may keep in memory."""

import asyncio

import dask.config
from distributed import Worker

from dask_rig._upstream import distributed as upstream
from dask_rig.process import heap
from dask_rig.process.shared_page import SharedPage
from dask_rig.worker.freed_memory import fraction_with_room
from dask_rig.worker.messages import SPARE_MEMORY_KEY

# Shards cannot move while a task holds the GIL, so they borrow little of what it may need.
_MOST_BORROWED = 0.1
_POLL_SECONDS = 0.05


class ShardBudget:
    """The memory that no worker's limit covers, and part of this one's while it has room."""

    def __init__(self, worker: Worker, page: SharedPage, trims: bool, may_borrow: bool) -> None:
        self._worker, self._page, self._trims = worker, page, trims
        limit = upstream.memory_limit_or_share(worker)
        self._spare = int(dask.config.get(SPARE_MEMORY_KEY, 0))
        self._most = max(self._spare, limit * _MOST_BORROWED if may_borrow else 0)
        self._line = limit * fraction_with_room()

    def take(self, size: int) -> bool:
        if fits := self._page.shard_bytes + size <= self._most:
            self._page.shard_bytes += size
        return fits

    def give_back(self, size: int) -> None:
        if self._trims:
            heap.trim()  # Small shards leave holes, which glibc would keep.
        self._page.shard_bytes -= size

    async def wait_until_exceeded(self) -> None:
        while (
            self._page.shard_bytes <= self._spare
            or self._worker.monitor.get_process_memory() <= self._line
        ):
            await asyncio.sleep(_POLL_SECONDS)
