"""What a cluster and its scheduler tell each other of the workers that are wanted, or coming."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypedDict

from distributed import Scheduler
from distributed.scheduler import TaskGroup

#: The scheduler's metadata under this key holds a `PoolStatus` for each pool, by name.
POOLS_KEY = "dask-rig-pools"

# For a task of which none has been timed, as Dask has it.
_UNKNOWN_SECONDS = 0.5

#: A task takes a thread. A step's call takes all of a GPU worker, as does a rank that shares its
#: GPU. Any other rank takes a GPU, or a worker where no pool has GPUs. A byte is of results.
Unit = Literal["task", "call", "rank", "sharing rank", "byte"]


class Demand(NamedTuple):
    """Work that a cluster with pools should find workers for."""

    unit: Unit
    #: How many would have to run at once, for the work to be done in time.
    amount: float
    #: What each needs of its worker. None asks for a worker that has no GPU.
    resources: Mapping[str, float] | None = {}
    #: Demands with the same name feed each other, so that none can go faster than the rest.
    pipeline: str | None = None
    #: How many there are, if that may be less than `amount`.
    limit: int | None = None
    #: Work that is not yet due is a reason to keep workers, but not to ask for any.
    is_due: bool = True


def seconds_each(group: TaskGroup, unknown: float = _UNKNOWN_SECONDS) -> float:
    """How long one of its tasks takes. Dask's own average mostly follows the latest task."""
    prefix, done = group.prefix, sum(group.states[s] for s in ("memory", "released", "forgotten"))
    if done and (spent := group.all_durations["compute"]):
        return spent / done
    if prefix.duration_average >= 0:
        return prefix.duration_average
    return max(unknown, 2 * prefix.max_exec_time)


class PoolStatus(TypedDict):
    #: Whether its workers are known to have GPUs.
    has_gpus: bool
    #: The jobs, VMs or hosts that are wanted and have yet to join. 0 once starts keep failing.
    coming: int


def _pools_of(scheduler: Scheduler) -> list[PoolStatus]:
    return list(scheduler.get_metadata([POOLS_KEY], {}).values())


def has_gpu_pool(scheduler: Scheduler) -> bool:
    """Whether the cluster can have GPU workers, although it may have none just now."""
    return any(pool["has_gpus"] for pool in _pools_of(scheduler))


def groups_coming(scheduler: Scheduler, *, with_gpus: bool = False) -> int:
    """The jobs, VMs or hosts that are queued, starting or about to be asked for."""
    return sum(pool["coming"] for pool in _pools_of(scheduler) if pool["has_gpus"] or not with_gpus)
