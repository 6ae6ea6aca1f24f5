"""One writer at a time for a folder, on any file system.

Object stores have no locks, and a killed process removes no file. So the writer rewrites a small
file every second, and a newcomer that sees it stand still takes over. No clocks are compared.
"""

import contextlib
import itertools
import json
import os
import socket
import threading
import time
import uuid
from typing import Any, Self

import psutil

from dask_rig.errors import WriteError
from dask_rig.pipeline.files import RECORDS, Folder

_NAME = f"{RECORDS}/writer.json"
_RENEW_SECONDS = 1.0
_SILENCE_SECONDS = 15.0
# Of two writers that start together, the one that wrote first sees the other's file by then.
_SETTLE_SECONDS = 0.1


def _pid_space() -> str:
    """Containers may share a host's name."""
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


def _start_of(pid: int) -> int | None:
    """In seconds since the host booted, to tell a process from a later one with its id."""
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time())
    return None


class Lease:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._own = {
            "id": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "pid_space": _pid_space(),
            "pid": os.getpid(),
            "started": _start_of(os.getpid()),
        }
        self._is_over = threading.Event()
        self._taken_by: dict[str, Any] | None = None
        self._thread = threading.Thread(target=self._renew, name="dask-rig-lease", daemon=True)

    def __enter__(self) -> Self:
        if (holder := self._live_holder()) is None:
            self._write(0)
            time.sleep(_SETTLE_SECONDS)
            holder = self._other_holder()
        if holder is not None:
            raise WriteError(
                f"process {holder['pid']} on {holder['host']} is writing to {self._folder}; wait "
                "for it, or stop it and run this again"
            )
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join(_SILENCE_SECONDS)
        with contextlib.suppress(OSError):
            if self._other_holder() is None:
                self._folder.remove([_NAME])

    def check(self) -> None:
        if (holder := self._taken_by) is not None:
            raise WriteError(
                f"process {holder['pid']} on {holder['host']} has taken over {self._folder}, since "
                "this one was silent; let that one finish"
            )

    def _other_holder(self) -> dict[str, Any] | None:
        holder: dict[str, Any] = json.loads(self._folder.read(_NAME) or b"{}")
        return holder if holder and holder["id"] != self._own["id"] else None

    def _live_holder(self) -> dict[str, Any] | None:
        first, deadline = self._other_holder(), time.monotonic() + _SILENCE_SECONDS
        if first and self._is_a_neighbour(first):
            started = _start_of(first["pid"])
            return first if started is not None and abs(started - first["started"]) <= 1 else None
        holder = first
        while holder and holder == first:
            if time.monotonic() > deadline:
                return None
            time.sleep(_SETTLE_SECONDS)
            holder = self._other_holder()
        return holder

    def _is_a_neighbour(self, holder: dict[str, Any]) -> bool:
        """Another process of this host, which shows at once whether it is alive."""
        is_here = all(holder[name] == self._own[name] for name in ("host", "pid_space"))
        return is_here and holder["pid"] != self._own["pid"]

    def _write(self, count: int) -> None:
        self._folder.write(_NAME, json.dumps({**self._own, "count": count}).encode())

    def _renew(self) -> None:
        for count in itertools.count(1):
            if self._is_over.wait(_RENEW_SECONDS):
                return
            with contextlib.suppress(Exception):  # The store may be back in a second.
                if holder := self._other_holder():
                    self._taken_by = holder
                    return
                self._write(count)
