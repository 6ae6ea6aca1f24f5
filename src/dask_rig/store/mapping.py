"""The mapping that a GPU worker keeps its results in."""

import asyncio
import contextlib
import contextvars
import functools
import logging
import os
import queue
import threading
import weakref
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
)
from typing import Any, NamedTuple

from dask_rig._upstream.distributed import SpilledSize
from dask_rig.machine import cuda_driver
from dask_rig.store import serialization, traversal
from dask_rig.store.accounting import Entry
from dask_rig.store.disk import Disk, File
from dask_rig.store.eviction import RETRY_SECONDS
from dask_rig.store.lazy import LazyItem, Skeleton, split
from dask_rig.store.limits import Limits
from dask_rig.store.packing import Packed
from dask_rig.store.synchronization import activity
from dask_rig.store.tiers import Tiers

logger = logging.getLogger("dask_rig.store")

_CLOSING_SECONDS = 1.0
# Of the device limit.
_SMALL = 1 / 4

# Results that were measured but never set, since their tasks were cancelled, go after this many.
_MEASUREMENTS_KEPT = 1024

_substitutes: contextvars.ContextVar[dict[Any, Any] | None] = contextvars.ContextVar(
    "substitutes", default=None
)


class Sized:
    """A packed value or a file from another worker, with the size that Dask knows it by.

    Dask drops an arrival that is no longer wanted without a word. It then goes to `discard`.
    """

    def __init__(self, form: Any, discard: Callable[[Any], None] | None = None) -> None:
        self._form = form
        self.size: int | None = None
        self._unclaimed = discard and weakref.finalize(self, discard, form)

    def claim(self) -> Any:
        if self._unclaimed:
            self._unclaimed.detach()
        return self._form


class Measurement(NamedTuple):
    """It refers to no value, so that a result which is never stored is not kept alive."""

    value_id: int
    whole: traversal.Footprint
    #: By id, the items that are to spill one by one. None if the value stays in one piece.
    parts: dict[int, traversal.Footprint] | None = None
    #: Whether a task made it, and so may have kept it.
    is_exposed: bool = False


class Store(MutableMapping[Hashable, Any]):
    """Values across device, host and disk, the least recently used leaving first.

    Setting, deleting and `in` never wait for a copy: a thread of the store's own brings
    the tiers back within their limits. Getting a spilled value does wait.
    """

    def __init__(
        self,
        worker_local_directory: str,
        limits: Limits,
        *,
        compression: str | None = None,
        jit_unspill: bool = False,
        log_spilling: bool = False,
    ) -> None:
        disk = Disk(os.path.join(worker_local_directory, "storage"), compression)
        self.tiers = Tiers(limits, disk, log_spilling)
        #: Says whether the process as a whole still uses too much host memory.
        self.is_under_pressure: Callable[[], bool] = lambda: False
        self.jit_unspill = jit_unspill
        self._entries: dict[Hashable, Entry] = {}
        self._measured: dict[Hashable, Measurement] = {}
        # SimpleQueue, because finalisers put to it, at any point in any thread.
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._queued: set[Callable[[], object]] = set()
        self._thread: threading.Thread | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(list(self._entries))

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __setitem__(self, key: Hashable, value: Any) -> None:
        entry = self._entry_for(key, value)
        with self.tiers.accounting.lock:
            replaced, self._entries[key] = self._entries.get(key), entry
        if replaced is not None:
            self._drop(replaced)
        self.settle_soon()

    def __getitem__(self, key: Hashable) -> Any:
        if (ready := _substitutes.get()) and key in ready:
            return ready.pop(key)
        value = self.tiers.expose(self._entries[key])
        self.settle_soon()
        return value

    def __delitem__(self, key: Hashable) -> None:
        self._drop(self._entries.pop(key))

    def clear(self) -> None:
        for key in self:
            del self[key]

    def close(self) -> None:
        """Gives its thread a moment to finish, so that the folder can then be removed."""
        self._jobs.put(None)
        if self._thread is not None:
            self._thread.join(_CLOSING_SECONDS)

    def _entry_for(self, key: Hashable, value: Any) -> Entry:
        value, size = (value.claim(), value.size) if type(value) is Sized else (value, None)
        measured = self._measured.pop(key, None)
        if type(value) in (File, Packed):
            return self.tiers.add(key, value, size)
        footprints: dict[int, traversal.Footprint] = {}
        if type(value) is serialization.Bundle:
            skeleton, parts = value.assemble, value.parts
        else:
            if measured is None or measured.value_id != id(value):
                measured = self.measure(value)
                if measured.whole.adapters:
                    activity.note_new_work()
            if measured.parts is None:
                entry = self.tiers.add(key, value, size, measured.whole)
                entry.is_exposed = measured.is_exposed
                return entry
            footprints = measured.parts
            skeleton, parts = split(value, lambda item: id(item) in footprints)
        items = [
            part
            if type(part) is LazyItem
            else self._lazy(self.tiers.add(f"{key}[{n}]", part, None, footprints.get(id(part))))
            for n, part in enumerate(parts)
        ]
        # The container itself is kept, so that what a task puts in it stays.
        return self.tiers.add(key, skeleton(items), is_lazy=True)

    def _lazy(self, entry: Entry) -> LazyItem:
        """It takes over one of the entry's holds."""
        host_form = functools.partial(self.tiers.host_form, entry)
        item = LazyItem(entry, functools.partial(self._lend, entry), host_form)
        self._start_thread()
        let_go = functools.partial(self._drop, entry)
        weakref.finalize(item, self._jobs.put, let_go).atexit = False
        return item

    def _lend(self, entry: Entry) -> Any:
        value = self.tiers.lend(entry)
        self.settle_soon()
        return value

    def _drop(self, entry: Entry) -> None:
        watches = entry.footprint.watches if entry.footprint else ()
        if file := self.tiers.drop(entry):
            self._later(functools.partial(self.tiers.disk.remove, file))
        if watches and entry.is_dropped:
            self._later(functools.partial(self.tiers.collect_lingering, watches))

    # For the worker

    def measure(self, value: Any) -> Measurement:
        """It may run the value's own pickling code, so it is better done off the event loop."""
        whole = traversal.footprint(value)
        is_small = not whole.elsewhere and not self._is_worth_deferring(whole.device)
        if not self.jit_unspill or whole.has_shared_parts or is_small:
            return Measurement(id(value), whole)
        parts = {}

        def is_part(item: Any) -> bool:
            if item is not value and (own := traversal.footprint(item)).adapters:
                parts[id(item)] = own
            return id(item) in parts

        with contextlib.suppress(RecursionError):
            if split(value, is_part)[1]:
                return Measurement(id(value), whole, parts)
        return Measurement(id(value), whole)

    def _is_worth_deferring(self, size: int) -> bool:
        """A plain container suits every library, so a small one stays plain."""
        return size > min(self.tiers.limits.device, self.tiers.limits.share) * _SMALL

    def expect(self, key: Hashable, measured: Measurement) -> None:
        """That key is about to be set to the value, which need not be measured again."""
        self._measured[key] = measured
        if len(self._measured) > _MEASUREMENTS_KEPT:
            del self._measured[next(iter(self._measured))]

    def lazy_items_for(self, keys: Iterable[Hashable]) -> dict[Hashable, LazyItem]:
        """For those that are device values, to go in a task's lazy containers."""
        entries = {k: e for k, e in self._present(keys) if e.is_device_value and not e.is_lazy}
        if not self._is_worth_deferring(sum(entry.size for entry in entries.values())):
            return {}
        with self.tiers.accounting.lock:
            for entry in entries.values():
                entry.holders += 1
        return {key: self._lazy(entry) for key, entry in entries.items()}

    @contextlib.contextmanager
    def holding(self, keys: Iterable[Hashable]) -> Iterator[dict[Hashable, Entry]]:
        """Keep these values from being evicted. Gives those that have yet to be loaded."""
        entries = dict(self._present(keys))
        for entry in entries.values():
            self.tiers.accounting.pin(entry)
        try:
            yield {key: entry for key, entry in entries.items() if entry.footprint is None}
        finally:
            for entry in entries.values():
                self.tiers.accounting.unpin(entry)
            self.settle_soon()

    def _present(self, keys: Iterable[Hashable]) -> Iterator[tuple[Hashable, Entry]]:
        return ((key, entry) for key in keys if (entry := self._entries.get(key)))

    def device_sizes(self, keys: Iterable[Hashable]) -> dict[Hashable, int]:
        """Of those that are device values, in whichever tier."""
        return {key: entry.size for key, entry in self._present(keys) if entry.is_device_value}

    def spilled_among(self, keys: Iterable[Hashable]) -> list[Hashable]:
        return [key for key, entry in self._present(keys) if entry.footprint is None]

    def note_finished(self, keys: Iterable[Hashable]) -> None:
        """A task that held these has ended. It may have replaced a container's lazy items."""
        for _, entry in self._present(keys):
            if entry.is_lazy:
                self.tiers.measure_again(entry)

    def only_on_device(self, key: Hashable, least: int, most_on_host: float) -> Any:
        """The live value, if it is in one piece and its parts are of such sizes. Else None."""
        entry = self._entries[key]
        with self.tiers.accounting.lock:
            live = entry.footprint
            if entry.is_lazy or live is None or live.elsewhere:
                return None
            return entry.value if live.device >= least and live.host <= most_on_host else None

    @contextlib.contextmanager
    def substituting(self, values: Mapping[Hashable, Any]) -> Iterator[None]:
        """Dask reads inputs and replies by `store[key]`. In this task, that gives these, once."""
        reset = _substitutes.set(dict(values))
        try:
            yield
        finally:
            _substitutes.reset(reset)

    def error_for(self, key: Hashable) -> Exception | None:
        """Why a task cannot be given this value, if it is known to be gone."""
        entry = self._entries.get(key)
        value = entry and entry.value
        return value.error if type(value) is serialization.Unusable else None

    def is_plain(self, key: Hashable, device_is_plain: bool = False) -> bool:
        """Whether Dask can send it as it is, with no copy to wait for."""
        entry = self._entries[key]
        if entry.is_lazy or entry.footprint is None:
            return False
        can_stay = device_is_plain and not entry.footprint.is_structured
        return all(can_stay and a.has_cuda_serializer for a in entry.footprint.adapters)

    def outgoing(self, key: Hashable) -> Any:
        """The form to send, from whichever tier has it."""
        if not (entry := self._entries[key]).is_lazy:
            return self.tiers.outgoing(entry)
        skeleton, parts = self._split(entry)
        forms = [
            part.host_form() if type(part) is LazyItem else serialization.pack_device_values(part)
            for part in parts
        ]
        return serialization.Bundle(skeleton, forms)

    def _split(self, entry: Entry) -> tuple[Skeleton, list[Any]]:
        """A lazy container's items, and any device values that a task has put beside them."""
        return split(self.tiers.load(entry), lambda item: bool(traversal.device_values(item)))

    def files_of(self, key: Hashable) -> tuple[list[File], Skeleton | None] | None:
        """If the value is on disk alone: its files, and the skeleton that they fill, if any."""
        entry = self._entries[key]
        skeleton, entries = None, [entry]
        if entry.is_lazy:
            skeleton, parts = self._split(entry)
            if any(type(part) is not LazyItem for part in parts):
                return None
            entries = [part.entry for part in parts]
        files = [file for each in entries if (file := each.file) and not each.survivors]
        return (files, skeleton) if files and len(files) == len(entries) else None

    def _lazy_entries(self, entry: Entry) -> list[Entry]:
        with self.tiers.accounting.lock:
            container, items = entry.value, entry.lazy_items
        return [item.entry for item in items or split(container)[1]] if entry.is_lazy else []

    def size_of(self, key: Hashable) -> int:
        entry = self._entries[key]
        return entry.size + sum(each.size for each in self._lazy_entries(entry))

    def tier_of(self, key: Hashable) -> str:
        """ "device", "host" or "disk": the highest that holds any of the value."""
        entry = self._entries[key]
        entries = self._lazy_entries(entry) or [entry]
        if any(each.is_on_device for each in (entry, *entries)):
            return "device"
        return "disk" if all(each.file for each in entries) else "host"

    def usage(self) -> dict[str, int]:
        """Bytes in each tier."""
        accounting = self.tiers.accounting
        with accounting.lock:
            held = {"device": accounting.device, "host": accounting.host, "disk": accounting.disk}
        return {**held, "pinned": self.tiers.copier.pool.size}

    # What distributed looks for in a store that spills

    @property
    def fast(self) -> bool:
        return bool(self.tiers.accounting.host_queue or self.tiers.copier.pool.idle_size)

    @property
    def slow(self) -> Collection[Entry]:
        return self.tiers.accounting.on_disk

    @property
    def spilled_total(self) -> SpilledSize:
        """Dask takes what is not "spilled" for host memory, so device bytes go here too."""
        accounting = self.tiers.accounting
        with accounting.lock:
            return SpilledSize(max(0, accounting.total - accounting.host), accounting.disk)

    @property
    def cumulative_metrics(self) -> dict[tuple[str, str], float]:
        with self.tiers.accounting.lock:
            return dict(self.tiers.traffic)

    def evict(self) -> int:
        """Free some host memory. On an event loop this only starts that, and returns -1."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            before = self.tiers.accounting.host
            freed = self.tiers.copier.pool.shrink(before + self.tiers.copier.pool.size)
            moved = freed or self.tiers.evict_from_host()
            return max(freed, before - self.tiers.accounting.host) if moved else -1
        self._later(self._relieve_pressure)
        return -1

    def _relieve_pressure(self) -> None:
        while self.evict() >= 0 and self.is_under_pressure():
            pass

    # The store's own thread

    def settle_soon(self) -> None:
        if not self.tiers.has_room_for(0):
            self._later(self.tiers.settle)

    def _look_again(self) -> None:
        """A full disk may have room by now, and a task may have let go of what it borrowed."""
        self.tiers.borrowed.close_returned(thorough=True)
        self.tiers.reclaim_survivors()
        self.settle_soon()

    def _later(self, job: Callable[[], object]) -> None:
        self._start_thread()
        if job not in self._queued:
            self._queued.add(job)
            self._jobs.put(job)

    def _start_thread(self) -> None:
        with self.tiers.accounting.lock:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._work, name="dask-rig-store", daemon=True
                )
                self._thread.start()

    def _work(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=RETRY_SECONDS)
            except queue.Empty:
                job = self._look_again
            if job is None:
                return
            self._queued.discard(job)
            cuda_driver.relax_capture_mode()
            try:
                job()
            except Exception:
                logger.exception("spilling failed; results stay where they are")
