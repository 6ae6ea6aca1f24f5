"""Sharing the suspects of broken contexts, since any GPU worker may be the next to run them."""

import asyncio
import contextlib
from collections.abc import Collection
from typing import Any

from distributed import Worker

from dask_rig.worker.fault_attribution import FaultTracker
from dask_rig.worker.messages import SAFEKEEPING_KEY

_METADATA_KEY = "dask-rig-suspects"
SHARING_SECONDS = 2.0


def follow(worker: Worker, faults: FaultTracker) -> None:
    async def catch_up(_: Worker) -> int:
        faults.learn(await worker.scheduler.get_metadata(keys=[_METADATA_KEY], default={}))
        return len(faults.suspects)

    worker.handlers["rig_suspects"] = faults.learn
    # These are gathered just before the worker joins, and so before its first task.
    worker.startup_information["rig_suspects"] = catch_up


async def share(worker: Worker, faults: FaultTracker, counts: dict[str, int]) -> Collection[str]:
    """Returns this worker's tasks that could run on another. Only our own schedulers say."""
    scheduler: Any = worker.scheduler
    movable: Collection[str] = ()
    with contextlib.suppress(OSError, RuntimeError):  # The second, if it is closing anyway.
        async with asyncio.timeout(SHARING_SECONDS):
            if await scheduler.get_metadata(keys=[SAFEKEEPING_KEY], default=False):
                movable = await scheduler.rig_movable_tasks(worker=worker.contact_address)
            await scheduler.set_metadata(keys=[_METADATA_KEY], value=dict(faults.suspects))
            workers = (await scheduler.identity(n_workers=-1))["workers"]
            others = [at for at, info in workers.items() if "rig_suspects" in info]
            others = [at for at in others if at != worker.contact_address]
            message = {"op": "rig_suspects", "counts": counts}
            await scheduler.broadcast(msg=message, workers=others, on_error="ignore")
    return movable
