"""Every check that speaks to NVIDIA's driver, or reads CUDA's variables."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from dask_rig.doctor.findings import Finding, ok, problem, warning
from dask_rig.errors import DriverError, OptionError
from dask_rig.machine import Machine
from dask_rig.machine.cuda_driver import call
from dask_rig.machine.mask import cuda_order, read_mask
from dask_rig.machine.nvidia import optional
from dask_rig.planning import Plan, Slot
from dask_rig.planning.devices import labels
from dask_rig.planning.shares import readable

_PCI_VENDOR, _PCI_DISPLAY_CLASS = "0x10de", "0x03"
_MEANT_AS_NONE = (None, "-1", "NoDevFiles")
# Less than this leaves no room for a context and a library's kernels.
_USABLE_BYTES, _USABLE_PART = 512 * 2**20, 0.05
_IN_A_CONTAINER = "in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility"


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver library runs. Asking does not initialise it."""
    try:
        number = call("cuDriverGetVersion")
    except DriverError:
        return None
    return (number // 1000, number % 1000 // 10) if number else None


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    """Without NVML, every query inside gives None."""
    optional("nvmlInit")
    try:
        yield
    finally:
        optional("nvmlShutdown")


def check_driver(machine: Machine, root: Path) -> Iterator[Finding]:
    with _nvml():
        release = optional("nvmlSystemGetDriverVersion")
    cuda = cuda_version()
    if not machine.gpus and not machine.lost_gpus:
        yield _why_no_gpus(machine, release, root)
    elif cuda is None:
        fix = f"install the driver's libcuda; {_IN_A_CONTAINER}"
        yield problem("driver", "NVML lists GPUs, but libcuda.so.1 does not load", fix)
    elif release is None:
        yield warning(
            "driver",
            "CUDA works but NVML does not, so workers report no GPU metrics",
            f"if the driver was just updated, reboot; {_IN_A_CONTAINER}",
        )
    else:
        yield ok("driver", f"NVIDIA {release}, for CUDA up to {cuda[0]}.{cuda[1]}")


def _why_no_gpus(machine: Machine, release: str | None, root: Path) -> Finding:
    if release is not None:
        return warning(
            "driver",
            f"NVIDIA {release} is loaded, but offers this process no GPU",
            "ask the batch system or container for GPUs (--gres=gpu:N, --gpus all)",
        )
    if machine.driver_problem:
        return problem(
            "driver",
            f"NVIDIA's driver is installed but does not work ({machine.driver_problem})",
            "if it was just updated, reboot; otherwise load it with `modprobe nvidia` and read "
            "`dmesg`; for a host meant to have no GPU, give --gpus none",
        )
    if cards := _cards_on_the_bus(root):
        return warning(
            "driver",
            f"the PCI bus has NVIDIA GPUs ({', '.join(cards)}), but there is no driver library",
            "install NVIDIA's driver, or start the container with GPUs (--gpus all)",
        )
    return ok("driver", "no NVIDIA GPU or driver")


def _cards_on_the_bus(root: Path) -> list[str]:
    cards = []
    for device in sorted(root.glob("sys/bus/pci/devices/*")):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _PCI_VENDOR and kind.startswith(_PCI_DISPLAY_CLASS):
                cards.append(device.name)
    return cards


def check_mask(machine: Machine) -> Iterator[Finding]:
    if not machine.gpus:
        return
    if machine.mask is None:
        yield ok("mask", "CUDA_VISIBLE_DEVICES is not set")
        return
    mask = f"CUDA_VISIBLE_DEVICES={machine.mask!r}"
    try:
        reading = read_mask(machine, machine.mask)
    except OptionError as error:
        yield problem("mask", str(error).partition("; ")[0], "name each GPU in it once")
        return
    granted = labels(reading.named)
    if reading.stopped_at not in _MEANT_AS_NONE:
        yield (warning if reading.named else problem)(
            "mask",
            f"{mask} grants {granted}: CUDA stops at {reading.stopped_at!r}, which names none",
            f"list indices below {len(machine.gpus)} or UUIDs from `nvidia-smi -L`, but not both",
        )
    elif not reading.named:
        fix = "unset it, or ask the batch system for GPUs; if that is meant, give --gpus none"
        yield warning("mask", f"{mask} hides every GPU, so workers use the CPU", fix)
    else:
        yield ok("mask", f"{mask} grants {granted}")


def check_order(machine: Machine) -> Iterator[Finding]:
    check, fix = "device order", "export CUDA_DEVICE_ORDER=PCI_BUS_ID"
    if machine.gpus and machine.device_order not in (None, "", "PCI_BUS_ID", "FASTEST_FIRST"):
        yield warning(check, f"CUDA knows no CUDA_DEVICE_ORDER={machine.device_order!r}", fix)
    counted_by_cuda = [gpu.index for gpu in cuda_order(machine)]
    if counted_by_cuda != list(range(len(machine.gpus))):
        is_sorted = counted_by_cuda == sorted(counted_by_cuda)
        yield warning(
            check,
            f"CUDA's devices {', '.join(map(str, range(len(machine.gpus))))} are nvidia-smi's "
            f"{', '.join(map(str, counted_by_cuda))}, so an index in a mask may mean another card",
            "name GPUs by UUID" if is_sorted else f"{fix}, or name GPUs by UUID",
        )
    elif len(machine.gpus) > 1:
        yield ok(check, "CUDA and nvidia-smi number the GPUs alike")


def check_use(machine: Machine, planned: Plan) -> Iterator[Finding]:
    with _nvml():
        handles = {
            slot: handle
            for slot in planned
            if slot.gpus and (handle := optional("nvmlDeviceGetHandleByUUID", slot.gpus[0].uuid))
        }
        found = [_use_of(slot, handle, machine.mps) for slot, handle in handles.items()]
    yield from filter(None, found)
    if found and not any(found):
        yield ok("GPU use", "no other process is seen to use them")


def _use_of(slot: Slot, handle: Any, has_mps: bool) -> Finding | None:
    gpu, check = slot.gpus[0], "GPU use"
    users = optional("nvmlDeviceGetComputeRunningProcesses", handle) or ()
    memory = optional("nvmlDeviceGetMemoryInfo", handle)
    who = ", ".join(_process(user.pid) for user in users) or "processes that cannot be seen"
    text = f"GPU {gpu.label} is in use by {who}"
    fix = "end that work or wait for it, or choose other GPUs with --gpus"
    if users and gpu.compute_mode == "exclusive_process" and not has_mps:
        return problem(check, f"{text}, and its exclusive mode admits no other", fix)
    if memory is not None and not gpu.unified:
        text += f", with {readable(memory.free)} of {readable(memory.total)} free"
        if memory.free < min(_USABLE_BYTES, memory.total * _USABLE_PART):
            return problem(check, text, fix)
        # The limit is for results alone, so only a card that others use can fall short of it.
        is_shared = users or memory.used > memory.total * 2 * _USABLE_PART
        if is_shared and memory.free < (slot.device_memory_limit or 0):
            fitting = int(memory.free * 0.8) // 2**20
            return warning(check, text, f"{fix}, or give --device-memory-limit {fitting}MiB")
    return warning(check, text, fix) if users else None


def _process(pid: int) -> str:
    with contextlib.suppress(psutil.Error, KeyError):
        process = psutil.Process(pid)
        return f"process {pid} ({process.name()}, user {process.username()})"
    return f"process {pid}"


def through_gpu(data: bytes) -> bytes:
    """In a worker: onto its GPU and back, by the copies that spilling makes."""
    from dask_rig.store import Span, serialization
    from dask_rig.store.copying import Piece
    from dask_rig.store.pinned import CHUNK

    view = memoryview(bytearray(data))
    span = Span(int(call("cuMemAlloc", len(data))), len(data))
    try:
        pieces = [Piece(view[start : start + CHUNK]) for start in range(0, len(data), CHUNK)]
        serialization.process.copier.to_device([span], [pieces])
        return b"".join(piece.view for piece in serialization.process.copier.to_host([span])[0])
    finally:
        call("cuMemFree", span.pointer)
