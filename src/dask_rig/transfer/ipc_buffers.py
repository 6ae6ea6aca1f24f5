"""Device memory that one process exports, and another writes to."""

import contextlib
import ctypes
import threading
from collections.abc import Iterable

from dask_rig.errors import DriverError
from dask_rig.machine.cuda_driver import IpcHandle, call, on_device, own_device, stream_for
from dask_rig.store.adapters.base import address_of

_WITH_PEER_ACCESS = 1
# An open buffer stays taken even if its owner has died.
_IDLE_SECONDS = 10.0


def copy_on_device(moves: Iterable[tuple[int, int, int]]) -> None:
    """Each is a target, a source and a size. They are done when this returns."""
    stream = stream_for("ipc", own_device.ordinal)
    with on_device():
        try:
            for move in moves:
                call("cuMemcpyAsync", *move, stream)
        finally:
            call("cuStreamSynchronize", stream)


class IpcBuffer:
    """It is never freed, since a peer may have it open."""

    def __init__(self, size: int) -> None:
        self.size = size
        with on_device():
            self.pointer = int(call("cuMemAlloc", size))
            try:
                call("cuIpcGetMemHandle", ctypes.byref(handle := IpcHandle()), self.pointer)
            except DriverError:
                call("cuMemFree", self.pointer)
                raise
        self.handle = bytes(handle)

    def read(self, size: int) -> bytearray:
        found = bytearray(size)
        copy_on_device([(address_of(memoryview(found)), self.pointer, size)])
        return found


class PeerBuffers:
    """Other processes' buffers, by their handles. Each is closed once it has not been asked for."""

    def __init__(self) -> None:
        self._opened: dict[bytes, tuple[int, threading.Timer]] = {}
        #: To be held while one is in use.
        self.lock = threading.RLock()

    def __getitem__(self, handle: bytes) -> int:
        if handle in self._opened:
            pointer, timer = self._opened[handle]
            timer.cancel()
        else:
            pointer = _open(handle)
        timer = threading.Timer(_IDLE_SECONDS, self._close, [handle])
        self._opened[handle], timer.daemon = (pointer, timer), True
        timer.start()
        return pointer

    def write(self, handle: bytes, pattern: bytes) -> None:
        """By way of this GPU's own memory."""
        with on_device():
            own = int(call("cuMemAlloc", len(pattern)))
            try:
                copy_on_device([(own, address_of(memoryview(pattern)), len(pattern))])
                copy_on_device([(self[handle], own, len(pattern))])
            finally:
                call("cuMemFree", own)

    def _close(self, handle: bytes) -> None:
        with self.lock, contextlib.suppress(DriverError):
            if handle in self._opened and self._opened[handle][1] is threading.current_thread():
                pointer, _ = self._opened.pop(handle)
                with on_device():
                    call("cuIpcCloseMemHandle", pointer)


def _open(handle: bytes) -> int:
    with on_device():
        return int(
            call("cuIpcOpenMemHandle", IpcHandle.from_buffer_copy(handle), _WITH_PEER_ACCESS)
        )
