"""Adaptive scaling in whole groups: of a cluster's one pool, or of several by the kind of work."""

from collections.abc import Mapping, Sequence
from typing import Any

from distributed import Adaptive

from dask_rig.scaling import division
from dask_rig.scaling.policy import ScalingTarget
from dask_rig.scaling.pools import Limits, Pool
from dask_rig.scaling.scheduler_view import SchedulerView


class GroupAdaptive(Adaptive):
    """Dask's would cancel a whole job to shed one worker, then ask for the job again."""

    def __init__(
        self,
        cluster: Any,
        view: SchedulerView,
        pools: Sequence[Pool],
        bounds: Mapping[Pool, Limits],
        **options: Any,
    ) -> None:
        """The pools that have no `bounds` keep their size."""
        self._view, self._pools, self._bounds = view, pools, bounds
        self._times_too_many = dict.fromkeys(bounds, 0)
        least, most = bounds[pools[0]] if len(pools) == 1 else Limits()
        maximum = float("inf") if most.workers is None else most.workers
        super().__init__(cluster, minimum=least.workers or 0, maximum=maximum, **options)
        for pool in bounds:
            pool.fleet.keep_gangs = True

    async def target(self) -> Any:
        """One number cannot say which of several pools should grow."""
        return await super().target() if len(self._pools) == 1 else 0  # type: ignore[no-untyped-call]

    async def recommendations(self, target: int) -> dict[str, Any]:
        try:
            needed = await (self._of_only_pool(target) if len(self._pools) == 1 else self._divide())
        except OSError:
            return {"status": "same"}
        changes, status = {}, "same"
        for pool, times in self._times_too_many.items():
            (least, most), present = self._range(pool), pool.fleet.target.at_least(pool.fleet.shape)
            groups = int(max(min(needed[pool.name], most), least))
            self._times_too_many[pool] = times = times + 1 if groups < present else 0
            if groups > present or times >= max(1, self.wait_count):
                changes[pool.name], status = groups, "up" if groups > present else "down"
        return {"status": status, "groups": changes} if changes else {"status": "same"}

    def _range(self, pool: Pool) -> tuple[int, float]:
        """In groups."""
        if pool not in self._bounds:
            return pool.fleet.wanted, pool.fleet.wanted
        shape, both = pool.fleet.shape, (self._bounds[pool], pool.limits)
        least = max(each.least.at_least(shape) for each in both)
        return least, max(least, min(each.most.at_most(shape) for each in both))

    async def _of_only_pool(self, workers: int) -> dict[str, int]:
        (pool,) = self._pools
        fleet = pool.fleet
        needed, present = (
            t.at_least(fleet.shape) for t in (ScalingTarget(None, workers), fleet.target)
        )
        if needed < present:
            # A few long tasks would fit on fewer groups, but only by starting again.
            needed = max(needed, min(present, await fleet.count_busy()))
        return {pool.name: needed}

    async def _divide(self) -> dict[str, int]:
        demands, busy = await self._view.workload(self.target_duration)
        states = {}
        for pool in self._pools:
            fleet, (least, most) = pool.fleet, self._range(pool)
            members = self._view.members(fleet.staying)
            fleet.last_to_go = {name for name, own in members.items() if not busy.isdisjoint(own)}
            # Groups that are finishing their tasks may take long, and count toward the maximum.
            most = min(most, max(least, fleet.wanted, most - fleet.finishing))
            least = int(max(least, min(most, fleet.wanted, len(fleet.last_to_go))))
            states[pool.name] = division.PoolState(
                pool.workers, least, most, fleet.wanted, len(members)
            )
        return division.divide(demands, states)

    async def scale_up(self, groups: Mapping[str, int]) -> None:  # type: ignore[override]
        for pool in self._bounds:
            if pool.name in groups:
                self._times_too_many[pool] = 0
                pool.fleet.target = ScalingTarget(groups=groups[pool.name])

    scale_down = scale_up  # type: ignore[assignment]
