"""What a scheduler with `--preload dask_rig.kubernetes` answers Dask's operator."""

import asyncio

from distributed import Client, Scheduler
from support.workers import LOOPBACK, OurWorker

from dask_rig import extension

BUSY, IDLE = "c-default-worker-0123456789", "c-default-worker-abcdefabcd"


class WantsFive(extension.Part):
    name = "wants-five"

    def workers_wanted(self, seconds):
        return 5


async def ask_as_the_operator_does():
    async with (
        Scheduler(preload=["dask_rig.kubernetes"], **LOOPBACK) as scheduler,
        OurWorker(scheduler.address, name=f"{BUSY}-0", **LOOPBACK),
        OurWorker(scheduler.address, name=f"{BUSY}-1", **LOOPBACK),
        OurWorker(scheduler.address, name=IDLE, **LOOPBACK) as idle,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        held = await client.scatter(b"result", workers=[f"{BUSY}-1"])
        asked = client.scheduler
        assert list(await asked.workers_to_close(n=2, attribute="name")) == [IDLE, BUSY]
        assert set(await asked.workers_to_close(n=1)) < scheduler.workers.keys()
        extension.install(scheduler, WantsFive)
        assert await asked.adaptive_target() == 3
        assert await asked.adaptive_target(target_duration="5s") == 5
        assert list((await asked.retire_workers(names=[BUSY])).values()) == [{"name": BUSY}]
        assert idle.data[held.key] == b"result"


def test_the_operator_is_answered_in_pods_and_others_in_workers():
    asyncio.run(asyncio.wait_for(ask_as_the_operator_does(), 120))
