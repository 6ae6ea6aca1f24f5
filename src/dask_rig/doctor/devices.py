"""GPUs that are lost, or in a mode that leaves them out, whatever their vendor."""

from collections.abc import Iterator

from dask_rig.doctor.findings import Finding, ok, problem, warning
from dask_rig.machine import Machine
from dask_rig.options import Options
from dask_rig.planning import Plan
from dask_rig.planning.shares import readable

_CHECK = "GPUs"


def check_gpus(machine: Machine, options: Options, planned: Plan) -> Iterator[Finding]:
    was_avoided = isinstance(options.gpus, tuple) and bool(planned)
    for index, reason in machine.lost_gpus.items():
        yield (warning if was_avoided else problem)(
            _CHECK,
            f"GPU {index} cannot be used: {reason}",
            "look for its errors in `dmesg`, then reset it or reboot; until then, name the "
            "others with --gpus",
        )
    left_out = warning if any(slot.gpus for slot in planned) else problem
    for gpu in machine.gpus:
        if gpu.compute_mode == "prohibited":
            fix = f"as root, run `nvidia-smi -i {gpu.index} -c DEFAULT`"
            yield left_out(_CHECK, f"GPU {gpu.label} is in prohibited compute mode", fix)
        elif not gpu.devices:
            fix = f"make slices with `nvidia-smi mig`, or run `nvidia-smi -i {gpu.index} -mig 0`"
            yield left_out(_CHECK, f"GPU {gpu.label} is in MIG mode with no slices", fix)
    alike: dict[str, list[str]] = {}
    for gpu in (gpu for slot in planned for gpu in slot.gpus):
        size = f" with {readable(gpu.memory)}" if gpu.memory else ""
        alike.setdefault(f"{gpu.name}{size}", []).append(gpu.label)
    for model, labels in alike.items():
        yield ok(_CHECK, f"{', '.join(labels)}: {model}")
