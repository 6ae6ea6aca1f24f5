"""Switching on what makes a worker's host data faster to make, move and shuffle."""

import contextlib
import functools
import os

import dask.config
from distributed import Worker

from dask_rig._upstream import patches
from dask_rig._upstream.shuffles import keep_shards_in_memory, rechunk_cupy_on_the_host
from dask_rig.options import Options
from dask_rig.planning import Slot
from dask_rig.process import heap
from dask_rig.process.shared_page import SharedPage
from dask_rig.transfer import peer_memory, same_host
from dask_rig.worker.freed_memory import MOST_THREADS, FreedMemory
from dask_rig.worker.messages import SPARE_MEMORY_KEY


def prepare_process(slot: Slot, options: Options, launcher_pid: int) -> None:
    """Before any thread or connection is made."""
    if _keeps_freed(slot, options):
        heap.use_one_arena()
    if options.same_host_transfers:
        peer_memory.let_read(launcher_pid)
        same_host.install()
    else:
        same_host.only_count()


@functools.cache
def _may_tune_heap() -> bool:
    """As the process began, whatever its preloads set later."""
    return heap.is_ours_to_tune(os.environ)


def _keeps_freed(slot: Slot, options: Options) -> bool:
    wanted = options.keep_freed_memory
    wanted = slot.nthreads <= MOST_THREADS if wanted is None else wanted
    return wanted and _may_tune_heap() and patches.apply(patches.FREED_MEMORY)


def prepare_worker(
    worker: Worker, slot: Slot, options: Options, page: SharedPage
) -> FreedMemory | None:
    freed = None
    if _keeps_freed(slot, options):
        with contextlib.suppress(OSError):  # It is not safe without its timer.
            freed = FreedMemory(worker, page)
    is_optional = options.keep_freed_memory is None
    worker.handlers["rig_pause_keeping"] = freed.pause if freed and is_optional else lambda: None
    rechunk_cupy_on_the_host(has_gpu=bool(slot.gpus))
    if options.shuffle_in_memory:
        keep_shards_in_memory(_ShardBudget(page, trims=freed is None))
    return freed


class _ShardBudget:
    """Shards cannot move while a task holds the GIL, so they take no memory that it may need."""

    def __init__(self, page: SharedPage, trims: bool) -> None:
        self._page, self._size = page, int(dask.config.get(SPARE_MEMORY_KEY, 0))
        self._trims = trims and _may_tune_heap()

    def take(self, size: int) -> bool:
        if fits := self._page.shard_bytes + size <= self._size:
            self._page.shard_bytes += size
        return fits

    def give_back(self, size: int) -> None:
        if self._trims:
            heap.trim()  # Small shards leave holes, which glibc would keep.
        self._page.shard_bytes -= size
