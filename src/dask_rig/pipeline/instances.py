"""A worker's instances of steps: lent to one task at a time, and freed when their work is done."""

import asyncio
import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import psutil
from distributed import Reschedule, Status, Worker

from dask_rig.background import Background
from dask_rig.machine import cuda_driver
from dask_rig.pipeline.asynchronous import AsyncInstance
from dask_rig.pipeline.factory import Instance, LocalInstance, StepFactory
from dask_rig.pipeline.gpu_memory import give_back_memory
from dask_rig.pipeline.placement import StepPlacement
from dask_rig.pipeline.scheduler_requests import ask, start_on, wait_on
from dask_rig.pipeline.tally import Tally, without_a_cluster

_POLL_SECONDS = 0.5
# A further instance is made only while the worker would stay below this share of its memory limit.
_MEMORY_SHARE = 0.5
# A call that has taken the first share is stopped at the second, before its worker is killed.
_CALL_SHARE, _DANGEROUS_SHARE = 0.2, 0.85
_CLOSING = (Status.closing, Status.closed, Status.failed)


class StepInstances:
    """Those of one step. A GPU has one; a CPU worker has as many as its threads use at once."""

    def __init__(self, factory: StepFactory, is_single: bool) -> None:
        self.placement, self.is_single = factory.placement, is_single
        #: It shrinks when a batch runs out of memory.
        self.batch_size = factory.placement.batch_size
        #: Tasks that have an instance, or wait for one.
        self.users = 0
        self.partitions_left = factory.partitions
        self.made: list[Instance] = []
        self.idle: list[Instance] = []
        #: The host memory that an instance took.
        self.size = 0
        self.load_seconds = 0.0

    def close(self) -> None:
        self.idle.clear()
        while self.made:
            self.made.pop().close()


class InstanceCache:
    """The instances of one worker. With no worker, as under `scheduler="sync"`, of one factory."""

    def __init__(self, worker: Worker | None) -> None:
        self._worker = worker and weakref.proxy(worker)
        self._steps: dict[str, StepInstances] = {}
        self._changed = threading.Condition()
        # One at a time: libraries such as transformers change global state while a model loads.
        self._is_making = False
        self._freeing = asyncio.Lock()
        self._background = Background("freeing a step")
        self._is_watching = False
        #: With no worker, the factory's own.
        self.tally: Tally | None = None

    @contextlib.contextmanager
    def using(self, factory: StepFactory, partitions: int) -> Iterator[StepInstances]:
        """They are not freed meanwhile."""
        placement = factory.placement
        with self._changed:
            if (own := self._steps.get(placement.identity)) is None:
                has_gpu = bool(self._worker and self._worker.state.total_resources.get("GPU"))
                is_single = placement.needs_gpu or has_gpu or bool(placement.concurrency)
                own = StepInstances(factory, is_single)
                self._steps[placement.identity] = own
            own.users += 1
            if self._worker and not self._is_watching:
                self._is_watching = True
                self._worker.loop.add_callback(lambda: self._background.start(self._watch()))
        is_last = True
        try:
            yield own
            is_last = placement.is_sample
        finally:
            with self._changed:
                own.users -= 1
                own.partitions_left = 0 if is_last else own.partitions_left - partitions
                # No scheduler will say that it is over, and the factory may be freed only later.
                if not (self._worker or own.users) and own.partitions_left <= 0:
                    self.close()

    def close(self) -> None:
        while self._steps:
            self._steps.popitem()[1].close()

    def take(self, own: StepInstances, factory: StepFactory) -> Instance:
        """An instance that nobody else calls until it is given back, unless it is async."""
        with self._changed:
            self._changed.wait_for(lambda: own.idle or self._may_make(own))
            if own.idle:
                return own.idle[0] if own.placement.concurrency else own.idle.pop()
            self._is_making = True
        try:
            if self._worker and not own.made:
                self._make_room(own.placement.identity)
            before, began = self._memory_in_use(), time.monotonic()
            own.made.append(instance := self._make(own, factory))
            own.size = max(own.size, self._memory_in_use() - before)
            own.load_seconds = time.monotonic() - began
            if own.placement.concurrency:
                own.idle.append(instance)
            return instance
        finally:
            with self._changed:
                self._is_making = False
                self._changed.notify_all()

    def _make(self, own: StepInstances, factory: StepFactory) -> Instance:
        if own.placement.concurrency:
            permits = functools.partial(self._permits, own) if self._worker else None
            return AsyncInstance(factory, permits)
        if own.placement.is_isolated:
            from dask_rig.pipeline.isolation import IsolatedInstance

            return IsolatedInstance(factory, self._is_overgrown)
        has_one_thread = bool(self._worker and self._worker.state.nthreads == 1)
        return LocalInstance(factory, is_only_one=own.is_single or has_one_thread)

    async def _permits(self, own: StepInstances, held: int, calls: int) -> Any:
        assert self._worker is not None
        about = {"identity": own.placement.identity, "address": self._worker.address}
        asking = ask(self._worker, "rig_permits", **about, held=held, calls=calls, tasks=own.users)
        return await asyncio.wrap_future(start_on(self._worker, asking))

    def _is_overgrown(self, taken: int) -> bool:
        limit = self._worker and self._worker.memory_manager.memory_limit
        if not limit or taken < _CALL_SHARE * limit:
            return False
        return bool(self._memory_in_use() > _DANGEROUS_SHARE * limit)

    def _memory_in_use(self) -> int:
        instances = [each for own in list(self._steps.values()) for each in own.made]
        return psutil.Process().memory_info().rss + sum(each.memory_outside() for each in instances)

    def give_back(self, own: StepInstances, instance: Instance) -> None:
        with self._changed:
            if not own.placement.concurrency:
                own.idle.append(instance)
            self._changed.notify_all()

    def _may_make(self, own: StepInstances) -> bool:
        if self._is_making or (own.made and own.is_single):
            return False
        limit = self._worker and self._worker.memory_manager.memory_limit
        return not (own.made and limit) or self._memory_in_use() + own.size < _MEMORY_SHARE * limit

    def loaded_beside(self, own: StepInstances) -> list[StepPlacement]:
        with self._changed:
            return [s.placement for s in self._steps.values() if s is not own and s.made]

    def report_conflict(self, steps: list[StepPlacement]) -> bool:
        """That they do not fit here together. Returns whether they now have separate workers."""
        if self._worker is None:
            return False
        identities = [each.identity for each in steps]
        return bool(self.ask("rig_separate_steps", identities=identities))

    def ask(self, request: str, **arguments: Any) -> Any:
        """The scheduler, from a task."""
        assert self._worker is not None
        return wait_on(self._worker, ask(self._worker, request, **arguments))

    def _make_room(self, identity: str) -> None:
        """The last pipeline's model may not fit beside the next."""
        assert self._worker is not None
        with contextlib.suppress(OSError):
            if identity in wait_on(self._worker, self._free_unwanted()):
                raise Reschedule

    def _unused(self) -> list[str]:
        with self._changed:
            return [identity for identity, own in self._steps.items() if not own.users]

    async def _watch(self) -> None:
        """Asking, unlike being told, also covers a step that was cancelled while it was made."""
        while self._is_watching:
            await asyncio.sleep(_POLL_SECONDS)
            if self._unused():
                with contextlib.suppress(OSError):
                    await self._free_unwanted()
            with self._changed:
                self._is_watching = bool(self._steps)

    async def _free_unwanted(self) -> list[str]:
        """Returns the steps that have been given to other workers."""
        assert self._worker is not None
        async with self._freeing:
            here, elsewhere = [], []
            if not (is_closing := self._worker.status in _CLOSING):
                here, elsewhere = await ask(
                    self._worker, "rig_steps_in_use", address=self._worker.address
                )
            with self._changed:
                freed = [self._steps.pop(each) for each in self._unused() if each not in here]
            # Python refuses new threads once it has begun to exit, which frees them anyway.
            with contextlib.suppress(RuntimeError) if is_closing else contextlib.nullcontext():
                if freed:
                    await asyncio.to_thread(_free, freed)
            return list(elsewhere)


def _free(steps: list[StepInstances]) -> None:
    # Another step may be capturing a CUDA graph, which this thread must not invalidate.
    has_gpu = any(own.placement.needs_gpu for own in steps)
    with cuda_driver.relaxed_capture_mode() if has_gpu else contextlib.nullcontext():
        for own in steps:
            own.close()
        give_back_memory()


_caches: "weakref.WeakKeyDictionary[Worker | StepFactory, InstanceCache]"
_caches = weakref.WeakKeyDictionary()
_caches_lock = threading.Lock()


def cache_for(worker: Worker | None, factory: StepFactory) -> InstanceCache:
    with _caches_lock:
        if (owner := worker or factory) not in _caches:
            _caches[owner] = InstanceCache(worker)
            if worker is None:
                _caches[owner].tally = without_a_cluster.start(factory.placement)
                weakref.finalize(factory, _caches[owner].close)
        return _caches[owner]
