"""Keeping each tier within its limit, by moving values down.

The one rule: a form is let go only when a lower one exists that nothing can have outdated, so a
failed move loses nothing. Methods that move bytes block, and belong off the event loop.
"""

import contextlib
import gc
import logging
import math
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dask.utils import format_bytes

from dask_rig.errors import DriverError
from dask_rig.machine.cuda_driver import ensure_context, free_device_memory, relaxed_capture_mode
from dask_rig.store import lazy
from dask_rig.store.accounting import Accounting, Entry
from dask_rig.store.adapters.registry import release_caches
from dask_rig.store.borrowed_values import BorrowedValues
from dask_rig.store.copying import Copier, StoredCopier
from dask_rig.store.device_usage import DeviceUsage
from dask_rig.store.disk import Disk, File
from dask_rig.store.limits import Limits
from dask_rig.store.out_of_memory import is_out_of_memory
from dask_rig.store.packing import Packed, pack
from dask_rig.store.survivors import Survivors

logger = logging.getLogger("dask_rig.store")

RETRY_SECONDS = 1.0
_WARNING_SECONDS = 60.0
_SAME_FAILURE_SECONDS = 10.0
_PASSED_OVER_SECONDS = 5.0
_PREFETCH_SECONDS = 30.0


class Evictor:
    """The half of `Tiers` that the other builds on: it never loads."""

    def __init__(self, limits: Limits, disk: Disk, log_moves: bool) -> None:
        self.limits = limits
        self.disk = disk
        self.accounting = Accounting(limits.unified)
        self.device_usage = DeviceUsage(limits.device, limits.share)
        self.borrowed = BorrowedValues(self.accounting)
        self.copier = Copier(limits.pinned)
        #: Totals by activity and unit, as Dask's Prometheus route wants them.
        self.traffic: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._log_moves = log_moves
        self._evicted_from_device = 0
        # One eviction from a tier at a time. Neither is taken while holding the accounts' lock.
        self._leaving_device = threading.Lock()
        self._leaving_host = threading.Lock()
        # Or two threads would each evict for the same excess.
        self._settling = threading.Lock()
        self._reclaiming = threading.Lock()
        #: Held while values are pinned for tasks that have yet to start.
        self.prefetching = threading.RLock()
        self._this_thread = threading.local()
        self._retry_at = {"device": 0.0, "disk": 0.0}
        self._warned_at = {"device": -math.inf, "disk": -math.inf}

    def measure_device(self) -> None:
        self.device_usage.measure(self.accounting.device)

    def has_room_for(self, incoming: int) -> bool:
        """Whether every tier would be within its limit with that much more on the device."""
        host_use = self._host_use + (incoming if self.limits.unified else 0)
        return self._excess(incoming) <= 0 and host_use <= self.limits.host

    def _excess(self, incoming: int) -> float:
        return self.accounting.device + incoming - self.device_usage.room

    @property
    def _host_use(self) -> int:
        return self.accounting.host + self.copier.pool.idle_size

    def settle(self, incoming: int = 0) -> None:
        """Evict until each tier is within its limit, or nothing more can leave it."""
        if self._is_evicting:
            return
        self.reclaim_survivors()
        with self._settling:
            self._settle_host(incoming)
            if self._excess(incoming) > 0:
                self.borrowed.close_returned()
            # With nothing that could leave, as while a task's inputs load, measuring is wasted.
            if self.accounting.device_queue or not self.accounting.device:
                self.measure_device()
                while self._excess(incoming) > 0 and self._shed(incoming):
                    pass
        self.copier.pool.shrink(self._host_use - self.limits.host)

    def reclaim_survivors(self) -> None:
        """Load the values whose survivors nothing else refers to any more."""
        raise NotImplementedError

    def evictions_for(self, incoming: int) -> Callable[[], None]:
        """The evictions that it would take now, to run while some of it is being loaded."""
        # Whichever thread makes them, so that none is made twice.
        enough = self._evicted_from_device + self._excess(incoming)

        def is_short() -> bool:
            return self._evicted_from_device < enough

        def evict() -> None:
            while is_short() and self.evict_from_device(is_short):
                self._settle_host(0)

        return evict

    def _settle_host(self, incoming: int) -> None:
        on_host = incoming if self.limits.unified else 0

        def is_over() -> bool:
            return self.accounting.host + on_host > self.limits.host

        while is_over() and self.evict_from_host(is_over):
            pass

    def _shed(self, incoming: int) -> bool:
        """One round, after which the allocators may hold less or not. Whether to go on."""
        if self.device_usage.room < self.limits.device:
            release_caches()
            self.measure_device()
        evicted_any = False

        def is_over() -> bool:
            return self._excess(incoming) > 0

        while is_over() and self.evict_from_device(is_over):
            evicted_any = True
            # At once, so that the host never takes in more than one value too many.
            self._settle_host(incoming)
        if evicted_any:
            self.measure_device()
        return evicted_any

    @relaxed_capture_mode()
    def make_room(self, size: float) -> bool:
        """For an allocation that has failed. Whether it is worth trying again."""
        if self._is_evicting:
            return False
        if not self.device_usage.could_ever_hold(size):
            self._this_thread.oversized_request = size
            return False
        self.pop_oversized_request()  # The task has carried on after that one.
        free_before = free_device_memory()
        release_caches()
        if free_device_memory() > free_before or self.spill_from_device(size):
            return True
        gc.collect()
        release_caches()
        # Memory that went back to a pool does not show in the driver's figure: try once anyway.
        last_size, failed_at = getattr(self._this_thread, "last_failure", (0, 0.0))
        is_repeat = last_size == size and time.monotonic() - failed_at < _SAME_FAILURE_SECONDS
        self._this_thread.last_failure = (size, time.monotonic())
        return free_device_memory() > free_before or not is_repeat

    def collect_lingering(self, watches: Iterable[tuple[int, Callable[[], Any]]]) -> None:
        """Of a value that has been let go: only the collector frees what is in a cycle."""
        if any(not self.accounting.is_held(at) and watch() is not None for at, watch in watches):
            gc.collect()

    def pop_oversized_request(self) -> int | None:
        """The size of what this thread last asked for, if the worker's whole share is smaller."""
        return vars(self._this_thread).pop("oversized_request", None)  # type: ignore[no-any-return]

    @relaxed_capture_mode()
    def spill_from_device(self, size: float = math.inf) -> bool:
        """Free that much if possible, for any library to use. Whether anything left."""
        if self.prefetching.acquire(timeout=_PREFETCH_SECONDS):
            self.prefetching.release()
        self.borrowed.close_returned(thorough=True)
        self.reclaim_survivors()
        before, evicted_any = self.accounting.device, False
        evict = self.evict_from_host if self.limits.unified else self.evict_from_device
        while self.accounting.device and before - self.accounting.device < size and evict():
            evicted_any = True
            self._settle_host(0)
        if evicted_any or size == math.inf:
            release_caches()
            self.measure_device()
        return evicted_any

    @property
    def _is_evicting(self) -> bool:
        return bool(getattr(self._this_thread, "is_evicting", False))

    @contextlib.contextmanager
    def _evicting(self) -> Iterator[None]:
        """Pickling a value may allocate, or load a lazy item. Neither may then evict in turn."""
        was, self._this_thread.is_evicting = self._is_evicting, True
        try:
            with relaxed_capture_mode():
                yield
        finally:
            self._this_thread.is_evicting = was

    def evict_from_device(self, is_needed: Callable[[], bool] = lambda: True) -> bool:
        """Whether there was a value to deal with, so that it is worth calling again.

        `is_needed` is asked once any other thread's eviction has ended.
        """
        with self._leaving_device, self._evicting():
            return is_needed() and self._evict("device")

    def evict_from_host(self, is_needed: Callable[[], bool] = lambda: True) -> bool:
        with self._leaving_host, self._evicting():
            return is_needed() and self._evict("disk")

    def _evict(self, tier: str) -> bool:
        accounting = self.accounting
        with accounting.lock:
            queue = accounting.device_queue if tier == "device" else accounting.host_queue
            if time.monotonic() < self._retry_at[tier] or not (entry := accounting.first_in(queue)):
                return False
            live, version = entry.footprint, entry.version
            # Such as a model that stays loaded, and that each of many results refers to.
            is_shared = accounting.is_shared(entry)
            is_exposed = entry.is_exposed and entry.is_on_device and not is_shared
            # One reference is the entry's, and one the argument. A cycle would add more.
            is_referred_to = sys.getrefcount(entry.value) > 2
            value = entry.value if live else entry.packed
        form: Any
        try:
            form, items = lazy.split(value) if live and entry.is_lazy else (value, entry.lazy_items)
            if live and live.adapters:
                form = self._pack(entry, form)
            sources = form.sources if live and live.adapters else ()
            if tier == "disk":
                form = self._write(entry, form)
        except Exception as error:
            return entry.is_dropped or self._failed(tier, entry, version, error)
        with accounting.editing(entry):
            if is_current := not (entry.is_dropped or entry.pins) and entry.version == version:
                entry.become(form)
                self._evicted_from_device += live.device if live else 0
                entry.lazy_items = items
                if live and (is_shared or is_exposed):
                    is_whole = is_exposed and is_referred_to and not live.has_shared_parts
                    entry.survivors = Survivors(sources, value if is_whole else None)
        del value
        if not is_current and type(form) is File:
            self.disk.remove(form)
        if live:
            self.collect_lingering(live.watches)
            self._keep_survivors(entry, is_exposed)
            release_caches(a for a in live.adapters if a.frees_lazily or tier == "disk")
        return True

    def _keep_survivors(self, entry: Entry, is_exposed: bool) -> None:
        with self.accounting.lock:
            if not entry.survivors:
                entry.survivors = None
            elif is_exposed:
                entry.survivors.hold()
                self.accounting.holding_survivors.add(entry)

    def _pack(self, entry: Entry, value: Any) -> Packed:
        live = entry.footprint
        copier = StoredCopier(self.copier, live.allocations if live else {})
        ensure_context()
        with self._evicting(), self._move(entry, "device-to-host", entry.size):
            return pack(value, copier, keep_pinned=not self.limits.unified)

    def _write(self, entry: Entry, form: Any) -> File:
        started = time.monotonic()
        file = self.disk.write(form, self.limits.disk - self.accounting.disk)
        self._log(entry, "disk-write", file.size, time.monotonic() - started)
        return file

    def _failed(self, tier: str, entry: Entry, version: int, error: Exception) -> bool:
        """The value stays. If the fault is its own, others may still move."""
        text = f"{type(error).__name__}: {error}"
        if is_out_of_memory(error):  # It needs device memory to be taken apart.
            entry.passed_over_until = time.monotonic() + _PASSED_OVER_SECONDS
            return True
        if not isinstance(error, OSError | DriverError | MemoryError):
            with self.accounting.editing(entry):
                if entry.pins or entry.version != version:  # A task changed it midway.
                    return True
                entry.is_unpicklable = True
            logger.warning("%s cannot be spilled, and stays in memory: %s", entry.label, text[:300])
            return True
        now = time.monotonic()
        self._retry_at[tier] = now + RETRY_SECONDS
        if now - self._warned_at[tier] > _WARNING_SECONDS:
            self._warned_at[tier] = now
            where = f"to {self.disk.folder}" if tier == "disk" else "from the GPU"
            logger.warning("cannot spill %s, so results stay in memory: %s", where, text)
        return False

    @contextlib.contextmanager
    def _move(self, entry: Entry, activity: str, size: int) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._log(entry, activity, size, time.monotonic() - started)

    def _log(self, entry: Entry, activity: str, size: int, seconds: float = 0.0) -> None:
        with self.accounting.lock:
            for unit, amount in [("count", 1), ("bytes", size), ("seconds", seconds)]:
                self.traffic[activity, unit] += amount
        if self._log_moves:
            logger.info("%s: %s, %s in %.3f s", activity, entry.label, format_bytes(size), seconds)
