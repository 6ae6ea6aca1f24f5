"""Where each value is, what each tier holds, and who is next to leave it. No I/O.

A value has exactly one form: live, packed on the host, or in a file. No copy is kept when it
is loaded, since nothing can tell whether a task has written to it.
"""

import contextlib
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dask_rig.store.disk import File
from dask_rig.store.lazy import LazyItem
from dask_rig.store.packing import Packed
from dask_rig.store.survivors import Survivors
from dask_rig.store.traversal import Footprint


@dataclass(slots=True, eq=False, repr=False)
class Entry:
    label: Any
    #: What Dask takes it to weigh, without its lazy items.
    size: int
    value: Any = None
    #: Set while the value is live.
    footprint: Footprint | None = None
    packed: Packed | None = None
    file: File | None = None
    #: Whether it is a container whose items are entries of their own.
    is_lazy: bool = False
    #: While such a container is not live: the items that fill its skeleton.
    lazy_items: list[LazyItem] = field(default_factory=list)
    survivors: Survivors | None = None
    #: Whether the user's code has had the live value, and so may have kept it.
    is_exposed: bool = False
    pins: int = 0
    #: Its key, and each lazy item that stands for it. It is dropped with the last.
    holders: int = 1
    #: Raised when a task may change it, which spoils a copy that is being made.
    version: int = 0
    is_dropped: bool = False
    is_unpicklable: bool = False
    passed_over_until: float = 0.0
    loading: threading.Lock = field(default_factory=threading.Lock)

    def become(self, form: Any, footprint: Footprint | None = None) -> None:
        """Take that form in place of any other. A live value comes with its footprint."""
        self.value, self.footprint = (form if footprint else None), footprint
        self.packed = form if not footprint and type(form) is Packed else None
        self.file = form if not footprint and type(form) is File else None

    @property
    def is_on_device(self) -> bool:
        return self.footprint is not None and bool(self.footprint.adapters)

    @property
    def is_device_value(self) -> bool:
        """In whichever tier."""
        return (
            self.is_on_device or self.packed is not None or bool(self.file and self.file.is_packed)
        )


class Accounting:
    """Entries change only inside `editing`. The lock is never held across a copy."""

    def __init__(self, unified: bool) -> None:
        self.lock = threading.RLock()
        self.device = self.disk = self.total = 0
        self._host = 0
        self._unified = unified
        #: Size and number of holders, by address.
        self._allocations: dict[int, tuple[int, int]] = {}
        # Least recently used first. Pinned entries are left out, so none is ever searched past.
        self.device_queue: OrderedDict[Entry, None] = OrderedDict()
        self.host_queue: OrderedDict[Entry, None] = OrderedDict()
        self.on_disk: set[Entry] = set()
        #: Those whose survivors are held until nothing else refers to them.
        self.holding_survivors: set[Entry] = set()

    @property
    def host(self) -> int:
        return self._host + (self.device if self._unified else 0)

    @contextlib.contextmanager
    def editing(self, entry: Entry) -> Iterator[None]:
        with self.lock:
            self._count(entry, -1)
            try:
                yield
            finally:
                self._count(entry, +1)
                self._enqueue(entry)

    def pin(self, entry: Entry) -> None:
        with self.lock:
            entry.pins += 1
            self._enqueue(entry)

    def unpin(self, entry: Entry) -> None:
        with self.lock:
            entry.pins -= 1
            self._enqueue(entry)

    @contextlib.contextmanager
    def pinned(self, entry: Entry) -> Iterator[None]:
        self.pin(entry)
        try:
            yield
        finally:
            self.unpin(entry)

    def unheld(self, footprint: Footprint) -> int:
        """How much of its device memory no entry holds yet."""
        return sum(n for at, n in footprint.allocations.items() if at not in self._allocations)

    def is_shared(self, entry: Entry) -> bool:
        """Whether another entry holds some of its device memory too."""
        with self.lock:
            own = entry.footprint.allocations if entry.footprint else ()
            return any(self._allocations[address][1] > 1 for address in own)

    def is_held(self, address: int) -> bool:
        return address in self._allocations

    def first_in(self, queue: "OrderedDict[Entry, None]") -> Entry | None:
        now = time.monotonic()
        with self.lock:
            return next((e for e in queue if e.passed_over_until <= now), None)

    def _count(self, entry: Entry, sign: int) -> None:
        if entry.footprint is not None:
            self._host += sign * entry.footprint.host
            for address, size in entry.footprint.allocations.items():
                counted, holders = self._allocations.pop(address, (0, 0))
                self.device -= counted
                if holders + sign:
                    self._allocations[address] = (max(size, counted), holders + sign)
                    self.device += max(size, counted)
        if entry.packed is not None:
            self._host += sign * sys.getsizeof(entry.packed)
        if entry.file is not None:
            self.disk += sign * entry.file.size
        if entry.footprint or entry.packed or entry.file:
            self.total += sign * entry.size

    def _enqueue(self, entry: Entry) -> None:
        on_device = entry.is_on_device and not self._unified
        on_host = entry.packed is not None or (entry.footprint is not None and not on_device)
        for queue, belongs in [
            (self.device_queue, on_device and not entry.is_unpicklable),
            (self.host_queue, on_host and not entry.is_unpicklable),
        ]:
            if belongs and not entry.pins:
                queue.setdefault(entry)
            else:
                queue.pop(entry, None)
        if entry.file is not None:
            self.on_disk.add(entry)
        else:
            self.on_disk.discard(entry)
        if entry.survivors is None:
            self.holding_survivors.discard(entry)
