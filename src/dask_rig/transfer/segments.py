"""Bytes that many processes of a host map, for the memory of one copy.

A segment is a sealed file with no name, so it goes with the last process that has it, however
that ends. Each maps it copy-on-write, so a write is the writer's own.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from dask_rig.store.adapters.base import address_of

# Each takes a descriptor.
_MOST_SEGMENTS = 64
_POPULATE_READ = 22
_COMPARED_BYTES = 2**18
_IS_PRESENT_OR_SWAPPED, _IS_THE_FILES = 3 << 62, 1 << 61


class Place(NamedTuple):
    """Where a peer can find a frame."""

    descriptor: int
    #: In case that descriptor has come to be another file's.
    inode: int
    offset: int


class Segment:
    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.inode = descriptor, os.fstat(descriptor).st_ino
        weakref.finalize(self, os.close, descriptor)
        if len(_open) >= _MOST_SEGMENTS:
            raise OSError("too many values are shared already")
        _open.add(self)

    @classmethod
    def of_peer(cls, pid: int, place: Place) -> "Segment":
        segment = cls(os.open(f"/proc/{pid}/fd/{place.descriptor}", os.O_RDONLY | os.O_NONBLOCK))
        if segment.inode != place.inode:
            raise OSError("the segment has gone")
        return segment

    def map(self, offset: int, size: int) -> memoryview:
        """It is unmapped with the last view. Python's mmap would take a descriptor each time."""
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc().mmap(None, size, access, mmap.MAP_PRIVATE, self.descriptor, offset)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), "a segment cannot be mapped")
        # So that each holder is charged its share at once.
        _libc().madvise(address, size, _POPULATE_READ)
        _mapped[address] = self, offset, size
        memory = (ctypes.c_char * size).from_address(address)
        weakref.finalize(memory, _unmap, address, size).atexit = False
        return memoryview(memory).cast("B")


class Region(NamedTuple):
    """Some of a segment, which stays open as long as this is kept."""

    segment: Segment
    offset: int

    @property
    def place(self) -> Place:
        return Place(self.segment.descriptor, self.segment.inode, self.offset)

    def equals(self, frame: memoryview) -> bool:
        """It is read, not mapped, so that this process is not charged for it."""
        buffer = bytearray(_COMPARED_BYTES)
        for start in range(0, frame.nbytes, _COMPARED_BYTES):
            part = frame[start : start + _COMPARED_BYTES]
            os.preadv(self.segment.descriptor, [buffer], self.offset + start)
            if not buffer.startswith(part):
                return False
        return True


_open: weakref.WeakSet[Segment] = weakref.WeakSet()
#: By address, each mapping's segment, offset and size.
_mapped: dict[int, tuple[Segment, int, int]] = {}


def _unmap(address: int, size: int) -> None:
    del _mapped[address]
    _libc().munmap(address, size)


def share(frames: Sequence[memoryview]) -> list[Region]:
    """The same bytes, in one new segment."""
    import fcntl

    segment = Segment(os.memfd_create("dask-rig", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
    offsets, end = [], 0
    for frame in frames:
        offsets.append(end)
        done = 0
        while done < frame.nbytes:
            done += os.pwrite(segment.descriptor, frame[done:], end + done)
        end += done + -done % mmap.PAGESIZE
    seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
    fcntl.fcntl(segment.descriptor, fcntl.F_ADD_SEALS, seals)
    return [Region(segment, offset) for offset in offsets]


def region_of(frame: memoryview) -> Region | None:
    """If it is one whole mapping, and nobody in this process has written to it."""
    if not _mapped or (found := _mapped.get(address := address_of(frame))) is None:
        return None
    segment, offset, size = found
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:
        count = -(-size // mmap.PAGESIZE)
        entries = os.pread(file.fileno(), 8 * count, 8 * (address // mmap.PAGESIZE))
        pages = numpy.frombuffer(entries, numpy.uint64)
        is_own = (pages & _IS_PRESENT_OR_SWAPPED != 0) & (pages & _IS_THE_FILES == 0)
        if size == frame.nbytes and len(pages) == count and not is_own.any():
            return Region(segment, offset)
    return None


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes = [*span, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes, libc.madvise.argtypes = span, [*span, ctypes.c_int]
    return libc
