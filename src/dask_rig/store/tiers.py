"""Taking values in, and bringing them up from the host or the disk.

Methods that move bytes block, and belong off the event loop.
"""

import contextlib
import errno
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from distributed.protocol.serialize import Serialized, deserialize

from dask_rig.errors import DriverError, LostValueError
from dask_rig.machine.cuda_driver import ensure_context
from dask_rig.store import serialization, traversal
from dask_rig.store.accounting import Entry
from dask_rig.store.adapters.base import Adapter, Span
from dask_rig.store.copying import StoredCopier
from dask_rig.store.disk import File
from dask_rig.store.eviction import Evictor
from dask_rig.store.lazy import Skeleton
from dask_rig.store.out_of_memory import is_out_of_memory
from dask_rig.store.packing import Allocate, Packed, unpack
from dask_rig.store.survivors import Survivors
from dask_rig.store.synchronization import DefaultStreamEvent, activity

T = TypeVar("T")

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


def _may_pass(error: Exception) -> bool:
    """Whether it says more about this moment than about the value."""
    is_shortage = isinstance(error, OSError) and error.errno in _SHORTAGES
    return is_shortage or isinstance(error, MemoryError | DriverError) or is_out_of_memory(error)


def _is_set_up(packed: Packed) -> bool:
    """Whether its libraries are imported here, which they need not be if a peer sent it."""
    return all(part.adapter.is_active for part in packed.structure.parts)


class Tiers(Evictor):
    def add(
        self,
        label: Any,
        value: Any,
        size: int | None = None,
        measured: traversal.Footprint | None = None,
        is_lazy: bool = False,
    ) -> Entry:
        """Takes a live value, a Packed one or a File. Never blocks."""
        live = None if isinstance(value, Packed | File) else measured or traversal.footprint(value)
        if live is not None:
            size = live.total - live.elsewhere * is_lazy
        entry = Entry(
            label, size or (value.size if isinstance(value, File) else value.__sizeof__())
        )
        entry.is_lazy = is_lazy
        with self.accounting.editing(entry):
            entry.become(value, live)
        return entry

    def drop(self, entry: Entry) -> File | None:
        """Let go of it. If nothing else holds it, returns its file to remove. Never blocks."""
        # Held until the lock is released: freeing device memory can wait on the GPU.
        held, file = (entry.value, entry.survivors), None
        with self.accounting.editing(entry):
            entry.holders -= 1
            if not entry.holders:
                file, entry.is_dropped = entry.file, True
                entry.become(None)
                entry.survivors, entry.lazy_items = None, []
        del held
        return file

    def load(self, entry: Entry) -> Any:
        """The live value. Raises LostValueError if it cannot be read."""
        with self.accounting.pinned(entry):
            if entry.footprint is not None:
                return entry.value
            # The lock only saves loading twice, and its holder may be waiting for an eviction.
            with contextlib.nullcontext() if self._is_evicting else entry.loading:
                return self._load(entry)

    def expose(self, entry: Entry) -> Any:
        """The live value, for code that may write to it and keep it."""
        is_for_a_task = bool(entry.pins)
        with self.accounting.pinned(entry):
            value = self.load(entry)
            with self.accounting.lock:
                entry.is_exposed, entry.version = True, entry.version + 1
            if entry.is_on_device and not is_for_a_task:
                activity.note_new_work()
            return value

    def lend(self, entry: Entry) -> Any:
        """The same, for a task that may also drop it, and ask for it again."""
        with self.accounting.pinned(entry):
            self.expose(entry)
            with self.borrowed.lock:
                self.borrowed.open(entry)
                return entry.value

    def measure_again(self, entry: Entry) -> None:
        """For a pinned entry, to which a task may have added arrays."""
        live = entry.footprint and traversal.footprint(entry.value)
        with self.accounting.editing(entry):
            if live and entry.footprint:
                entry.footprint = live

    def reclaim_survivors(self) -> None:
        if not self.accounting.holding_survivors or not self._reclaiming.acquire(blocking=False):
            return
        try:
            for entry in self.accounting.holding_survivors.copy():
                if not entry.pins and getattr(entry.survivors, "is_abandoned", False):
                    # If it fails, the next task that needs the value will say why.
                    with self.accounting.pinned(entry), contextlib.suppress(Exception):
                        self.load_into(entry)
        finally:
            self._reclaiming.release()

    def reserve(
        self, entries: Sequence[Entry], keeping_free: int
    ) -> list[tuple[Entry, list[Span]]]:
        """Device memory for those that are packed on the host, if there is room for it."""
        forms = [(entry, entry.packed) for entry in entries if not entry.survivors]
        packed = [(entry, form) for entry, form in forms if form and _is_set_up(form)]
        if not packed:
            return []
        if not self.has_room_for(keeping_free + sum(form.device_size for _, form in packed)):
            return []

        def room_for(segment: Any) -> Span:
            return self.allocate(segment.adapter, segment.padding + segment.size, segment.device)

        ensure_context()
        return [
            (entry, [room_for(segment) for segment in form.structure.segments])
            for entry, form in packed
        ]

    def load_into(
        self,
        entry: Entry,
        buffers: Sequence[Span] = (),
        allocated: DefaultStreamEvent | None = None,
    ) -> None:
        """For a pinned entry, unless another thread is loading it. `buffers` are from `reserve`."""
        if entry.loading.acquire(blocking=False):
            try:
                self._load(entry, buffers, allocated)
            finally:
                entry.loading.release()

    def _load(
        self,
        entry: Entry,
        buffers: Sequence[Span] = (),
        allocated: DefaultStreamEvent | None = None,
    ) -> Any:
        with self.accounting.lock:
            if entry.footprint is not None:
                return entry.value
            survivors, items = entry.survivors or Survivors(()), entry.lazy_items
        if (value := survivors.whole) is None:
            value = self._deserialized(entry, self._spilled_form(entry))
            if isinstance(value, Packed):
                value = self._unpack(entry, value, survivors, buffers, allocated)
            if entry.is_lazy and type(value) is Skeleton:
                value = value(items)
        live, file = traversal.footprint(value), None
        with self.accounting.editing(entry):
            if entry.footprint is not None:  # Another thread was first, and may have written to it.
                return entry.value
            if not entry.is_dropped:
                file = entry.file
                entry.become(value, live)
                entry.survivors, entry.lazy_items = None, []
                entry.is_exposed, entry.version = bool(survivors), entry.version + 1
        if survivors:
            activity.note_new_work()
        if file is not None:
            self.disk.remove(file)
        return value

    def _unpack(
        self,
        entry: Entry,
        packed: Packed,
        survivors: Survivors,
        buffers: Sequence[Span],
        allocated: DefaultStreamEvent | None,
    ) -> Any:
        # A value with no spans makes its own copies, and allocates as it is put together.
        size = packed.device_size if packed.structure.parts else entry.size
        own = size - sum(segment.size for segment in packed.structure.segments)
        allocate: Allocate = self.allocate
        if buffers and not own:
            reserved = iter(buffers)
            allocate = lambda *_: next(reserved)  # noqa: E731
        else:
            allocated = None
            self.settle(incoming=size)
        arguments = packed, StoredCopier(self.copier, {}, allocated), allocate, survivors.sources
        with self._move(entry, "host-to-device", size):
            return self._making_room(own, unpack, *arguments)

    def host_form(self, entry: Entry) -> Any:
        """A Packed for a device value, else the value itself."""
        return self._deserialized(entry, self.outgoing(entry))

    def outgoing(self, entry: Entry) -> Any:
        """The form that is cheapest to send. Only a value with survivors is loaded for it."""
        with self.accounting.pinned(entry):
            if entry.survivors:
                self.load(entry)
            if entry.footprint is None:
                form = self._spilled_form(entry)
                if isinstance(form, Packed | Serialized):
                    return form
            value = entry.value
            try:
                return self._pack(entry, value) if entry.is_on_device else value
            except Exception as error:
                if _may_pass(error):
                    raise
                return value  # It cannot be pickled, which Dask will report.

    def _spilled_form(self, entry: Entry) -> Packed | Serialized | None:
        """For a pinned entry. None if another thread has loaded it meanwhile."""
        with self.accounting.lock:
            packed, file, is_dropped = entry.packed, entry.file, entry.is_dropped
        if is_dropped:
            raise LostValueError(f"{entry.label} was deleted")
        if file is None:
            return packed
        try:
            with self._move(entry, "disk-read", file.size):
                return self.disk.read(file)
        except Exception as error:
            if entry.footprint is not None:
                return None
            if _may_pass(error):
                raise
            raise LostValueError(f"{entry.label} could not be read: {error}") from error

    def _deserialized(self, entry: Entry, form: Any) -> Any:
        if not isinstance(form, Serialized):
            return form
        try:
            with serialization.staying_packed():
                return deserialize(form.header, form.frames)
        except MemoryError:
            raise
        except Exception as error:
            raise LostValueError(f"{entry.label} could not be read back: {error!r}") from error

    def allocate(self, adapter: Adapter, size: int, device: int) -> Span:
        own = device if device < self.limits.gpus else 0
        return self._making_room(size, adapter.allocate, size, own)

    def _making_room(self, size: int, allocate: Callable[..., T], *args: Any) -> T:
        while True:
            try:
                return allocate(*args)
            except Exception as error:
                if not (size and is_out_of_memory(error) and self.make_room(size)):
                    raise
