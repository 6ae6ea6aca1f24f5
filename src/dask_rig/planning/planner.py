"""The plan: placements first, then each placement's shares."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

from dask_rig.errors import OptionError
from dask_rig.machine import Gpu, Machine, amd_masks
from dask_rig.machine.limits import within_totals
from dask_rig.options import DECLARATIONS, Options
from dask_rig.options.declarations import Use
from dask_rig.options.resolve import from_keywords
from dask_rig.options.values import MAX_WORKERS
from dask_rig.planning import gpu_memory, identities, library_threads, shares
from dask_rig.planning.devices import Devices, labels
from dask_rig.planning.placement import Placement, cpu_worker_count, place_workers
from dask_rig.planning.plans import Plan
from dask_rig.planning.records import Diagnostics, Slot, counted


def plan(
    machine: Machine,
    options: Options | Mapping[str, Any] | None = None,
    *,
    scalable: bool = False,
    **keywords: Any,
) -> Plan:
    """The workers that these options give on that machine.

    Options come as a record, a mapping or keywords; Dask's config is not read.
    A `scalable` plan may have no workers, and lists spare slots to grow into.
    """
    options = from_keywords(options, keywords)
    machine, diagnostics = within_totals(machine, options), Diagnostics()
    devices = Devices(machine, options)
    layout = place_workers(devices, options, diagnostics)
    starting = len(layout.placements)
    spare = layout.spare if scalable else []
    if scalable and not layout.chosen and not options.workers:
        room = cpu_worker_count(machine.cores, options) if not starting else 0
        spare = [Placement(options)] * room
    placements = layout.placements + spare
    _refuse_impossible_counts(len(placements), options)
    sharers = Counter(gpu for placement in placements for gpu in placement.gpus)
    _refuse_impossible_devices(placements, sharers, machine)
    for placement in placements if machine.vendor == "amd" else ():
        _refuse_on_amd(placement)
    diagnostics.note(_summary(layout.placements, machine))

    # Spare slots get the shares of their siblings, which cannot shrink once they run.
    sized = layout.placements if options.n_workers != 0 else placements
    extra = len(placements) - len(sized)
    threads = shares.thread_counts(sized, machine)
    memory = shares.memory_limits(sized, machine, diagnostics)
    slots = []
    for placement, name, nthreads, memory_limit, (worker_ports, nanny_ports) in zip(
        placements,
        identities.names(placements, options, starting),
        threads + threads[:1] * extra,
        memory + memory[:1] * extra,
        identities.assign_ports(sized) + [((), ())] * extra,
        strict=True,
    ):
        seen = _seen_by(placement, layout.chosen)
        sharing = sharers[placement.gpus[0]] if placement.gpus else 1
        offered = {"GPU": len(placement.gpus)} if placement.gpus else {"CPU": nthreads}
        ucx_env, ucx_interface = gpu_memory.net_device(placement, machine)
        caps = gpu_memory.sharing_caps(placement, sharing)
        host_share = memory_limit or machine.usable_memory // len(placements)
        if placement.gpus:
            gpu_memory.check_allocators(placement.options, diagnostics)
            gpu_memory.check_bare_sizes(placement.options, diagnostics)
        slots.append(
            Slot(
                name=name,
                gpus=placement.gpus,
                cpus=shares.cpus_of(placement, machine, diagnostics),
                nthreads=nthreads,
                memory_limit=memory_limit,
                device_memory_limit=shares.device_memory_limit(placement, sharing, diagnostics),
                resources={**offered, **(placement.options.resources or {})},
                env={
                    **caps,
                    **library_threads.environment(placement.options, machine.cores, sum(threads)),
                    **ucx_env,
                    **(placement.options.env or {}),
                    **devices.environment(seen),
                },
                pinned_memory_limit=gpu_memory.pinned_memory_limit(placement, host_share),
                **gpu_memory.rmm_sizes(placement, sharing),
                interface=ucx_interface or placement.options.interface,
                sharers=sharing,
                visible_uuids=tuple(gpu.mask_name for gpu in seen),
                worker_ports=worker_ports or _whole_range(placement.options.worker_port),
                nanny_ports=nanny_ports or _whole_range(placement.options.nanny_port),
                options=placement.options,
            )
        )
    return Plan(
        slots=tuple(slots[:starting]),
        spare=tuple(slots[starting:]),
        notes=tuple(diagnostics.notes),
        warnings=tuple(diagnostics.warnings),
    )


def another_like(slot: Slot, number: int) -> Slot:
    """A further CPU slot, for a cluster that scales beyond its plan as LocalCluster may."""
    stem = "cpu" if slot.options.name is None else f"{slot.options.name}-"
    return dataclasses.replace(
        slot,
        name=f"{stem}{number}",
        worker_ports=_whole_range(slot.options.worker_port),
        nanny_ports=_whole_range(slot.options.nanny_port),
    )


def _whole_range(ports: tuple[int, ...] | None) -> tuple[int, ...]:
    """A slot that was assigned no ports takes any that is free, from the top down."""
    return tuple(reversed(ports or ()))


def _seen_by(placement: Placement, chosen: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    visibility = placement.options.visibility or (
        "all" if placement.options.enable_nvlink else "own"
    )
    if not placement.gpus or visibility == "own" or placement.gpus[0].is_slice:
        return placement.gpus
    start = chosen.index(placement.gpus[0])
    others = (gpu for gpu in chosen[start:] + chosen[:start] if not gpu.is_slice)
    return tuple(dict.fromkeys([*placement.gpus, *others]))


def _refuse_impossible_counts(count: int, options: Options) -> None:
    if count == 0:
        raise OptionError("n_workers=0 leaves no workers; give a positive number, or auto")
    if count > MAX_WORKERS:
        raise OptionError(f"that makes {count} workers; a host takes at most {MAX_WORKERS}")
    if count > 1 and options.listen_address:
        raise OptionError(
            f"listen_address is for one worker, and there would be {count}; "
            "use host and worker_port, or n_workers=1"
        )


def _refuse_impossible_devices(
    placements: list[Placement], sharers: Counter[Gpu], machine: Machine
) -> None:
    for gpu, count in sharers.items():
        if count > 1 and gpu.compute_mode == "exclusive_process" and not machine.mps:
            raise OptionError(
                f"GPU {gpu.label} is in exclusive-process mode, so {count} workers cannot share "
                "it; use one worker with more threads, start MPS, or change its compute mode"
            )
    for placement in placements:
        if len(placement.gpus) > 1 and any(gpu.is_slice for gpu in placement.gpus):
            raise OptionError(
                f"one worker cannot use {labels(placement.gpus)}, because a process that has a MIG "
                "slice gets nothing else; start one worker per slice"
            )


def _refuse_on_amd(placement: Placement) -> None:
    for name in (amd_masks.ROCR, *amd_masks.UPPER_LAYERS):
        if name in (placement.options.env or {}):
            raise OptionError(
                f"dask-rig sets {name} for each worker; choose GPUs with gpus instead"
            )
    for name, declaration in DECLARATIONS.items() if placement.gpus else ():
        if (declaration.needs or Use.NVIDIA in declaration.uses) and getattr(
            placement.options, name
        ):
            raise OptionError(f"{name} needs an NVIDIA GPU, and this host's are AMD's; drop it")


def _summary(placements: list[Placement], machine: Machine) -> str:
    on_gpus = sum(1 for placement in placements if placement.gpus)
    used = {gpu for placement in placements for gpu in placement.gpus}
    unit = "MIG slice" if all(gpu.is_slice for gpu in used) else "GPU"
    parts = [f"{counted(on_gpus, 'worker')} on {counted(len(used), unit)}"] if on_gpus else []
    if len(placements) > on_gpus or not placements:
        parts.append(counted(len(placements) - on_gpus, "CPU worker" if placements else "worker"))
    source = next((who for who, n in machine.cpu_limits.items() if n <= machine.cores), None)
    cores = counted(machine.cores, "core") + (f" (the {source} limit)" if source else "")
    return f"{' and '.join(parts)}, with {cores}"
