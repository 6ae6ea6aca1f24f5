"""One page of memory shared by a worker, its keeper and the launcher.

It carries what must be readable without waiting, or after the writer was killed.
Each field has one writer.
"""

import contextlib
import mmap
import os
import tempfile

from dask_rig.process import folders

_SIZE = 8192
_SCRATCH_START = 64


def new_page_file(marker: str) -> int:
    """A nameless file, whose old name marks each fork of the worker in /proc/PID/maps."""
    folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    for candidate in (folder, None):
        descriptor, path = tempfile.mkstemp(prefix=f"dask-rig-{marker}-", dir=candidate)
        os.unlink(path)
        try:
            # Written, not just sized: touching a hole on a full disk is a SIGBUS.
            if os.write(descriptor, bytes(_SIZE)) == _SIZE:
                return descriptor
        except OSError:
            pass
        os.close(descriptor)
    raise OSError(f"there is no space in /dev/shm or {tempfile.gettempdir()}")


class _Number:
    def __init__(self, position: int) -> None:
        self._position = position

    def __get__(self, page: "SharedPage", _: type) -> int:
        return page.numbers[self._position]

    def __set__(self, page: "SharedPage", value: int) -> None:
        page.numbers[self._position] = value


class SharedPage:
    #: What to add to the worker's RSS to get its whole tree's memory.
    memory_offset = _Number(0)
    #: How many live processes there are under the worker, its ranks included.
    children = _Number(1)
    #: Whether some of the worker's memory may be free, and about to be given back.
    may_hold_freed = _Number(2)
    #: Of shuffles, in the host's spare memory. They count no more than Dask's files do.
    shard_bytes = _Number(3)
    running_tasks = _Number(4)
    has_run_a_task = _Number(5)
    _scratch_length = _Number(6)

    def __init__(self, descriptor: int) -> None:
        self._page = mmap.mmap(descriptor, _SIZE)
        self.numbers = memoryview(self._page).cast("q")

    def record_scratch(self, folder: str) -> None:
        encoded = os.fsencode(folder)
        self._page[_SCRATCH_START : _SCRATCH_START + len(encoded)] = encoded
        self._scratch_length = len(encoded)

    def remove_scratch(self) -> None:
        """Delete the dead worker's scratch folder, and the lock that Dask keeps beside it."""
        if length := self._scratch_length:
            folder = self._page[_SCRATCH_START : _SCRATCH_START + length]
            folders.remove(os.fsdecode(folder))
            with contextlib.suppress(OSError):
                os.unlink(folder + b".dirlock")

    def close(self) -> None:
        self.numbers.release()
        self._page.close()
