"""Which workers run which step.

Chained GPU steps share out the workers by their measured cost, so that each model is loaded on
only some of them. Steps whose models do not fit on one GPU together never share a worker.
"""

import collections
import itertools
import math
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from dask_rig._upstream.scheduling import WorkerState
from dask_rig.pipeline.scheduling.state import Stage

# A step that is left with no worker waits this long for one that may be restarting.
_RETURN_SECONDS = 60.0
# Steps begin on a few workers each. If they are not timed by then, they take the others too.
_TIMING_SECONDS = 5.0
# Two steps share a worker, or a model is moved, only to avoid a rate below this share of the best.
_GOOD_ENOUGH = 0.9


def group_steps(steps: Iterable[str], conflicts: Collection[frozenset[str]]) -> list[set[str]]:
    """Each step joins the first group that it can without completing a conflict."""
    groups: list[set[str]] = []
    for step in steps:
        fitting = (g for g in groups if not any(each <= g | {step} for each in conflicts))
        if (group := next(fitting, None)) is None:
            groups.append(group := set())
        group.add(step)
    return groups


def share_out(costs: Sequence[float], workers: int, may_share: bool) -> list[range]:
    """The positions of each step's workers. Neighbours share one where whole ones would idle."""
    counts = [int(cost > 0 or not may_share) for cost in costs]
    if sum(counts) <= workers or not may_share:
        for _ in range(workers - sum(counts)):
            counts[max(range(len(costs)), key=lambda at: costs[at] / max(counts[at], 1))] += 1
        edges = itertools.pairwise([0, *itertools.accumulate(counts)])
        whole = [range(workers)[start:stop] for start, stop in edges]
        if not may_share:
            return whole
        if rate_of(whole, costs, workers) >= _GOOD_ENOUGH:
            return [own or range(workers)[-1:] for own in whole]
    ends = [round(workers * each / sum(costs), 6) for each in (0, *itertools.accumulate(costs))]
    firsts = [min(math.floor(end), workers - 1) for end in ends]
    return [range(a, max(a + 1, math.ceil(b))) for a, b in zip(firsts, ends[1:], strict=False)]


def rate_of(shares: Sequence[range], costs: Sequence[float], workers: int) -> float:
    """As a share of the rate at which no worker is ever idle."""
    rates = [math.inf]
    for first, last in itertools.combinations_with_replacement(range(len(costs)), 2):
        if cost := sum(costs[first : last + 1]):
            rates.append(len(set().union(*shares[first : last + 1])) / cost)
    return min(rates) * sum(costs) / workers


class Division:
    def __init__(self) -> None:
        #: Sets of identities, all of whose steps have work left.
        self._conflicts: set[frozenset[str]] = set()
        self._kept_off: dict[str, set[str]] = {}
        self._short_since: float | None = None
        #: The costs by which some steps were last divided.
        self._costs: dict[tuple[Stage, ...], list[float]] = {}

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
        self._costs = {own: c for own, c in self._costs.items() if all(s in stages for s in own)}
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
        workers = sorted(workers, key=lambda worker: str(worker.name))
        usable = {stage: stage.usable(workers) for stage in stages}
        involved = set[str]().union(*self._conflicts)
        apart = [stage for stage in stages if stage.placement.identity in involved]
        groups = group_steps(dict.fromkeys(s.placement.identity for s in apart), self._conflicts)
        units = [[s for s in apart if s.placement.identity in group] for group in groups]
        given = self._by_cost(units, [w for w in workers if any(w in usable[s] for s in apart)])
        given = {
            s: [w for w in own if w in usable[s]][: s.placement.workers] for s, own in given.items()
        }

        chains: dict[Any, list[Stage]] = collections.defaultdict(list)
        for stage in stages:
            if stage not in given:
                chains[stage.chain].append(stage)
        for chain in chains.values():
            taken = collections.Counter[WorkerState]()
            for stage in chain:
                if limit := stage.placement.workers:
                    present = stage.slots_by_worker
                    best = sorted(usable[stage], key=lambda w: (w not in present, taken[w]))
                    taken.update(given.setdefault(stage, best[:limit]))
            free = [w for w in usable[chain[0]] if w not in taken] or usable[chain[0]]
            units = [[stage] for stage in chain if stage not in given]
            for stage, own in self._by_cost(units, free, may_share=True).items():
                stage.is_divided |= len(chain) > 1
                given[stage] = _unless_nearly_done(stage, own, usable[stage])

        self._kept_off = collections.defaultdict(set)
        for stage in stages:
            stage.assign(given[stage][: 1 if stage.placement.is_sample else None])
            for worker in usable[stage]:
                self._kept_off[worker.address].add(stage.placement.identity)
        for stage in stages:
            for worker in stage.slots_by_worker:
                self._kept_off[worker.address].discard(stage.placement.identity)
        return all(stage.slots for stage in apart)

    def _by_cost(
        self, units: list[list[Stage]], workers: list[WorkerState], may_share: bool = False
    ) -> dict[Stage, list[WorkerState]]:
        """The steps of a unit go together."""
        everyone, count = tuple(stage for unit in units for stage in unit), len(workers)
        if len(units) < 2 or not count:
            return dict.fromkeys(everyone, workers)
        known = _costs_of(everyone)
        if known is None and may_share and count >= len(units):
            # The first takes the first workers and the last the last, which both will keep.
            few = max(1, count // (2 * len(units)))
            starts = (at * (count - few) // (len(units) - 1) for at in range(len(units)))
            shares = [range(start, start + few) for start in starts]
        else:
            costs = [sum(known[stage] for stage in unit) if known else 1.0 for unit in units]
            shares = share_out(costs, count, may_share)
            if len(before := self._costs.get(everyone, [])) == len(costs):
                present = share_out(before, count, may_share)
                if rate_of(present, costs, count) >= _GOOD_ENOUGH * rate_of(shares, costs, count):
                    costs, shares = before, present
            self._costs[everyone] = costs
        pairs = zip(units, shares, strict=True)
        return {stage: workers[own.start : own.stop] for unit, own in pairs for stage in unit}


def _costs_of(stages: Sequence[Stage]) -> dict[Stage, float] | None:
    """Each step's seconds for all its partitions, or None while those are about to be measured."""
    most_done = max(stage.measured.tasks for stage in stages)
    costs = {s: max(s.measured.seconds, 1e-6) * s.total for s in stages if s.measured.are_timed}
    for stage in stages:
        has_had_input = stage.done or stage.ready or stage.running
        # Something such as a shuffle lies before it, so it needs no worker yet.
        if not has_had_input and most_done > 2 * len(stage.preparing) + 8:
            costs[stage] = 0.0
    untimed = [stage for stage in stages if stage not in costs]
    if any(time.monotonic() - stage.began_at < _TIMING_SECONDS for stage in untimed):
        return None
    return {**dict.fromkeys(untimed, max(costs.values(), default=0) or 1.0), **costs}


def _unless_nearly_done(
    stage: Stage, offered: list[WorkerState], usable: list[WorkerState]
) -> list[WorkerState]:
    """A model is not loaded on more workers for less work than the loading takes."""
    present = [worker for worker in usable if worker in stage.slots_by_worker]
    if not (stage.is_divided and stage.measured.are_timed and present):
        return offered
    measured = stage.measured
    worth = measured.load_seconds + 8 * measured.seconds * measured.partitions_per_task
    if stage.seconds_left / len(present) > worth:
        return offered
    return [worker for worker in offered if worker in present] or present
