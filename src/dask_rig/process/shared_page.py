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
_MEMORY_OFFSET, _RUNNING_TASKS, _HAS_RUN_A_TASK, _SCRATCH_LENGTH, _CHILDREN, _FREED = range(6)
_SHARDS = 6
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


class SharedPage:
    def __init__(self, descriptor: int) -> None:
        self._page = mmap.mmap(descriptor, _SIZE)
        self._numbers = memoryview(self._page).cast("q")

    @property
    def memory_offset(self) -> int:
        """What to add to the worker's RSS to get its whole tree's memory."""
        return self._numbers[_MEMORY_OFFSET]

    @memory_offset.setter
    def memory_offset(self, value: int) -> None:
        self._numbers[_MEMORY_OFFSET] = value

    @property
    def children(self) -> int:
        """How many live processes there are under the worker, its ranks included."""
        return self._numbers[_CHILDREN]

    @children.setter
    def children(self, value: int) -> None:
        self._numbers[_CHILDREN] = value

    @property
    def may_hold_freed(self) -> bool:
        """Whether some of the worker's memory may be free, and about to be given back."""
        return bool(self._numbers[_FREED])

    @may_hold_freed.setter
    def may_hold_freed(self, value: bool) -> None:
        self._numbers[_FREED] = value

    @property
    def shard_bytes(self) -> int:
        """Of shuffles, in the host's spare memory. They count no more than Dask's files do."""
        return self._numbers[_SHARDS]

    @shard_bytes.setter
    def shard_bytes(self, value: int) -> None:
        self._numbers[_SHARDS] = value

    @property
    def running_tasks(self) -> int:
        return self._numbers[_RUNNING_TASKS]

    @running_tasks.setter
    def running_tasks(self, value: int) -> None:
        self._numbers[_RUNNING_TASKS] = value
        self._numbers[_HAS_RUN_A_TASK] = 1

    @property
    def has_run_a_task(self) -> bool:
        return bool(self._numbers[_HAS_RUN_A_TASK])

    def record_scratch(self, folder: str) -> None:
        encoded = os.fsencode(folder)
        self._page[_SCRATCH_START : _SCRATCH_START + len(encoded)] = encoded
        self._numbers[_SCRATCH_LENGTH] = len(encoded)

    def remove_scratch(self) -> None:
        """Delete the dead worker's scratch folder, and the lock that Dask keeps beside it."""
        if length := self._numbers[_SCRATCH_LENGTH]:
            folder = self._page[_SCRATCH_START : _SCRATCH_START + length]
            folders.remove(os.fsdecode(folder))
            with contextlib.suppress(OSError):
                os.unlink(folder + b".dirlock")

    def close(self) -> None:
        self._numbers.release()
        self._page.close()
