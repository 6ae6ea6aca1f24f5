"""Each worker's share of the host's cores and memory, and of its GPU's memory."""

from collections.abc import Sequence

from dask_rig.errors import OptionError
from dask_rig.machine import Machine
from dask_rig.options.values import LEAST_HOST_MEMORY, Share, format_spans
from dask_rig.planning.placement import Placement
from dask_rig.planning.records import Diagnostics, counted

_TINY = 1024


def readable(size: int) -> str:
    from dask.utils import format_bytes

    return format_bytes(size)


def cpus_of(placement: Placement, machine: Machine, diagnostics: Diagnostics) -> tuple[int, ...]:
    near = {cpu for gpu in placement.gpus for cpu in gpu.cpus}
    if not near or not placement.options.cpu_affinity:
        return machine.cpus
    granted = tuple(cpu for cpu in machine.cpus if cpu in near)
    if not granted:
        diagnostics.note(
            f"none of the CPUs near GPU {placement.gpus[0].label} was granted, "
            f"so its workers use CPUs {format_spans(machine.cpus)}"
        )
    return granted or machine.cpus


def thread_counts(placements: Sequence[Placement], machine: Machine) -> list[int]:
    """CPU workers with no count of their own split the cores that the others leave."""
    fixed = [placement.options.nthreads or (1 if placement.gpus else 0) for placement in placements]
    share = max(1, (machine.cores - sum(fixed)) // max(1, fixed.count(0)))
    return [count or share for count in fixed]


def memory_limits(
    placements: Sequence[Placement], machine: Machine, diagnostics: Diagnostics
) -> list[int | None]:
    """Workers with no limit of their own split the memory that the others leave."""
    whole = machine.usable_memory
    source = next((who for who, n in machine.memory_limits.items() if n == whole), None)
    available = readable(whole) + (f" (the {source} limit)" if source else "")
    given = [placement.options.memory_limit for placement in placements]
    asked = [wanted.of(whole) or 1 if isinstance(wanted, Share) else wanted for wanted in given]
    claimed = sum(size for size in asked if isinstance(size, int))
    automatic = asked.count("auto")
    if automatic and whole - claimed < automatic:
        raise OptionError(
            f"the memory limits given take all of the host's {available}, leaving none for "
            f"{counted(automatic, 'worker')}; lower them"
        )
    if claimed > whole:
        diagnostics.warn(
            f"memory_limit is per worker, and adds up to {readable(claimed)} where the host has "
            f"{available}; the limits are lowered to fit"
        )
    if automatic:
        diagnostics.note(
            f"{available} of host memory is split over {counted(len(placements), 'worker')}"
        )
    limits: list[int | None] = []
    for size in asked:
        if isinstance(size, int):
            if size < _TINY:
                raise OptionError(
                    f"a memory_limit of {counted(size, 'byte')} cannot hold a worker; raise it"
                )
            limits.append(max(1, size * whole // max(whole, claimed)))
        else:
            limits.append(None if size is None else (whole - claimed) // automatic)
    if (least := min(filter(None, limits), default=LEAST_HOST_MEMORY)) < LEAST_HOST_MEMORY:
        diagnostics.warn(
            f"a memory_limit of {readable(least)} is less than an idle worker takes; raise it or "
            "total_memory, or start fewer workers"
        )
    return limits


def device_memory_limit(placement: Placement, sharers: int, diagnostics: Diagnostics) -> int | None:
    wanted = placement.options.device_memory_limit
    if not placement.gpus or wanted is None:
        return None
    gpu = placement.gpus[0]
    if gpu.unified:
        diagnostics.note(f"GPU {gpu.label} uses the host's memory, so memory_limit covers both")
        return None
    if gpu.memory is None:
        if isinstance(wanted, int):
            return int(wanted)
        diagnostics.warn(
            f"the size of GPU {gpu.label} is unknown, so it has no device_memory_limit; "
            "give one in bytes"
        )
        return None
    share = gpu.memory // sharers
    if isinstance(wanted, Share):
        return max(1, wanted.of(share))
    if wanted > share:
        diagnostics.warn(
            f"device_memory_limit {readable(wanted)} is lowered to {readable(share)}, "
            f"a worker's share of its {gpu.name}"
        )
    return int(min(wanted, share))
