"""How many workers there are, and which devices each one gets."""

import math
from dataclasses import dataclass, field

from dask_rig.errors import OptionError
from dask_rig.machine import Gpu
from dask_rig.options import Options
from dask_rig.options.resolve import with_overrides
from dask_rig.planning.devices import Devices, labels
from dask_rig.planning.records import Diagnostics, counted

Group = tuple[Gpu, ...]


@dataclass(frozen=True)
class Placement:
    """A worker whose devices are settled, but not yet its shares of anything else."""

    options: Options = field(repr=False)
    gpus: Group = ()


@dataclass(frozen=True)
class Layout:
    placements: list[Placement]
    #: Places on the chosen GPUs that the worker count left empty.
    spare: list[Placement]
    #: Every GPU that was chosen: what `visibility="all"` shows.
    chosen: Group


def split_cores(cores: int) -> int:
    """How many processes LocalCluster makes of that many cores."""
    if cores <= 4:
        return cores
    return next(n for n in range(math.isqrt(cores - 1) + 1, cores + 1) if cores % n == 0)


def place_workers(devices: Devices, options: Options, diagnostics: Diagnostics) -> Layout:
    machine = devices.machine
    per_gpu_given = options.workers_per_gpu or options.gpus_per_worker
    if per_gpu_given and options.gpus == "none":
        raise OptionError("workers_per_gpu and gpus_per_worker need GPUs; drop gpus='none'")
    chosen = devices.choose(options.gpus or ("all" if per_gpu_given else None))
    if options.gpus != "none":
        devices.report_unused(diagnostics)
    if isinstance(options.gpus, tuple):
        diagnostics.note(f"gpus chose {labels(chosen)} (it takes indices, not a count)")
    if not chosen and options.gpus != "none":
        has_driver = machine.driver_problem or any(not gpu.integrated for gpu in machine.gpus)
        (diagnostics.warn if has_driver else diagnostics.note)(
            f"using CPU workers: {devices.why_none()}"
        )

    count = options.n_workers
    if count is not None and count < 0:
        count += machine.cores + 1
        if count < 1:
            raise OptionError(
                f"n_workers={options.n_workers} leaves no workers on "
                f"{counted(machine.cores, 'core')}; -1 means one per core"
            )
    spare: list[Placement] = []
    if options.workers:
        placements = _place_unlike(devices, chosen, options, diagnostics)
        chosen = tuple(
            dict.fromkeys([*chosen, *(gpu for placement in placements for gpu in placement.gpus)])
        )
    elif chosen:
        every = [
            Placement(options, group) for group in _groups(chosen, count, options, diagnostics)
        ]
        placements = every[:count]
        spare = every[len(placements) :]
    else:
        if count is None:
            count = 0 if options.cpu_workers else cpu_worker_count(machine.cores, options)
        placements = [Placement(options)] * count
    return Layout(placements + [Placement(options)] * options.cpu_workers, spare, chosen)


def cpu_worker_count(cores: int, options: Options) -> int:
    return max(1, cores // options.nthreads) if options.nthreads else split_cores(cores)


def _groups(
    gpus: Group, count: int | None, options: Options, diagnostics: Diagnostics
) -> list[Group]:
    """The devices of each worker that fits; the first `count` are to start."""
    sharers, each = options.workers_per_gpu or 1, options.gpus_per_worker or 1
    said_directly = options.workers_per_gpu or options.gpus_per_worker
    total = counted(len(gpus), "GPU")
    if count and not said_directly:
        if count > len(gpus):
            sharers = _evenly(count, len(gpus), f"{count} workers cannot share {total} evenly")
            diagnostics.warn(
                f"{count} workers on {total}: {sharers} share each one; "
                f"say workers_per_gpu={sharers} if that is intended"
            )
        elif options.gpus is not None and count < len(gpus):
            each = _evenly(len(gpus), count, f"{total} cannot be split evenly over {count} workers")
    if each > len(gpus) or (not count and len(gpus) % each):
        raise OptionError(
            f"{total} cannot be split evenly into groups of {each}; change gpus_per_worker, "
            "or choose GPUs with gpus"
        )
    starts = range(0, len(gpus) - each + 1, each)
    groups = [gpus[start : start + each] for start in starts for _ in range(sharers)]
    if count and said_directly and (count > len(groups) or count % sharers):
        raise OptionError(
            f"n_workers={count} does not fit: {total} with workers_per_gpu={sharers} and "
            f"gpus_per_worker={each} make {counted(len(groups), 'worker')}; drop n_workers"
        )
    return groups


def _evenly(larger: int, smaller: int, complaint: str) -> int:
    if larger % smaller:
        raise OptionError(
            f"{complaint}; change n_workers or gpus so that one count is a multiple of the other, "
            "add workers without a GPU with cpu_workers, or list unlike workers with workers"
        )
    return larger // smaller


def _place_unlike(
    devices: Devices, chosen: Group, options: Options, diagnostics: Diagnostics
) -> list[Placement]:
    """Entries that name GPUs get them; the others divide those that are left."""
    entries: list[Options] = []
    named: dict[int, Group] = {}
    for position, overrides in enumerate(options.workers or ()):
        try:
            entries.append(with_overrides(options, overrides))
            if overrides.get("gpus") is not None:
                named[position] = devices.choose(entries[-1].gpus)
        except OptionError as error:
            raise type(error)(f"in workers[{position}]: {error}") from None
    taken = {gpu for group in named.values() for gpu in group}
    if options.gpus is not None and (outside := taken - set(chosen)):
        raise OptionError(f"workers names {labels(list(outside))}, which gpus leaves out; add it")
    left = tuple(gpu for gpu in chosen if gpu not in taken)
    others = [position for position in range(len(entries)) if position not in named]
    if left and others:
        named.update(zip(others, _groups(left, len(others), options, diagnostics), strict=False))
    return [Placement(entry, named.get(position, ())) for position, entry in enumerate(entries)]
