"""Switching on what makes a worker's host data faster to make, move and shuffle."""

import contextlib
import functools
import os

from distributed import Worker

from dask_rig._upstream import patches
from dask_rig._upstream.shuffles import keep_shards_in_memory, rechunk_cupy_on_the_host
from dask_rig.import_hooks import when_imported
from dask_rig.options import Options
from dask_rig.planning import Slot
from dask_rig.process import heap
from dask_rig.process.shared_page import SharedPage
from dask_rig.transfer import peer_memory, same_host
from dask_rig.worker.freed_memory import MOST_THREADS, FreedMemory
from dask_rig.worker.shard_budget import ShardBudget


def prepare_process(slot: Slot, options: Options, launcher_pid: int) -> None:
    """Before any thread or connection is made."""
    if _keeps_freed(slot, options):
        heap.use_one_arena()
        when_imported("pyarrow", _give_arrow_the_heap)
    if options.same_host_transfers:
        peer_memory.let_read(launcher_pid)
        same_host.install()
    else:
        same_host.only_count()


def _give_arrow_the_heap() -> None:
    """Its own pool gives freed pages back within a second, and shares none with NumPy."""
    if "ARROW_DEFAULT_MEMORY_POOL" not in os.environ:
        import pyarrow

        pyarrow.set_memory_pool(pyarrow.system_memory_pool())


@functools.cache
def _may_tune_heap() -> bool:
    """As the process began, whatever its preloads set later."""
    return heap.is_ours_to_tune(os.environ)


def _keeps_freed(slot: Slot, options: Options) -> bool:
    wanted = options.keep_freed_memory
    wanted = slot.nthreads <= MOST_THREADS if wanted is None else wanted
    return wanted and _may_tune_heap() and patches.apply(patches.FREED_MEMORY)


def prepare_worker(
    worker: Worker, slot: Slot, options: Options, page: SharedPage, follows_fault: bool
) -> FreedMemory | None:
    freed = None
    if _keeps_freed(slot, options):
        with contextlib.suppress(OSError):  # It is not safe without its timer.
            freed = FreedMemory(worker, page)
    is_optional = options.keep_freed_memory is None
    worker.handlers["rig_pause_keeping"] = freed.pause if freed and is_optional else lambda: None
    rechunk_cupy_on_the_host(has_gpu=bool(slot.gpus))
    if options.shuffle_in_memory:
        trims = freed is None and _may_tune_heap()
        keep_shards_in_memory(ShardBudget(worker, page, trims, may_borrow=not follows_fault))
        when_imported("dask.dataframe", _sort_rows_once)
    return freed


def _sort_rows_once() -> None:
    from dask_rig._upstream.frame_shuffles import sort_rows_once

    sort_rows_once()
