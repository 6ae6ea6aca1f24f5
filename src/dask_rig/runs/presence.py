"""What a driver keeps in its run's folder while it lives: its address, keys and status."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
import secrets
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from distributed import Scheduler, Security

from dask_rig.errors import RunError
from dask_rig.monitor.observer import status_in
from dask_rig.network import keys, secret_paths
from dask_rig.runs import folder
from dask_rig.runs.folder import Run
from dask_rig.runs.records import Attempt, Description

logger = logging.getLogger("dask_rig")

KEYS, STATUS, REPORTS = "private/keys", "status", "reports"
_WRITE_TOPIC = "dask-rig-write"
_BEAT_SECONDS = 5.0
_KEPT_SECONDS = 30 * 86400.0


class Presence:
    def __init__(self, run: Run, number: int, job_id: str | None) -> None:
        self.run, now = run, time.time()
        self._lock = threading.RLock()
        self._scheduler: Scheduler | None = None
        self._reports: dict[str, Any] = (run.read(REPORTS) or {}).get("writes", {})
        place: dict[str, Any] = {"host": socket.gethostname(), "pid": os.getpid()}
        self.attempt = Attempt(
            number=number, job_id=job_id, started=now, seen=now, pid_space=pid_space(), **place
        )
        run.save_attempt(self.attempt)
        self._keys = secret_paths.Watched(run.path / f"{KEYS}.json")

    def remove_keys(self) -> None:
        self._keys.remove()

    @property
    def is_open(self) -> bool:
        return self._keys.remove.alive

    async def close(self) -> None:
        """For a cluster object, which has no script whose end would be the run's."""
        if self.is_open:
            self.remove_keys()
            await self.save_status()
            with contextlib.suppress(OSError, RunError):
                self.run.conclude("finished", "the cluster was closed")
            self.run.remove_keys()

    def update(self, **fields: Any) -> None:
        """A full or absent disk must not end the work."""
        with self._lock, contextlib.suppress(OSError):
            self.attempt = dataclasses.replace(self.attempt, seen=time.time(), **fields)
            self.run.save_attempt(self.attempt)

    def publish(self, scheduler: Scheduler, security: Security, dashboard: str | None) -> None:
        self._scheduler = scheduler
        with contextlib.suppress(OSError):
            self.run.write(KEYS, keys.as_text(security, "client"))
        self.update(address=scheduler.contact_address or scheduler.address, dashboard=dashboard)

    async def until_cancelled(self, worker_jobs: Callable[[], Iterable[str]] = tuple) -> None:
        """Keeps the folder up to date. It returns when another process has ended the run."""
        while True:
            jobs = list(dict.fromkeys([*self.attempt.worker_jobs, *worker_jobs()]))
            await _in_a_thread(self.update, worker_jobs=jobs)
            await self.save_status()
            with contextlib.suppress(RunError):
                if await _in_a_thread(self.run.outcome):
                    return
            await asyncio.sleep(_BEAT_SECONDS)

    async def save_status(self) -> None:
        """For afterwards, and for hosts that cannot reach the scheduler."""
        if self._scheduler is None:
            return
        events = self._scheduler.get_events(_WRITE_TOPIC)
        reports = self._reports | {str(report["path"]): report for _, report in events}
        status = status_in(self._scheduler)
        with contextlib.suppress(OSError, RunError):
            # Once the run has ended its jobs are cancelled, which would show as faults.
            if not await _in_a_thread(self.run.outcome):
                await _in_a_thread(self.run.write, STATUS, {"status": status})
            if reports != self._reports:
                await _in_a_thread(self.run.write, REPORTS, {"writes": reports})
                self._reports = reports


async def _in_a_thread(work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A shared disk may be slow. But a cluster is also closed at exit, when pools refuse work."""
    call = functools.partial(work, *args, **kwargs)
    try:
        result = asyncio.get_running_loop().run_in_executor(None, call)
    except RuntimeError:
        return call()
    return await result


def pid_space() -> str:
    """Containers may share a host's name, and not its process ids."""
    return os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]


def announce(name: str | None, job_id: str | None = None, **described: Any) -> Presence | None:
    """For a cluster that was not submitted. It runs all the same if it cannot be announced."""
    described.setdefault("command", sys.argv)
    name = name or folder.name_from(Path(*described["command"][:1]).stem)
    try:
        _forget_old_announcements()
        description = Description(
            name=name, created=time.time(), directory=os.getcwd(), **described
        )
        run = Run.create(description, f"{folder.name_from(name)}-{secrets.token_hex(3)}")
        return Presence(run, 1, job_id)
    except OSError as error:
        logger.warning(
            "`dask-rig list` will not show this cluster (%s); set %s to a shared folder",
            error,
            folder.ROOT_VARIABLE,
        )
        return None


def _forget_old_announcements() -> None:
    """They hold nothing of the user's, unlike a submitted run."""
    for path in folder.root().glob("*-??????"):
        with contextlib.suppress(OSError, RunError):
            if path.stat().st_mtime < time.time() - _KEPT_SECONDS and not Run(path).is_submitted:
                shutil.rmtree(path)
