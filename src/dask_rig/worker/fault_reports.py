"""Telling all GPU workers which tasks may have broken a CUDA context, since any may run them."""

import asyncio
import contextlib
from collections.abc import Collection

from distributed import Worker

from dask_rig import extension
from dask_rig._upstream.distributed import SchedulerRpc
from dask_rig.worker.fault_attribution import FaultTracker
from dask_rig.worker.messages import DRAINING_PART

_METADATA_KEY = "dask-rig-faults"
SHARING_SECONDS = 2.0


def follow(worker: Worker, faults: FaultTracker) -> None:
    async def catch_up(_: Worker) -> int:
        faults.learn(await worker.scheduler.get_metadata(keys=[_METADATA_KEY], default={}))
        return len(faults.counts)

    worker.handlers["rig_faults"] = faults.learn
    # These are gathered just before the worker joins, and so before its first task.
    worker.startup_information["rig_faults"] = catch_up


async def share(worker: Worker, faults: FaultTracker, counts: dict[str, int]) -> Collection[str]:
    """Returns this worker's tasks that could run on another. Only our own schedulers say."""
    scheduler: SchedulerRpc = worker.scheduler
    movable: Collection[str] = ()
    with contextlib.suppress(OSError, RuntimeError):  # The second, if it is closing anyway.
        async with asyncio.timeout(SHARING_SECONDS):
            if await extension.has(scheduler, DRAINING_PART):
                movable = await scheduler.rig_movable_tasks(worker=worker.contact_address)
            await scheduler.set_metadata(keys=[_METADATA_KEY], value=dict(faults.counts))
            workers = (await scheduler.identity(n_workers=-1))["workers"]
            others = [at for at, info in workers.items() if "rig_faults" in info]
            others = [at for at in others if at != worker.contact_address]
            message = {"op": "rig_faults", "counts": counts}
            await scheduler.broadcast(msg=message, workers=others, on_error="ignore")
    return movable
