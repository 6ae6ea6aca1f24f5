"""On the scheduler's VM: the scheduler, which supplies the workers' VMs and notices disuse."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dask.utils import format_time
from distributed import Scheduler, Security

from dask_rig import extension
from dask_rig._upstream import cloudprovider
from dask_rig.background import Background
from dask_rig.cloud import delivery
from dask_rig.deploy.scheduler import extend

logger = logging.getLogger("dask_rig")


class WorkerBundles(extension.Part):
    """Sends each worker's VM its bundle, since the client may be unable to reach it."""

    name = "dask-rig-worker-bundles"

    def __init__(self, scheduler: Scheduler, by_pool: Mapping[str, delivery.Sender]) -> None:
        super().__init__(scheduler)
        self._senders = by_pool
        self._background = Background("sending a VM its bundle")

    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {"rig_send_bundle": self._send}

    def _send(self, host: str, port: int, pool: str, timeout: float) -> None:
        async def send() -> None:
            # The client finds out for itself that a VM has not joined.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._senders[pool].send(host, port)

        self._background.start(send())


class UnusedShutdown(extension.Part):
    """Closes a scheduler that has no client and no work, so that every VM ends itself."""

    name = "dask-rig-unused-shutdown"
    tick_seconds = 1.0

    def __init__(self, scheduler: Scheduler, timeout: float) -> None:
        super().__init__(scheduler)
        self._timeout, self._used_at, self._progress = timeout, time.monotonic(), -1
        self._closing: asyncio.Task[None] | None = None

    def handlers(self) -> dict[str, Callable[..., Any]]:
        # The cluster's object counts as a client.
        return {"rig_keep_alive": self._note_use}

    def _note_use(self) -> None:
        self._used_at = time.monotonic()

    def tick(self) -> None:
        scheduler = self.scheduler
        # Tasks that only wait are not work: nobody is left to bring them workers.
        before, self._progress = self._progress, cloudprovider.task_progress(scheduler)
        is_busy = self._progress != before or any(w.processing for w in scheduler.workers.values())
        if is_busy or cloudprovider.has_outside_client(scheduler):
            self._note_use()
        elif time.monotonic() - self._used_at > self._timeout and self._closing is None:
            text = "no client and no work for %s (abandon_timeout); closing"
            logger.warning(text, format_time(self._timeout))
            self._closing = asyncio.create_task(scheduler.close(reason="abandoned"))


def main(folder: Path, settings: dict[str, Any]) -> None:
    async def serve() -> None:
        scheduler = Scheduler(security=Security(**settings["security"]), **settings["scheduler"])
        extend(scheduler)
        senders = {
            pool: delivery.Sender(
                settings["sender_keys"], (folder / f"worker-{n}.zip").read_bytes()
            )
            for n, pool in enumerate(settings["pools"])
        }
        extension.install(scheduler, WorkerBundles, senders)
        if settings["abandon_timeout"]:
            extension.install(scheduler, UnusedShutdown, settings["abandon_timeout"])
        async with scheduler:
            await scheduler.finished()

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve())
