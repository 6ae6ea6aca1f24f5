"""Workers that leave in good order: which go together, and what happens afterwards."""

import asyncio
import functools
import logging
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from distributed.comm.addressing import parse_address, parse_host_port, unparse_host_port

from dask_rig.background import unless
from dask_rig.launch.drain import SchedulerUnreachable, hand_over
from dask_rig.launch.draining_part import install_from_launcher
from dask_rig.launch.handover_store import HandoverStore, default_folder
from dask_rig.launch.nanny import RigNanny, Supervisor
from dask_rig.launch.notices import grace_left
from dask_rig.launch.worker_process import EXIT_MARGIN_SECONDS, WorkerProcess
from dask_rig.worker.messages import Drain

# Workers due this close together leave together, rather than pass data among themselves.
_TOGETHER_SECONDS = 1.0
# A service manager signals every process; let the launcher's own signal arrive first.
_SIGNAL_SECONDS = 0.2
# On a broken context tasks end at once, or have no use for it and can start again.
_FAILING_SECONDS = 2.0
_DISMISSAL_SECONDS = 1.0
_LAUNCHER_LEAVES = "drain"
# The part of a drain that is kept for the workers to close in.
_CLOSING_SHARE, _MOST_CLOSING_SECONDS = 0.2, 3.0


@dataclass(frozen=True)
class _Scheduled:
    due: float
    reason: str
    restart: bool
    timer: asyncio.TimerHandle


class Retirements:
    def __init__(self, launcher: Supervisor, timeout: float) -> None:
        self._launcher = launcher
        self._timeout = timeout
        self._scheduled: dict[RigNanny, _Scheduled] = {}
        self._draining: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()
        self._stores: list[HandoverStore] = []

    def schedule(self, nanny: RigNanny, due: float, reason: str, restart: bool) -> None:
        """Drain this nanny's present worker at that time."""
        if nanny.process in self._draining:
            return
        self.forget(nanny)
        delay = max(_SIGNAL_SECONDS, due - time.monotonic())
        timer = asyncio.get_running_loop().call_later(delay, self._retire_due)
        self._scheduled[nanny] = _Scheduled(due, reason, restart, timer)

    def forget(self, nanny: RigNanny) -> None:
        if scheduled := self._scheduled.pop(nanny, None):
            scheduled.timer.cancel()

    def evacuate(self, nanny: RigNanny) -> None:
        """Save what can be saved from a worker whose CUDA context is broken."""
        if nanny.process not in self._draining:
            self.forget(nanny)
            patience = min(self._timeout / 2, _FAILING_SECONDS)
            self._launcher.background.start(self._drain([nanny], "broken-context", patience))

    async def leave(self, nannies: Sequence[RigNanny], reason: str, finish_tasks: bool) -> None:
        """Drain these workers, and close their nannies."""
        for nanny in nannies:
            self.forget(nanny)
            nanny.forbid_restart(reason)
        await self._drain(nannies, reason, self._timeout / 2 * finish_tasks)
        await asyncio.gather(*(nanny.close_once_settled(reason) for nanny in nannies))

    def _retire_due(self) -> None:
        horizon = time.monotonic() + _TOGETHER_SECONDS
        group = {n: a for n, a in self._scheduled.items() if a.due <= horizon}
        for nanny, scheduled in group.items():
            self.forget(nanny)
            if not scheduled.restart:
                nanny.forbid_restart(scheduled.reason)
            text = f"draining worker {nanny.name}: {scheduled.reason}"
            self._launcher.report("worker-draining", text, logging.INFO, worker=nanny.name)
        self._launcher.background.start(
            self._drain(list(group), "worker-drained", self._timeout / 2)
        )

    async def close(self) -> None:
        await asyncio.gather(*(store.close() for store in self._stores))

    async def _drain(self, nannies: Sequence[RigNanny], reason: str, patience: float) -> None:
        processes = [nanny.process for nanny in nannies if nanny.process is not None]
        running = [process for process in processes if process.is_running]
        self._draining.update(running)
        # One that is still starting holds nothing, and must not become a destination.
        await asyncio.gather(*(p.kill(0) for p in processes if p not in running))
        self._stores = [store for store in self._stores if not store.closed.is_set()]
        stays = self._launcher.expects_workers
        stores = self._stores if reason == _LAUNCHER_LEAVES else []
        addresses = [*(str(p.worker_address) for p in running), *(d.address for d in stores)]
        if not addresses:
            return
        deadline = time.monotonic() + self._timeout
        for process in running:
            process.tell(Drain())
        where = nannies[0].scheduler_addr, nannies[0].connection_args
        open_store = functools.partial(self._open_store, nannies[0]) if stays else None
        moving = self._timeout - min(_MOST_CLOSING_SECONDS, self._timeout * _CLOSING_SHARE)
        grace = await grace_left() - _MOST_CLOSING_SECONDS
        deadline = max(deadline, time.monotonic() + grace + _MOST_CLOSING_SECONDS)
        handing_over = hand_over(addresses, *where, moving, patience, open_store, grace=grace)
        self._launcher.background.start(install_from_launcher(*where, is_draining=True))
        # A scheduler that closes ends its workers, and then there is nothing to wait for.
        endings = [*(p.ended for p in running), *(store.closed for store in stores)]
        trouble = await unless(_all_set(endings), handing_over)
        if isinstance(trouble, SchedulerUnreachable) and running:
            # If it sent them away before it went, their results were no longer wanted.
            word = asyncio.sleep(_DISMISSAL_SECONDS, trouble)
            trouble = await unless(_all_set([p.dismissed for p in running]), word)
        if trouble:
            names = ", ".join(str(nanny.name) for nanny in nannies if nanny.process in running)
            text = f"results held only by {names} may be lost: {trouble}"
            self._launcher.report("drain-incomplete", text)
        closing = min(_MOST_CLOSING_SECONDS, (deadline - time.monotonic()) / 2)
        exiting = max(0, deadline - time.monotonic() - EXIT_MARGIN_SECONDS)
        await asyncio.gather(*(process.kill(closing, reason, exiting) for process in running))

    async def _open_store(self, nanny: RigNanny, sources: Sequence[str]) -> str:
        """It listens where the workers do."""
        options = nanny.slot.options
        scheme, location = parse_address(nanny.address if options.nanny else sources[0])
        host = f"{scheme}://{unparse_host_port(parse_host_port(location)[0])}"
        folder = default_folder(options.local_directory)
        store = HandoverStore(nanny.scheduler_addr, nanny.connection_args, folder)
        await store.open(sources, host, self._launcher.security, "worker")
        self._stores.append(store)
        return store.address


async def _all_set(events: Sequence[asyncio.Event]) -> None:
    for event in events:
        await event.wait()
