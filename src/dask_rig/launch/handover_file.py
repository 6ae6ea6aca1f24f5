"""Where a handover store keeps its values: one nameless file, which goes with its process."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import psutil
from dask.typing import Key
from distributed.protocol.serialize import Serialized
from distributed.utils import ensure_memoryview

# Of the host's free memory, what a full disk may make it take.
_MEMORY_SHARE = 0.25
_MOST_AT_ONCE = 2**30


class _Extent(NamedTuple):
    offset: int
    size: int


class HandoverFile:
    """`put` is for one thread at a time."""

    def __init__(self, folder: str) -> None:
        self.size = 0
        #: Each value's header, and its frames or where they are.
        self.values: dict[Key, tuple[Mapping[str, Any], list[_Extent | bytes]]] = {}
        self._memory_left = psutil.virtual_memory().available * _MEMORY_SHARE
        self._file: IO[bytes] | None = None
        with contextlib.suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115

    def put(self, values: Mapping[Key, Serialized]) -> None:
        """What fits neither on the disk nor in memory is left out."""
        for key, value in values.items():
            with contextlib.suppress(MemoryError):
                frames = [self._keep(ensure_memoryview(frame)) for frame in value.frames]
                self.values[key] = value.header, frames

    def _keep(self, frame: memoryview) -> _Extent | bytes:
        with contextlib.suppress(OSError):
            if self._file is not None:
                done = 0
                while done < len(frame):
                    done += os.pwrite(self._file.fileno(), frame[done:], self.size + done)
                self.size += done
                return _Extent(self.size - done, done)
        if len(frame) > self._memory_left:
            raise MemoryError
        self._memory_left -= len(frame)
        return bytes(frame)

    def get(self, keys: list[Key]) -> dict[Key, Serialized]:
        found = {key: value for key in keys if (value := self.values.get(key))}
        return {
            key: Serialized(dict(header), list(map(self._read, frames)))
            for key, (header, frames) in found.items()
        }

    def _read(self, frame: _Extent | bytes) -> bytes:
        if not isinstance(frame, _Extent):
            return frame
        assert self._file is not None
        file, end = self._file.fileno(), frame.offset + frame.size
        starts = range(frame.offset, end, _MOST_AT_ONCE)
        return b"".join([os.pread(file, min(_MOST_AT_ONCE, end - at), at) for at in starts])

    def close(self) -> None:
        self.values.clear()
        if self._file is not None:
            self._file.close()
