"""The pool of pinned host memory that copies go through."""

import collections
import contextlib
import ctypes
import threading
import weakref

from dask_rig.errors import DriverError
from dask_rig.machine.cuda_driver import call, on_device

CHUNK = 8 * 2**20
#: The driver pins memory in steps of this, so a chunk of any other size would waste some.
GRAIN = 2 * 2**20
_PORTABLE = 1


class PinnedPool:
    """Chunks of one to four grains, kept for reuse because pinning is slower than copying.

    A chunk comes back when the last view of it is dropped, so a value that is still
    being sent or written is never overwritten.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        # Appended to by finalisers, which may run anywhere, so not under the lock.
        self._idle: dict[int, collections.deque[int]] = {
            size: collections.deque() for size in range(CHUNK, 0, -GRAIN)
        }
        self._lock = threading.RLock()

    @property
    def idle_size(self) -> int:
        return sum(size * len(addresses) for size, addresses in self._idle.items())

    def take(self, size: int = CHUNK, beyond_limit: bool = False) -> tuple[int, memoryview] | None:
        """A chunk's address and bytes, or None if the pool is spent. Needs a current context."""
        with self._lock:
            if self._idle[size]:
                address = self._idle[size].pop()
            else:
                self.shrink(size)  # Or chunks of a size that has gone out of use would stay.
                if self.size + size > self.limit and not beyond_limit:
                    return None
                try:
                    address = int(call("cuMemHostAlloc", size, _PORTABLE))
                except DriverError:
                    return None
                self.size += size
        chunk = (ctypes.c_char * size).from_address(address)
        weakref.finalize(chunk, self._idle[size].append, address).atexit = False
        return address, memoryview(chunk).cast("B")

    def shrink(self, wanted: float) -> int:
        """Give idle chunks back to the system. Returns their size."""
        freed = 0
        while freed < wanted:
            with self._lock:
                size = next((size for size, addresses in self._idle.items() if addresses), 0)
                if not size:
                    break
                address = self._idle[size].pop()
                self.size -= size
            with contextlib.suppress(DriverError), on_device():
                call("cuMemFreeHost", address)
            freed += size
        return freed
