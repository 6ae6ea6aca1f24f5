"""A pool: a fleet of groups that are alike, with its limits and what its workers offer."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dask_rig.demand import PoolStatus
from dask_rig.options import Options
from dask_rig.options.resolve import with_overrides
from dask_rig.planning import Slot
from dask_rig.scaling import launchers
from dask_rig.scaling.backend import Backend
from dask_rig.scaling.division import WorkerKind
from dask_rig.scaling.fleet import Fleet
from dask_rig.scaling.policy import Group, ScalingTarget
from dask_rig.scaling.scheduler_view import SchedulerView

#: The name of the only pool of a cluster that was given none.
UNNAMED = ""
# Of a worker that has no limit, and of workers in a group that has not been seen.
_ANY_MEMORY, _ANY_NUMBER = 2.0**50, 10**6
# How often the scheduler is told of changes, and how often even if there are none.
_TELL_SECONDS, _RETELL_SECONDS = 0.25, 5.0


class Limits(NamedTuple):
    least: ScalingTarget = ScalingTarget()
    most: ScalingTarget = ScalingTarget()


@dataclass(eq=False)
class Pool:
    name: str
    fleet: Fleet
    backend: Backend
    options: Options
    #: In groups. `adapt` keeps within them, and `scale` below the upper one.
    limits: Limits = field(default_factory=Limits)
    #: Those of one group, as planned or guessed until a group has joined. Empty if not even that.
    workers: list[WorkerKind] = field(default_factory=list)
    _has_seen_workers: bool = False

    @property
    def has_gpus(self) -> bool:
        return any(kind.gpus for kind in self.workers)

    def learn_workers(self, view: SchedulerView) -> None:
        """From the first group that is seen whole."""
        for group in () if self._has_seen_workers else self.fleet.groups.values():
            if group.ready_at is not None:
                members = view.members({group.name}).get(group.name, [])
                if len(members) == len(self.name_endings(group)):
                    self.workers = _joined_workers(view.identities(members))
                    self._has_seen_workers = True
                    return

    def name_endings(self, group: Group) -> list[str]:
        """Of its workers. Those on several nodes are named after these, once they have joined."""
        if group.ready_at is None:
            sizes = {"": self.fleet.shape.workers if self.fleet.shape else 1}
        else:
            sizes = {k.removeprefix(group.name): v["workers"] for k, v in group.reports.items()}
        return [end for node, n in sizes.items() for end in launchers.names_of_workers(node, n)]


def statuses_of(pools: Iterable[Pool]) -> dict[str, PoolStatus]:
    return {p.name: PoolStatus(has_gpus=p.has_gpus, coming=p.fleet.coming) for p in pools}


async def keep_informed(view: SchedulerView, pools: Collection[Pool]) -> None:
    """Tells the scheduler now and then even what it knows, since a restart empties its metadata."""
    told, told_at = None, -math.inf
    while not all(pool.fleet.is_closed for pool in pools):
        for pool in pools:
            pool.learn_workers(view)
        now = [each for pool in pools for each in pool.fleet.waiting], statuses_of(pools)
        if now != told or time.monotonic() > told_at + _RETELL_SECONDS:
            with contextlib.suppress(OSError):
                await view.show(*now)
                told, told_at = now, time.monotonic()
        await asyncio.sleep(_TELL_SECONDS)


def planned_workers(slots: Iterable[Slot], nodes: int) -> list[WorkerKind]:
    return [
        WorkerKind(
            nodes,
            dict(slot.resources),
            slot.nthreads,
            len(slot.gpus) / slot.sharers,
            slot.memory_limit or _ANY_MEMORY,
        )
        for slot in slots
    ]


def guessed_workers(options: Options, has_gpus: bool) -> list[WorkerKind]:
    """So many that any amount of work asks for one group, which then shows what it has."""
    each = [with_overrides(options, entry) for entry in options.workers or ()] or [options]
    has_cpu_workers = not has_gpus or options.cpu_workers or options.workers
    names = ["GPU"] * has_gpus + ["CPU"] * bool(has_cpu_workers)
    return [
        WorkerKind(
            _ANY_NUMBER, {name: math.inf, **(own.resources or {})}, 1, name == "GPU", _ANY_MEMORY
        )
        for name in names
        for own in each
    ]


def _joined_workers(identities: Iterable[Mapping[str, Any]]) -> list[WorkerKind]:
    """From what the scheduler says of each worker of one group."""
    workers = [(each, each.get("rig") or {"gpus": ()}) for each in identities]
    sharers = Counter((rig["hostname"], gpu["uuid"]) for _, rig in workers for gpu in rig["gpus"])
    return [
        WorkerKind(
            1,
            dict(each["resources"]),
            each["nthreads"],
            sum(1 / sharers[rig["hostname"], gpu["uuid"]] for gpu in rig["gpus"]),
            each["memory_limit"] or _ANY_MEMORY,
        )
        for each, rig in workers
    ]
