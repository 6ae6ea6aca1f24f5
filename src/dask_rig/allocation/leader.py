"""The first task's part: the scheduler, and the rendezvous at which tasks are assigned workers."""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dask.utils import format_time
from distributed import Scheduler, Status, connect
from distributed.comm.core import Comm

from dask_rig import extension
from dask_rig.allocation import member
from dask_rig.allocation.grants import Offer, assign
from dask_rig.allocation.tasks import Task
from dask_rig.deploy import scheduler
from dask_rig.deploy.scheduler_cluster import SchedulerCluster
from dask_rig.errors import LaunchError, OptionError
from dask_rig.launch.transport import prepare_transport
from dask_rig.network import keys, secret_paths
from dask_rig.options import Options
from dask_rig.planning.records import counted
from dask_rig.project import sharing

logger = logging.getLogger("dask_rig")

_LEAVING_SECONDS = 15.0


class _Rendezvous(extension.Part):
    """Hands each task's connection to the cluster."""

    name = "dask-rig-allocation"

    def __init__(self, scheduler: Scheduler, admit: Callable[..., Any]) -> None:
        super().__init__(scheduler)
        self._admit = admit

    def handlers(self) -> Mapping[str, Callable[..., Any]]:
        return {member.OPERATION: self._admit}


class AllocationCluster(SchedulerCluster):
    """It has started once every task's workers have joined."""

    def __init__(
        self,
        task: Task,
        folder: Path,
        options: Options,
        given: Mapping[str, Any],
        dashboard: Mapping[str, Any],
    ) -> None:
        self._task, self._options, self._given = task, options, given
        self._rendezvous_file = member.rendezvous_file(folder, task)
        self._tasks: dict[int, tuple[str, Comm]] = {}
        self._all_present, self._is_over = asyncio.Event(), asyncio.Event()
        self._own_part: asyncio.Future[None] | None = None
        self._watched: secret_paths.Watched | None = None
        security = keys.security_across_hosts(options)
        is_local = task.is_on_only_node and not options.interface
        host = options.host or (scheduler.LOOPBACK if is_local else None)
        settings = scheduler.reachable_settings({**dashboard, "host": host}, options, security)
        self._dashboard_address = settings["dashboard_address"]
        prepare_transport(options)
        super().__init__(
            make_scheduler=lambda: scheduler.make_scheduler(**settings),
            security=security,
            silence_logs=options.silence_logs or False,
        )

    async def after_start(self) -> None:
        extension.install(self.scheduler, _Rendezvous, self._admit)
        assert self.scheduler_comm is not None
        await sharing.share(self.scheduler_comm)
        self._write_rendezvous_file()
        address, security = self.scheduler.address, self.security
        comm = await connect(address, **security.get_connection_args("worker"))
        self._own_part = self.background.start(
            member.join(comm, self._task, address, security, self._options, self._given)
        )
        await self._wait_for_all()
        self._remove_rendezvous_file()
        offers = [Offer(*offer) for offer in await self._from_each("offer")]
        for rank, grant in enumerate(assign(offers)):
            with contextlib.suppress(OSError):  # Reading will find that out.
                await self._tasks[rank][1].write({"grant": grant and tuple(grant)})
        workers = counted(sum(await self._from_each("workers")), "worker")
        nodes = counted(len({offer.node for offer in offers}), "node")
        logger.info("%s on %s, from %d tasks", workers, nodes, len(offers))

    def _remove_rendezvous_file(self) -> None:
        if self._watched is not None:
            self._watched.remove()

    def _write_rendezvous_file(self) -> None:
        rendezvous = {"address": self.scheduler.address, "security": keys.as_text(self.security)}
        try:
            self._watched = secret_paths.Watched(self._rendezvous_file)
            self._rendezvous_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._rendezvous_file.unlink(missing_ok=True)
            descriptor = os.open(self._rendezvous_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with open(descriptor, "w") as file:
                json.dump(rendezvous, file)
        except OSError as error:
            raise OptionError(
                f"cannot write {self._rendezvous_file}: {error.strerror}; give a "
                "--shared-directory that you can write to"
            ) from None

    async def _admit(self, comm: Comm, rank: int, node: str) -> Status:
        """The connection is ours until the end: a task whose connection closes leaves."""
        self._tasks[rank] = node, comm
        if len(self._tasks) == self._task.size:
            self._all_present.set()
        await self._is_over.wait()
        await comm.close()
        return Status.dont_reply

    async def _wait_for_all(self) -> None:
        limit = member.rendezvous_seconds(self._options)
        try:
            await asyncio.wait_for(self._all_present.wait(), limit)
        except TimeoutError:
            absent = [rank for rank in range(self._task.size) if rank not in self._tasks]
            raise LaunchError(
                f"{len(absent)} of {self._task.size} tasks, such as task {absent[0]}, did not "
                f"appear within {format_time(limit)}; see their errors, raise --death-timeout, or "
                "give --alone if only this task runs dask-rig"
            ) from None

    async def _from_each(self, what: str) -> list[Any]:
        async def from_one(rank: int) -> Any:
            node, comm = self._tasks[rank]
            try:
                message = await comm.read()
            except OSError:
                message = {"error": "it ended before its workers had started"}
            if "error" in message:
                raise LaunchError(f"task {rank} on {node}: {message['error']}")
            return message[what]

        reads = [asyncio.ensure_future(from_one(rank)) for rank in range(self._task.size)]
        try:
            # Each task limits its own workers' start; this is for one that has frozen.
            limit = self._options.start_timeout + member.rendezvous_seconds(self._options)
            return await asyncio.wait_for(asyncio.gather(*reads), limit)
        except TimeoutError:
            raise LaunchError(f"a task did not answer within {format_time(limit)}") from None
        finally:
            for read in reads:
                read.cancel()

    async def before_close(self) -> None:
        self._remove_rendezvous_file()
        if self._is_over.is_set():
            return
        for _, comm in self._tasks.values():
            with contextlib.suppress(OSError):
                await comm.write({"end": True})
        # Their workers go before the scheduler does, or they would report having lost it.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LEAVING_SECONDS):
                if self._own_part is not None:
                    await asyncio.wait([self._own_part])
                while self.scheduler and self.scheduler.workers:
                    await asyncio.sleep(0.02)
        self._is_over.set()
