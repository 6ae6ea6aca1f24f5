"""Calls to the CUDA driver, and the pool of pinned host memory that copies go through."""

import collections
import contextlib
import ctypes
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

from dask_rig.errors import DriverError

CHUNK = 8 * 2**20
_PORTABLE = 1


#: The device that this process works on. A rank's is not the first that it sees.
#: Only GPU workers and their ranks know the vendor.
home = types.SimpleNamespace(ordinal=0, vendor=None)


def call(name: str, *args: Any) -> Any:
    if home.vendor == "amd":
        raise DriverError(f"{name} is not for an AMD GPU")
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*args)
    if status:
        raise DriverError(f"{name} failed with {status.name}")
    return results[0] if results else None


_primary_contexts: dict[int, Any] = {}


def _primary_context(ordinal: int) -> Any:
    if ordinal not in _primary_contexts:
        call("cuInit", 0)
        _primary_contexts[ordinal] = call("cuDevicePrimaryCtxRetain", ordinal)
    return _primary_contexts[ordinal]


def ensure_context() -> None:
    """Give this thread a context if it has none, for libraries to allocate and free in."""
    if home.vendor == "amd":
        return
    first = _primary_context(home.ordinal)
    if not int(call("cuCtxGetCurrent")):
        call("cuCtxSetCurrent", first)


@contextlib.contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Make a device's primary context current, and put the thread's own back afterwards."""
    call("cuCtxPushCurrent", _primary_context(ordinal))
    try:
        yield
    finally:
        with contextlib.suppress(DriverError):
            call("cuCtxPopCurrent")


def free_device_memory() -> int:
    with contextlib.suppress(DriverError), on_device(home.ordinal):
        return int(call("cuMemGetInfo"))
    return 0


def copies_through_driver() -> bool:
    """If not, device values are left to their own library's copies."""
    return has_gpu() if home.vendor is None else bool(home.vendor == "nvidia")


def has_gpu() -> bool:
    if home.vendor == "amd":
        return True
    try:
        call("cuInit", 0)
        return bool(call("cuDeviceGetCount"))
    except RuntimeError:  # Also how the bindings say that there is no driver.
        return False


class PinnedPool:
    """Equal chunks, kept for reuse because pinning memory is slower than copying it.

    A chunk comes back when the last view of it is dropped, so a value that is still
    being sent or written is never overwritten.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        # Appended to by finalisers, which may run anywhere, so not under the lock.
        self._idle: collections.deque[int] = collections.deque()
        self._lock = threading.Lock()

    @property
    def idle_size(self) -> int:
        return len(self._idle) * CHUNK

    def take(self, beyond_limit: bool = False) -> tuple[int, memoryview] | None:
        """A chunk's address and bytes, or None if the pool is spent. Needs a current context."""
        with self._lock:
            if self._idle:
                address = self._idle.pop()
            elif self.size + CHUNK > self.limit and not beyond_limit:
                return None
            else:
                try:
                    address = int(call("cuMemHostAlloc", CHUNK, _PORTABLE))
                except DriverError:
                    return None
                self.size += CHUNK
        chunk = (ctypes.c_char * CHUNK).from_address(address)
        weakref.finalize(chunk, self._idle.append, address).atexit = False
        return address, memoryview(chunk).cast("B")

    def shrink(self, wanted: float) -> int:
        """Give idle chunks back to the system. Returns their size."""
        freed = 0
        while freed < wanted:
            with self._lock:
                if not self._idle:
                    break
                address = self._idle.pop()
                self.size -= CHUNK
            with contextlib.suppress(DriverError), on_device(home.ordinal):
                call("cuMemFreeHost", address)
            freed += CHUNK
        return freed
