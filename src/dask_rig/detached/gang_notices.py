"""Giving a script's gangs notice before the script's own job ends."""

import asyncio
import contextlib
import importlib
import os
import signal
import time
from typing import TYPE_CHECKING

from dask_rig.deploy.queue_warnings import watch_steps
from dask_rig.detached.lifetime import GANGS_SECONDS, Lifetime
from dask_rig.launch.notices import GANGS_PART
from dask_rig.runs.presence import Presence

if TYPE_CHECKING:
    from dask_rig.deploy.base import ClusterBase

_POLL_SECONDS = 0.5


async def before_walltime(lifetime: Lifetime, presence: Presence) -> None:
    """The queue's own signal comes too late, since it ends the script, and so its gangs."""
    while (deadline := presence.attempt.deadline) is not None:
        await asyncio.sleep(deadline - time.time() - GANGS_SECONDS)
        seen = await asyncio.to_thread(lifetime.own_status)
        if not (seen and seen.seconds_left and seen.seconds_left > 2 * GANGS_SECONDS):
            return await lifetime.stop_gangs()
        presence.update(deadline=time.time() + seen.seconds_left)  # It has been extended.


async def at_pre_emption() -> None:
    await watch_steps([signal.SIGTERM], lambda warning: os.kill(os.getpid(), warning))


def watch_users_job(cluster: "ClusterBase", lifetime: Lifetime, presence: Presence) -> None:
    """For `dask-rig run`, from its first gang on. Other scripts run until the queue ends them."""
    with contextlib.suppress(ImportError):  # Which only the main thread can do.
        importlib.import_module("dask_rig.jobqueue")

    async def watch() -> None:
        while GANGS_PART not in cluster.scheduler.plugins:
            await asyncio.sleep(_POLL_SECONDS)
        seen = await asyncio.to_thread(lifetime.own_status)
        if seen and seen.seconds_left:
            presence.update(deadline=time.time() + seen.seconds_left)
        await asyncio.gather(before_walltime(lifetime, presence), at_pre_emption())

    async def start() -> None:
        cluster.background.start(watch())

    cluster.sync(start)  # type: ignore[no-untyped-call]
