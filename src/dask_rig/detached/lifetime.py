"""A driver's side of its run: keeping the folder up to date, and hearing that it must stop."""

import asyncio
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING

from dask_rig.errors import LaunchError

if TYPE_CHECKING:
    from dask_rig.deploy.base import ClusterBase
    from dask_rig.runs.presence import Presence
    from dask_rig.scaling.backend import GroupStatus

_ASKING_SECONDS = 5.0
# For the ranks of gangs to save. Slurm's usual wait between SIGTERM and SIGKILL is 30 s.
GANGS_SECONDS = 25.0
# A script that ignores SIGTERM has this long, when no queue is about to kill it.
_STOPPING_SECONDS = 30


class Lifetime:
    """Make it in the main thread. Until a script runs, each of `warnings` ends the process."""

    def __init__(self, warnings: Collection[int]) -> None:
        #: None for a cluster that has no run.
        self.presence: Presence | None = None
        #: The first that came.
        self.signal: signal.Signals | None = None
        self.is_closing = False
        self._cluster: ClusterBase | None = None
        self._warnings = warnings
        for signum in warnings:
            signal.signal(signum, self._on_warning)

    def _on_warning(self, signum: int, _: object) -> None:
        self.note(signum)
        if self.is_closing:
            return
        if signal.getsignal(signal.SIGTERM) == self._on_warning or signum == signal.SIGHUP:
            sys.exit(128 + signum)
        os.kill(os.getpid(), signal.SIGTERM)  # Which the script's guard passes on.

    def note(self, signum: int) -> None:
        """What must come before the script is stopped."""
        if self.signal is not None or self.is_closing or signum not in self._warnings:
            return
        self.signal = signal.Signals(signum)
        if self.presence is not None:
            self.presence.update(signal=self.signal.name)
        if self._cluster is not None and self._cluster.status.name == "running":
            self._cluster.sync(self.stop_gangs)  # type: ignore[no-untyped-call]

    async def stop_gangs(self) -> None:
        from dask_rig.launch import notices

        assert self._cluster is not None and self._cluster.scheduler_comm is not None
        seconds = max(GANGS_SECONDS, await notices.grace_left())
        await notices.stop_gangs(self._cluster.scheduler_comm, None, seconds)

    def follow(self, cluster: "ClusterBase", jobs: Callable[[], Iterable[str]] = tuple) -> None:
        """From now on the cluster can be found, and `dask-rig cancel` stops its script."""
        self._cluster = cluster
        if (presence := self.presence) is None:
            return
        presence.publish(cluster.scheduler, cluster.security, cluster.dashboard_link)

        async def keep_informed() -> None:
            await presence.until_cancelled(jobs)
            self.stop()

        async def start() -> None:
            cluster.background.start(keep_informed())

        signal.signal(signal.SIGALRM, lambda *_: self.is_closing or sys.exit(1))
        cluster.sync(start)  # type: ignore[no-untyped-call]

    def stop(self) -> None:
        """From any thread."""
        if not self.is_closing:
            signal.alarm(int(GANGS_SECONDS) + _STOPPING_SECONDS)
            os.kill(os.getpid(), signal.SIGTERM)

    def note_end_of_script(self, status: int) -> None:
        # A queue signals every process of a job, and the script may have been the first.
        deadline = time.monotonic() + 1
        while status - 128 in self._warnings and not self.signal and time.monotonic() < deadline:
            time.sleep(0.02)
        self.is_closing = True
        if self.presence is not None and self._cluster is not None:
            self._cluster.sync(self.presence.save_status)  # type: ignore[no-untyped-call]

    def own_status(self) -> "GroupStatus | None":
        """What the queue says of this job, if it answers soon."""
        from dask_rig.detached import control

        assert self.presence is not None
        run, job_id = self.presence.run, self.presence.attempt.job_id
        with contextlib.suppress(LaunchError, ImportError, TimeoutError):
            if job_id is not None:
                asking = control.job_status(run, job_id, time.time())
                return asyncio.run(asyncio.wait_for(asking, _ASKING_SECONDS))
        return None

    def record_cause(self) -> str | None:
        """After a signal. The queue may have forgotten by the time that anyone else asks."""
        assert self.presence is not None
        seen = self.own_status()
        self.presence.update(cause=seen and seen.cause)
        return self.presence.attempt.cause
