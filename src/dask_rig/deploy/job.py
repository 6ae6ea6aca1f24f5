"""One node's workers in a job that one of our cluster classes submitted."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import re
import signal
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from dask_rig.deploy import queue_warnings
from dask_rig.deploy.host import RigWorker
from dask_rig.machine import limits, probe
from dask_rig.planning.records import counted
from dask_rig.planning.shares import readable
from dask_rig.scaling.launchers import NOTICES_TOPIC, WARNINGS_KEY

logger = logging.getLogger("dask_rig")

# Queues round to their own units, and count in thousands or in 1,024s.
_ROUNDING = 0.97


class JobWorkers(RigWorker):
    """They drain on the queue's warnings, and tell the submitting host what the job lacks."""

    def __init__(
        self,
        scheduler: str | None,
        nodes: int,
        warnings: Collection[signal.Signals],
        options: Mapping[str, Any],
    ) -> None:
        self._nodes, self._warnings = nodes, {signal.SIGTERM, *warnings}
        self._draining: asyncio.Future[None] | None = None
        queue_warnings.keep_from_children(warnings)
        self._found = probe()
        # A queue's variables may count slots, or threads per rank, and they confine nobody.
        enforced = {who: n for who, n in self._found.cpu_limits.items() if who == "cgroup"}
        self._granted = dataclasses.replace(self._found, cpu_limits=enforced)
        super().__init__(scheduler, asynchronous=True, **options)

    async def _launch(self) -> None:
        for signum in self._warnings:
            asyncio.get_running_loop().add_signal_handler(signum, self._drain_on, signum)
        self._launcher.background.start(queue_warnings.watch_steps(self._warnings, self._drain_on))
        await super()._launch()
        if differences := list(self._differences()):
            await self._send(
                "set_metadata", keys=[WARNINGS_KEY, self.options.name], value=differences
            )

    def _drain_on(self, warning: signal.Signals) -> None:
        """Queues repeat themselves, in one signal after another, so a second changes nothing."""
        if self._draining is None:
            logger.info("got %s: handing results to other workers", warning.name)
            notice = {"launcher": self.options.name, "notice": warning.name}
            telling = self._send("log_event", topic=NOTICES_TOPIC, msg=notice)
            self._launcher.background.start(telling)
            self._draining = asyncio.ensure_future(self._drain())

    async def _finished(self) -> None:
        await super()._finished()
        if self._draining is not None:
            await self._draining

    def _differences(self) -> Iterator[str]:
        options, machine = self.options, self.machine
        cores, memory = options.total_cores or 0, options.total_memory
        if machine.cores < cores:
            yield f"cores={cores} is lowered to {machine.cores}, all that its processes may use"
        elif (slots := self._found.cpu_limits.get("SGE", cores)) < cores:
            yield (
                f"it uses cores={cores}, but Grid Engine reserved {counted(int(slots), 'slot')}; "
                f"ask for them with a directive such as '-pe smp {cores}'"
            )
        if isinstance(memory, int) and machine.usable_memory < memory * _ROUNDING:
            left = machine.usable_memory
            who = next((who for who, n in machine.memory_limits.items() if n == left), "its node")
            yield f"memory={readable(memory)} is lowered to {readable(left)} by {who}"
        if (booked := limits.booked_nodes(os.environ)) > self._nodes:
            yield (
                f"it has {booked} nodes, and workers on {self._nodes}; give nodes_per_job, or "
                "keep it to one node in its directives"
            )
        if unset := re.search(r"/\$\{?(\w+)", options.local_directory or ""):
            yield f"local_directory names {unset[1]}, which is not set; export it in the job"
        yield from self.rig_plan.warnings

    async def _send(self, operation: str, **message: Any) -> None:
        from distributed import rpc

        with contextlib.suppress(OSError):  # A cluster that has closed has removed its keys too.
            arguments = self.security.get_connection_args("worker")
            async with rpc(self.scheduler_address, connection_args=arguments) as scheduler:
                await getattr(scheduler, operation)(**message)
