"""Adaptive scaling in whole groups."""

from typing import Any

from distributed import Adaptive

from dask_rig.scaling.fleet import Fleet
from dask_rig.scaling.policy import ScalingTarget


class GroupAdaptive(Adaptive):
    """Dask's would cancel a whole job to shed one worker, then ask for the job again."""

    def __init__(
        self, cluster: Any, fleet: Fleet, least: ScalingTarget, most: ScalingTarget, **options: Any
    ) -> None:
        self._fleet, self._least, self._most = fleet, least, most
        self._times_too_many = 0
        maximum = float("inf") if most.workers is None else most.workers
        super().__init__(cluster, minimum=least.workers or 0, maximum=maximum, **options)
        fleet.keep_gangs = True

    async def recommendations(self, target: int) -> dict[str, Any]:
        shape, present = self._fleet.shape, self._fleet.target.at_least(self._fleet.shape)
        needed = ScalingTarget(workers=target).at_least(shape)
        if needed < present:
            # A few long tasks would fit on fewer groups, but only by starting again.
            try:
                needed = max(needed, min(present, await self._fleet.count_busy()))
            except OSError:
                return {"status": "same"}
        groups = max(min(needed, self._most.at_most(shape)), self._least.at_least(shape))
        self._times_too_many = self._times_too_many + 1 if groups < present else 0
        if groups > present or self._times_too_many >= max(1, self.wait_count):
            return {"status": "up" if groups > present else "down", "groups": int(groups)}
        return {"status": "same"}

    async def scale_up(self, groups: int) -> None:  # type: ignore[override]
        self._times_too_many = 0
        self._fleet.target = ScalingTarget(groups=groups)

    scale_down = scale_up  # type: ignore[assignment]
