"""A host's workers as the whole of a process, until they end or a signal comes."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Awaitable

from dask_rig.background import Background
from dask_rig.deploy.host import RigWorker
from dask_rig.launch.reports import report_ready

logger = logging.getLogger("dask_rig")

_INTERRUPT_SECONDS = 2.0
_REPORT_ATTEMPTS = 3


def serve(workers: RigWorker, managed: bool) -> None:
    """If `managed`, one of our cluster classes is waiting to hear that they have joined."""
    from distributed.config import get_loop_factory

    with asyncio.Runner(loop_factory=get_loop_factory()) as runner:
        runner.run(_serve(workers, managed))


async def _serve(workers: RigWorker, managed: bool) -> None:
    reporting = Background("telling the cluster that its workers have joined")
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, signals.put_nowait, signum)

    async def until_signal(work: Awaitable[None]) -> signal.Signals | None:
        working, signalled = asyncio.ensure_future(work), asyncio.ensure_future(signals.get())
        await asyncio.wait([working, signalled], return_when=asyncio.FIRST_COMPLETED)
        if signalled.done():
            working.cancel()
            await asyncio.gather(working, return_exceptions=True)
            return signalled.result()
        signalled.cancel()
        working.result()
        return None

    async def work() -> None:
        await workers
        logger.info("all workers have joined %s", workers.scheduler_address)
        if managed:  # Not awaited, or a scheduler that has died would keep the job alive.
            reporting.start(_report_joined(workers))
        await workers.finished()

    try:
        first = await until_signal(work())
        if first == signal.SIGTERM:
            logger.info("got SIGTERM: handing results to other workers; signal again to stop now")
            await until_signal(workers.drain())
        elif first == signal.SIGINT:
            logger.info("interrupted: stopping the workers")
            await until_signal(workers.close(_INTERRUPT_SECONDS))
    finally:
        reporting.cancel()
        await workers.close(0)


async def _report_joined(workers: RigWorker) -> None:
    """Without this the cluster would end us for not having joined."""
    address, name = str(workers.scheduler_address), workers.options.name
    for _ in range(_REPORT_ATTEMPTS):
        with contextlib.suppress(OSError):
            return await report_ready(address, workers.security, name, workers.slots)
