"""How many groups each pool needs for the work that there is. No I/O."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dask_rig.demand import Demand

# A pool shrinks only if it would still be large enough for this much more work.
_SLACK = 1.3
# One side of a pipeline may get ahead of the other by this factor, or neither would ever grow.
_LEAD = 2
# Idle CPUs cost less than idle GPUs, so they get this much more than keeps up on average.
_CPU_MARGIN = 1.25
# The scheduler's host keeps this much while a group is on its way.
_STORABLE_BYTES = 2**30


class WorkerKind(NamedTuple):
    """Some of a group's workers, which are alike."""

    number: int
    resources: Mapping[str, float]
    threads: int
    #: Of each. A GPU that several share counts in part for each of them.
    gpus: float
    memory: float


class PoolState(NamedTuple):
    workers: Sequence[WorkerKind]
    #: These are all in groups. `wanted` is the present target, and `ready` have joined.
    least: int
    most: float
    wanted: int
    ready: int

    @property
    def has_gpus(self) -> bool:
        return any(kind.gpus for kind in self.workers)


class _Supply(NamedTuple):
    """What either the GPU workers or the other workers of a pool can do about a demand."""

    pool: str
    on_gpus: bool
    per_group: float
    #: Whether the demand is a reason to have its groups, rather than only using what is there.
    may_grow: bool


def divide(demands: Sequence[Demand], pools: Mapping[str, PoolState]) -> dict[str, int]:
    """Of pools that could do the same work, the earlier is filled first."""
    paced = list(_paced(demands, pools))
    needed = _groups_for([_whole(demand, 1) for demand in paced if demand.is_due], pools)
    ample = _groups_for([_whole(demand, _SLACK) for demand in paced], pools)
    sizes = {name: max(needed[name], min(pools[name].wanted, ample[name])) for name in pools}
    # Groups that hold large results stay until others, with room for those, have joined.
    memory = {name: sum(k.number * k.memory for k in pool.workers) for name, pool in pools.items()}
    unhoused = sum(demand.amount for demand in demands if demand.unit == "byte")
    unhoused -= sum(min(sizes[name], pool.ready) * memory[name] for name, pool in pools.items())
    for name, pool in sorted(pools.items(), key=lambda item: item[1].has_gpus):
        while unhoused > _STORABLE_BYTES and sizes[name] < min(pool.ready, pool.most):
            sizes[name], unhoused = sizes[name] + 1, unhoused - memory[name]
    return sizes


def _whole(demand: Demand, factor: float) -> Demand:
    """Scaled, but to no less than one, and no more than there are. A gang's size is exact."""
    amount = demand.amount if demand.unit.endswith("rank") else demand.amount * factor
    return demand._replace(amount=max(1.0, min(amount, demand.limit or math.inf)))


def _slots(kind: WorkerKind, demand: Demand, any_gpus: bool) -> float:
    """How much of the demand one such worker can take."""
    if demand.unit == "byte":
        return kind.memory
    if demand.unit == "rank":
        return kind.gpus if any_gpus else 1
    if demand.unit == "sharing rank":
        return bool(kind.gpus) or not any_gpus
    if demand.resources is None:
        return 0 if kind.gpus else kind.threads
    fitting = [kind.resources.get(name, 0) / n for name, n in demand.resources.items() if n]
    return int(min([1 if kind.gpus and demand.unit == "call" else kind.threads, *fitting]) + 1e-9)


def _supplies(demand: Demand, pools: Mapping[str, PoolState]) -> list[_Supply]:
    """GPU jobs are asked for only by work that no pool without GPUs can do."""
    any_gpus = any(pool.has_gpus for pool in pools.values())
    slots: defaultdict[tuple[str, bool], float] = defaultdict(float)
    for name, pool in pools.items():
        for kind in pool.workers if pool.most else ():
            if each := _slots(kind, demand, any_gpus):
                slots[name, bool(kind.gpus)] += kind.number * each
    has_cpu_pool = not all(pools[name].has_gpus for name, _ in slots)
    has_cpu_workers = not all(on_gpus for _, on_gpus in slots)
    return [
        _Supply(name, on_gpus, each, not (has_cpu_pool and pools[name].has_gpus))
        for (name, on_gpus), each in slots.items()
        if demand.unit == "byte" or not (on_gpus and has_cpu_workers)
    ]


def _paced(demands: Sequence[Demand], pools: Mapping[str, PoolState]) -> Iterator[Demand]:
    """A pipeline gets no more GPUs than its CPUs can soon feed, and the other way round."""
    within_reach = {name: min(p.most, max(1, _LEAD * p.ready)) for name, p in pools.items()}
    # For each side of each pipeline, how many times too slow it would be even then.
    loads: defaultdict[tuple[str | None, bool], float] = defaultdict(float)
    sides = []
    for demand in demands:
        if supplies := _supplies(demand, pools):
            on_gpus = all(supply.on_gpus for supply in supplies)
            capacity = sum(supply.per_group * within_reach[supply.pool] for supply in supplies)
            capacity = min(capacity, demand.limit or math.inf)
            loads[demand.pipeline, on_gpus] += demand.amount / capacity
            sides.append((demand, on_gpus))
    for demand, on_gpus in sides:
        pace = 1.0
        if demand.pipeline is not None and (load := loads[demand.pipeline, not on_gpus]) > 1:
            pace = min(1.0, (1 if on_gpus else _CPU_MARGIN) / load)
        yield demand._replace(amount=demand.amount * pace)


def _groups_for(demands: Sequence[Demand], pools: Mapping[str, PoolState]) -> dict[str, int]:
    # In groups, by pool, and within it by whether it is of GPU workers, and whether of memory.
    used: dict[str, defaultdict[tuple[bool, bool], float]] = {n: defaultdict(float) for n in pools}

    def size(name: str) -> int:
        return max(pools[name].least, math.ceil(round(max(used[name].values(), default=0), 9)))

    def order(item: tuple[Demand, list[_Supply]]) -> tuple[bool, bool, int]:
        """Those with the least choice first."""
        demand, supplies = item
        return demand.unit == "byte", not all(s.on_gpus for s in supplies), len(supplies)

    for demand, supplies in sorted(((d, _supplies(d, pools)) for d in demands), key=order):
        left = demand.amount
        # Groups that are wanted anyway come first, then those that run, and then new ones.
        for stage in ("wanted", "ready", "new"):
            for supply in supplies:
                pool, part = pools[supply.pool], (supply.on_gpus, demand.unit == "byte")
                reach: float = size(supply.pool)
                if supply.may_grow and stage != "wanted":
                    reach = max(reach, pool.most if stage == "new" else min(pool.most, pool.ready))
                taken = min(reach - used[supply.pool][part], left / supply.per_group)
                if taken > 0 and left > 1e-6:
                    # However small a part of a group it is, it must not be rounded away.
                    used[supply.pool][part] += max(taken, 1e-8)
                    left -= taken * supply.per_group
    return {name: size(name) for name in pools}
