"""The scheduler's view of the groups: their workers, their reports, and handing over."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any

from distributed.deploy.cluster import Cluster

from dask_rig import extension
from dask_rig.demand import POOLS_KEY, Demand, PoolStatus
from dask_rig.launch.drain import hand_over
from dask_rig.launch.losses import EVENT_TOPIC
from dask_rig.launch.reports import REPORTS_KEY
from dask_rig.scaling.launchers import NOTICES_TOPIC, WARNINGS_KEY, group_of, group_of_worker
from dask_rig.scaling.policy import Group
from dask_rig.scaling.waiting import ACTIVITY_KEYS
from dask_rig.scaling.workload import Work, Workload
from dask_rig.worker.messages import DRAINING_PART

_ANSWER_SECONDS = 30.0


class SchedulerView:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster: Any = cluster

    async def ask(self, operation: str, **arguments: Any) -> Any:
        """Raises OSError if there is no answer."""
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await getattr(self._cluster.scheduler_comm, operation)(**arguments)

    async def open(self) -> None:
        await self.ask("set_metadata", keys=[REPORTS_KEY], value={})
        async with asyncio.timeout(_ANSWER_SECONDS):
            can_store_results = await extension.has(self._cluster.scheduler_comm, DRAINING_PART)
        if can_store_results:
            await self.ask("rig_allow_stores", folder=self._cluster.handover_folder)

    def members(self, names: Container[str]) -> dict[str, list[str]]:
        """Each group's workers, by address."""
        found = defaultdict(list)
        for address, worker in self._cluster.scheduler_info["workers"].items():
            if group := group_of_worker(str(worker["name"]), names):
                found[group].append(address)
        return dict(found)

    def identities(self, addresses: Sequence[str]) -> list[Mapping[str, Any]]:
        return [self._cluster.scheduler_info["workers"][address] for address in addresses]

    def worker_names(self) -> set[str]:
        return {str(worker["name"]) for worker in self._cluster.scheduler_info["workers"].values()}

    async def take_reports(self, groups: Container[str]) -> dict[str, Mapping[str, Any]]:
        """Those of these groups that are new, by launcher."""
        reports = await self.ask("get_metadata", keys=[REPORTS_KEY], default={})
        fresh = {name: own for name, own in reports.items() if own and group_of(name, groups)}
        warnings = await self.ask("get_metadata", keys=[WARNINGS_KEY], default={}) if fresh else {}
        for name in fresh:
            fresh[name] = {**fresh[name], "warnings": warnings.get(name) or ()}
            with contextlib.suppress(OSError):  # It may have been cleared all the same.
                await self.ask("set_metadata", keys=[REPORTS_KEY, name], value=None)
                if name in warnings:
                    await self.ask("set_metadata", keys=[WARNINGS_KEY, name], value=None)
        return fresh

    async def notice_to(self, group: str) -> str | None:
        """The warning on which one of its launchers drained, if one did."""
        with contextlib.suppress(OSError):
            for _, event in reversed(await self.ask("events", topic=NOTICES_TOPIC)):
                if group_of(event["launcher"], [group]):
                    return str(event["notice"])
        return None

    async def busy(self, names: Container[str]) -> set[str]:
        """The groups that have tasks."""
        tasks = await self.ask("processing")
        return {name for name, own in self.members(names).items() if any(map(tasks.get, own))}

    async def workload(self, seconds: float) -> tuple[list[Demand], set[str]]:
        """What it would take to finish in that time, and the workers that should be last to go."""
        async with asyncio.timeout(_ANSWER_SECONDS):
            await extension.ensure_installed(self._cluster.scheduler_comm, Workload)
        work: Work = await self.ask("rig_workload", seconds=seconds)
        return [Demand(*each) for each in work["demands"]], set(work["busy"])

    async def idlest_first(self, groups: Mapping[str, Group]) -> list[Group]:
        """Without those that Dask would not scale away, such as a gang's."""
        owner = {at: name for name, own in self.members(groups).items() for at in own}
        ranked = [at for at in await self.ask("workers_to_close", target=0) if at in owner]
        held = {owner[at] for at in owner.keys() - set(ranked)}
        # A group ranks with its busiest worker.
        busiest_first = dict.fromkeys(owner[at] for at in reversed(ranked))
        empty = groups.keys() - owner.values()
        return [groups[name] for name in (*empty, *reversed(busiest_first)) if name not in held]

    async def hand_over(
        self, addresses: Sequence[str], timeout: float, task_timeout: float, may_store: bool
    ) -> str | None:
        """Their running tasks get `task_timeout` seconds. Returns what went wrong, if anything."""
        scheduler = self._cluster.scheduler_address
        arguments = self._cluster.security.get_connection_args("client")
        return await hand_over(
            addresses, scheduler, arguments, timeout, task_timeout, scheduler_may_store=may_store
        )

    async def show(
        self, waiting: Sequence[Mapping[str, Any]], pools: Mapping[str, PoolStatus]
    ) -> None:
        await self.ask("set_metadata", keys=ACTIVITY_KEYS, value=list(waiting))
        await self.ask("set_metadata", keys=[POOLS_KEY], value=dict(pools))

    async def log_event(self, event: Mapping[str, Any]) -> None:
        with contextlib.suppress(OSError):
            await self.ask("log_event", topic=EVENT_TOPIC, msg=dict(event))
