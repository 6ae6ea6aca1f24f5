"""The checks of an AMD host's driver, masks and use."""

from collections.abc import Iterator

from dask_rig.doctor.findings import Finding, ok, problem, warning
from dask_rig.machine import Machine, amd, amd_masks
from dask_rig.planning import Plan
from dask_rig.planning.devices import labels
from dask_rig.planning.shares import readable

# The driver keeps a little of an idle card for itself.
_BUSY_PART, _FULL_PART = 0.1, 0.95


def check_driver(machine: Machine) -> Iterator[Finding]:
    if machine.gpus:
        yield ok("driver", f"AMD's kernel driver offers {labels(machine.gpus)}")
    else:
        cause = "this host has AMD GPUs, but their device files cannot be opened"
        fix = (
            "join the group that owns /dev/kfd and /dev/dri/renderD*, usually render, or pass "
            "both to the container"
        )
        yield problem("driver", cause, fix)


def check_masks(machine: Machine) -> Iterator[Finding]:
    if not (machine.gpus and (layers := amd_masks.layers(machine))):
        return
    reading = amd_masks.read_layers(machine, layers)
    masks = " with ".join(f"{name}={mask!r}" for name, mask in layers.items())
    text = f"{masks} grants {labels(reading.named)}"
    fix = f"set only {amd_masks.ROCR}, to indices below {len(machine.gpus)}"
    if reading.stopped_at is not None:
        text += f": ROCm stops at {reading.stopped_at!r}, which names none"
        yield (warning if reading.named else problem)("mask", text, fix)
    else:
        yield ok("mask", text) if reading.named else warning("mask", text, fix)


def check_use(planned: Plan) -> Iterator[Finding]:
    fix = "end that work or wait for it, or choose other GPUs with --gpus"
    for gpu in (gpu for slot in planned for gpu in slot.gpus if not gpu.unified):
        used = amd.read(gpu).memory_used
        if used and gpu.memory and used > gpu.memory * _BUSY_PART:
            text = f"others use {readable(used)} of GPU {gpu.label}'s {readable(gpu.memory)}"
            yield (problem if used > gpu.memory * _FULL_PART else warning)("GPU use", text, fix)
