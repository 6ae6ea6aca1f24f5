"""P2P shuffles and rechunks: who gets the shards, where they are kept, and starting again."""

import asyncio
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import distributed.shuffle._core
from dask.typing import Key
from distributed import Scheduler
from distributed.shuffle._core import ShuffleRun, barrier_key, id_from_key
from distributed.shuffle._disk import DiskShardsBuffer
from distributed.shuffle._rechunk import ArrayRechunkRun, convert_chunk

from dask_rig._upstream import patches
from dask_rig.background import Background

_MOST_RESTARTS = 3
# It follows a shard that was on a GPU. Dask lets nothing but buffers and integers travel there.
_WAS_CUPY = 1


class Budget(Protocol):
    def take(self, size: int) -> bool: ...

    def give_back(self, size: int) -> None: ...

    async def wait_until_exceeded(self) -> None: ...


class MemoryFirstBuffer(DiskShardsBuffer):
    """It holds a run's shards while they fit the budget, and then moves them all to disk.

    All, since a shard that stayed would keep the whole message that it came in. Reading leaves
    them, as it does a file, since a task may be run again.
    """

    def __init__(self, budget: Budget, *, read: Any, **rest: Any) -> None:
        super().__init__(read=read, **rest)
        self._budget, self._deserialize = budget, read.__self__.deserialize
        self._held: dict[str, list[Any]] = {}
        self._held_bytes = 0
        self._fits = True
        self._background = Background("a shuffle")
        self._background.start(self._spill_when_exceeded())

    async def process(self, id: str, shards: list[Any], size: int) -> None:
        self._fits = self._fits and self._budget.take(size)
        self._held_bytes += size if self._fits else 0
        await super().process(id, shards, size)

    async def _process(self, id: str, shards: list[Any]) -> None:
        self._held.setdefault(id, []).extend(shards)
        if not self._fits:
            await self._spill()

    async def _spill_when_exceeded(self) -> None:
        await self._budget.wait_until_exceeded()
        self._fits = False
        try:
            await self._spill()
        except Exception as error:
            self._exception = error  # As for Dask's own writes, the shuffle's next task raises it.

    async def _spill(self) -> None:
        while self._held:
            # A task may be reading in its thread, so shards are held until their file is whole.
            id = next(iter(self._held))
            await super()._process(id, self._held[id])
            del self._held[id]
            await asyncio.sleep(0)  # The write itself blocks the event loop.
        self._release()

    def read(self, id: str) -> Any:
        self.raise_on_exception()
        if self._inputs_done and (shards := self._held.get(id)):
            return list(map(self._deserialize, shards))
        return super().read(id)

    async def close(self) -> None:
        self._background.cancel()
        try:
            await super().close()
        finally:
            self._release()

    def _release(self) -> None:
        self._held.clear()
        if self._held_bytes:
            self._budget.give_back(self._held_bytes)
        self._held_bytes = 0


def keep_shards_in_memory(budget: Budget) -> None:
    def keeping_own(usual: Any) -> Any:
        async def send(self: Any, address: str, shards: Any) -> Any:
            is_own = address == self.local_address
            reply = await (self.receive(shards) if is_own else usual(self, address, shards))
            if isinstance(self, ArrayRechunkRun):
                # Each of Dask's ten senders would hold its last message until the barrier.
                for _, arrays in shards:
                    arrays.clear()
            return reply

        return send

    buffer = functools.partial(MemoryFirstBuffer, budget)
    core = distributed.shuffle._core
    patches.apply(patches.SHUFFLE_IN_MEMORY, core, DiskShardsBuffer=lambda _: buffer)
    patches.apply(patches.SHUFFLE_OWN_SHARDS, ShuffleRun, send=keeping_own)


def rechunk_cupy_on_the_host(has_gpu: bool) -> None:
    """Each input leaves the GPU in one copy, and each output comes back in one."""

    def splitting_on_host(usual: Any) -> Any:
        def split(self: Any, data: Any, partition_id: Any) -> Any:
            cupy_array: Any = getattr(sys.modules.get("cupy"), "ndarray", ())
            if not isinstance(data, cupy_array):
                return usual(self, data, partition_id)
            by_worker = usual(self, data.get(order="A"), partition_id)
            return {
                worker: (source, [(output, (*shard, _WAS_CUPY)) for output, shard in shards])
                for worker, (source, shards) in by_worker.items()
            }

        return split

    def join(self: Any, partition_id: Any, key: Key, **_: Any) -> Any:
        shards = [shard for some in self._read_from_disk(partition_id) for shard in some]
        joined = convert_chunk([[shard[:2] for shard in shards]])
        if not (has_gpu and any(shard[2:] for shard in shards)):
            return joined
        import cupy

        # Not `asarray`, whose pinned buffer of the same size would stay in CuPy's pool.
        result = cupy.empty(joined.shape, joined.dtype)
        result.set(joined)
        return result

    patches.apply(
        patches.RECHUNK_ON_HOST,
        ArrayRechunkRun,
        _shard_partition=splitting_on_host,
        _get_output_partition=lambda _: join,
    )


def choose_receivers(scheduler: Scheduler, may_receive: Callable[[Any], bool]) -> None:
    """Dask assigns the outputs to every worker that it knows, whether or not that can run them."""

    def among_able(usual: Any) -> Any:
        def calculate(spec: Any) -> Any:
            barrier: Any = scheduler.tasks[barrier_key(spec.id)]
            needs = (barrier.resource_restrictions or {}).items()
            own = barrier.worker_restrictions
            barrier.worker_restrictions = own or [
                at
                for at, worker in scheduler.workers.items()
                if may_receive(worker) and all(worker.resources.get(r, 0) >= n for r, n in needs)
            ]
            try:
                return usual(spec)
            finally:
                barrier.worker_restrictions = own

        return calculate

    if plugin := scheduler.plugins.get("shuffle"):
        patches.apply(patches.SHUFFLE_RECEIVERS, plugin, _calculate_worker_for=among_able)


def restart_when_stale(scheduler: Scheduler) -> None:
    """Dask fails a shuffle that is left with results of a run that it has stopped.

    A barrier that is sent back stops the run and keeps them, and a drain can deliver one late.
    """
    plugin: Any = scheduler.plugins.get("shuffle")
    if plugin is None:
        return
    restarts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def barriers_to_restart(key: Key, run_id: int, exception_text: str, **_: Any) -> list[Any]:
        task = scheduler.tasks.get(key)
        is_current = task and task.state == "processing" and task.run_id == run_id
        # The text is the error's repr, which names its type. The error itself is still pickled.
        if not (task and is_current and "P2PConsistencyError" in exception_text):
            return []
        barriers = (each for each in (task, *task.dependencies) if id_from_key(each.key))
        return [each for each in barriers if restarts.get(each, 0) < _MOST_RESTARTS]

    def restarting_first(usual: Any) -> Any:
        def task_erred(**message: Any) -> None:
            for barrier in barriers_to_restart(**message):
                restarts[barrier] = restarts.get(barrier, 0) + 1
                stimulus = message["stimulus_id"]
                plugin._restart_shuffle(id_from_key(barrier.key), scheduler, stimulus_id=stimulus)
            usual(**message)  # Dask ignores the error of a task that has been released since.

        return task_erred

    wrappers = {"task-erred": restarting_first}
    patches.apply(patches.SHUFFLE_RESTART, scheduler.stream_handlers, **wrappers)
