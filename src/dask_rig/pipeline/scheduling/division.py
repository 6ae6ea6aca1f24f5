"""Dividing the workers among steps whose models do not fit on one GPU together."""

import itertools
import time
from collections.abc import Collection, Iterable

from dask_rig._upstream.scheduling import WorkerState
from dask_rig.pipeline.scheduling.pools import slots_on
from dask_rig.pipeline.scheduling.state import Stage

# A step that is left with no worker waits this long for one that may be restarting.
_RETURN_SECONDS = 60.0


def group_steps(steps: Iterable[str], conflicts: Collection[frozenset[str]]) -> list[set[str]]:
    """Each step joins the first group that it can without completing a conflict."""
    groups: list[set[str]] = []
    for step in steps:
        fitting = (g for g in groups if not any(each <= g | {step} for each in conflicts))
        if (group := next(fitting, None)) is None:
            groups.append(group := set())
        group.add(step)
    return groups


class Division:
    """Every step may use every worker, until a worker reports that some do not fit together."""

    def __init__(self) -> None:
        #: Sets of identities, all of whose steps have work left.
        self._conflicts: set[frozenset[str]] = set()
        self._kept_off: dict[str, set[str]] = {}
        self._short_since: float | None = None

    def kept_off(self, address: str) -> set[str]:
        return self._kept_off.get(address, set())

    def separate(
        self, identities: list[str], stages: Collection[Stage], workers: list[WorkerState]
    ) -> bool:
        """Returns whether there are enough workers for that."""
        conflict = frozenset(identities) & {stage.placement.identity for stage in stages}
        if len(conflict) < 2 or conflict in self._conflicts:
            return True  # What was in the way is about to be freed.
        self._conflicts.add(conflict)
        if not self._divide(stages, workers):
            self._conflicts.discard(conflict)
            self._divide(stages, workers)
        return conflict in self._conflicts

    def assign(self, stages: Collection[Stage], workers: list[WorkerState]) -> None:
        """Give each stage its workers."""
        active = {stage.placement.identity for stage in stages}
        self._conflicts = {each for each in self._conflicts if each <= active}
        if self._divide(stages, workers):
            self._short_since = None
        elif self._short_since is None:
            self._short_since = time.monotonic()
        elif time.monotonic() - self._short_since > _RETURN_SECONDS:
            # They meet on one worker again, whose report then fails the run with the reason.
            self._conflicts.clear()
            self._divide(stages, workers)

    def _divide(self, stages: Collection[Stage], workers: list[WorkerState]) -> bool:
        """Returns whether each step in a conflict got a worker."""
        involved = set[str]().union(*self._conflicts)
        apart = [stage for stage in stages if stage.placement.identity in involved]
        groups = group_steps(dict.fromkeys(s.placement.identity for s in apart), self._conflicts)
        usable = [w for w in workers if any(slots_on(w, s.placement.resources) for s in apart)]
        usable.sort(key=lambda worker: str(worker.name))
        self._kept_off = {
            worker.address: involved - group
            for worker, group in zip(usable, itertools.cycle(groups), strict=False)
        }
        for stage in stages:
            identity = stage.placement.identity
            stage.count_slots([w for w in workers if identity not in self.kept_off(w.address)])
        return all(stage.slots for stage in apart)
