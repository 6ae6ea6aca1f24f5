"""A worker may be told to close by its scheduler, its launcher and a heartbeat, all at once."""

import asyncio
import logging

from distributed import Scheduler, Status, WorkerPlugin
from support.workers import LOOPBACK, OurWorker


class HoldsUpClosing(WorkerPlugin):
    def __init__(self):
        self.has_begun, self.may_end = asyncio.Event(), asyncio.Event()

    async def teardown(self, worker):
        self.has_begun.set()
        await self.may_end.wait()


async def close_three_times():
    hold = HoldsUpClosing()
    async with (
        Scheduler(**LOOPBACK) as scheduler,
        OurWorker(scheduler.address, plugins=[hold], **LOOPBACK) as worker,
    ):
        first = asyncio.create_task(worker.close(reason="first"))
        await hold.has_begun.wait()
        cancelled, waiting = (asyncio.create_task(worker.close()) for _ in range(2))
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        assert not waiting.done()
        hold.may_end.set()
        await waiting
        assert (worker.status, worker.reason_for_closing) == (Status.closed, "first")
        await first


def test_a_later_close_waits_for_the_first_and_may_be_cancelled_quietly(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)
    asyncio.run(asyncio.wait_for(close_three_times(), 60))
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
