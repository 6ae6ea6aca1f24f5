"""Giving gangs notice that their workers are leaving, and the time to save."""

import asyncio
import contextlib
import os
import subprocess
import time
from collections.abc import Collection

from dask_rig import extension
from dask_rig._upstream.distributed import SchedulerRpc

#: The name of the scheduler extension's part for gangs.
GANGS_PART = "dask-rig-gangs"
# Kept from the ranks' time, to fetch the stacks of those that are late, and to end them.
_ENDING_SHARE, _MOST_ENDING_SECONDS = 0.2, 2.0
_SQUEUE_SECONDS = 2.0


async def stop_gangs(
    scheduler: SchedulerRpc, addresses: Collection[str] | None, seconds: float
) -> bool:
    """Wait that long at most, until no rank runs on these workers. None is all the workers.

    Returns whether a gang has stopped for that.
    """
    grace = seconds - min(_MOST_ENDING_SECONDS, seconds * _ENDING_SHARE)
    with contextlib.suppress(OSError):  # Which includes running out of time.
        async with asyncio.timeout(seconds):
            if await extension.has(scheduler, GANGS_PART):
                workers = None if addresses is None else list(addresses)
                return bool(await scheduler.rig_stop_gangs(workers=workers, seconds=grace))
    return False


async def grace_left() -> float:
    return await asyncio.to_thread(ask_for_grace)


def ask_for_grace() -> float:
    """The seconds until Slurm ends this job, if it has pre-empted it. Otherwise 0."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return 0.0
    # Where Slurm cannot be asked, as in a container, `drain_timeout` is all that is known.
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        answer = subprocess.run(
            ["squeue", "--noheader", f"--jobs={job}", "--Format=PreemptTime,EndTime"],
            env={**os.environ, "SLURM_TIME_FORMAT": "%s"},
            capture_output=True,
            check=False,
            timeout=_SQUEUE_SECONDS,
        )
        _, ends_at = map(int, answer.stdout.split())  # The first is a word, until a pre-emption.
        return max(0.0, ends_at - time.time())
    return 0.0
