"""ROCm's two layers of masks: reading those inherited, and writing a process's own.

ROCR_VISIBLE_DEVICES filters first. HIP then counts within what is left, by
HIP_VISIBLE_DEVICES or, without that, CUDA_VISIBLE_DEVICES.
"""

from collections.abc import Iterable, Sequence

from dask_rig.machine.mask import MaskReading
from dask_rig.machine.records import Gpu, Machine

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
#: OpenCL's counterpart of HIP's. It grants nothing here, but must not hide a worker's GPU.
OPENCL = "GPU_DEVICE_ORDINAL"
UPPER_LAYERS = (HIP, CUDA, OPENCL)


def layers(machine: Machine, keyword: str | None = None) -> dict[str, str]:
    """The variables that apply, lowest first. `keyword` replaces the upper layer."""
    masks = {CUDA: machine.mask, **machine.amd_masks}
    upper = HIP if keyword is None and masks.get(HIP) is not None else CUDA
    lower, above = masks.get(ROCR), masks.get(upper) if keyword is None else keyword
    # Slurm writes one list into every vendor's variable. ROCm would apply it twice.
    applied = {ROCR: lower, upper: None if above == lower else above}
    return {name: value for name, value in applied.items() if value is not None}


def read_layers(machine: Machine, applied: dict[str, str]) -> MaskReading:
    reading = MaskReading(machine.gpus)
    for name, mask in applied.items():
        inner = _read_layer(reading.named, mask, repeat_ends_it=name == ROCR)
        stopped_at = inner.stopped_at or reading.stopped_at
        reading = MaskReading(inner.named, inner.by_uuid or reading.by_uuid, stopped_at)
    return reading


def _read_layer(offered: Sequence[Gpu], mask: str, repeat_ends_it: bool) -> MaskReading:
    entries = [entry.strip() for entry in mask.split(",")]
    by_uuid = entries[0].upper().startswith("GPU-")
    named: list[Gpu] = []
    for position, entry in enumerate(entries):
        if entry.upper().startswith("GPU-") and len(entry) > 4:
            matches = [gpu for gpu in offered if gpu.uuid.upper().startswith(entry.upper())]
        else:
            matches = [gpu for number, gpu in enumerate(offered) if str(number) == entry]
        if len(matches) != 1 or (repeat_ends_it and matches[0] in named):
            return MaskReading(tuple(named), by_uuid, entry if any(entries[position:]) else None)
        if matches[0] not in named:
            named.append(matches[0])
    return MaskReading(tuple(named), by_uuid)


def environment(indices: Sequence[int], inherited: Iterable[str]) -> dict[str, str]:
    """The lower layer chooses, and each upper one that is inherited lets all of that through."""
    upper = [name for name in inherited if name in UPPER_LAYERS]
    if not indices:
        upper.append(HIP)  # torch counts an empty lower layer as one GPU.
    everything = ",".join(map(str, range(len(indices))))
    return {ROCR: ",".join(map(str, indices)), **dict.fromkeys(upper, everything)}
