"""Questions about this host's GPUs. A device is an index as nvidia-smi shows it, or a UUID."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Iterable
from typing import Any

from dask_rig import Gpu, Machine, OptionError, Options, RigWarning, probe
from dask_rig.machine.mask import find_by_uuid
from dask_rig.planning.devices import Devices, labels

Device = int | str | None


# Probing unlike cards takes a child process, and programs call these helpers in loops.
_probe_once = functools.cache(probe)


def _machine() -> Machine:
    mask, order = map(os.environ.get, ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"))
    return dataclasses.replace(_probe_once(), mask=mask, device_order=order)


def find_gpu(device: Device) -> Gpu:
    machine = _machine()
    name = str(device or 0)
    matches = [gpu for gpu in machine.gpus if str(gpu.index) == name] or find_by_uuid(machine, name)
    if len(matches) != 1:
        raise OptionError(f"{name} is no GPU's index or UUID; this host has {labels(machine.gpus)}")
    return matches[0]


def get_gpu_count() -> int:
    """The working GPUs, whether CUDA_VISIBLE_DEVICES hides them or not."""
    return len(_machine().gpus)


def get_n_gpus() -> int:
    """The GPUs and MIG slices that may be used, and so how many workers start."""
    return len(Devices(_machine(), Options()).visible)


def get_gpu_count_mig(return_uuids: bool = False) -> int | tuple[int, list[str]]:
    uuids = [part.uuid for gpu in _machine().gpus for part in gpu.slices or ()]
    return (len(uuids), uuids) if return_uuids else len(uuids)


def get_gpu_uuid(device_index: Device = 0) -> str:
    return find_gpu(device_index).uuid


def get_gpu_handle(device_id: Device = 0) -> Any:
    """NVML's handle. For a MIG slice, its parent's."""
    import pynvml

    index = find_gpu(device_id).index
    pynvml.nvmlInit()  # Left open, for the caller to use the handle.
    return pynvml.nvmlDeviceGetHandleByIndex(index)


def get_device_total_memory(device_index: Device = 0) -> int | None:
    """Bytes, or None if the GPU has no memory of its own."""
    gpu = find_gpu(device_index)
    return None if gpu.unified else gpu.memory


def has_device_memory_resource(device_index: Device = 0) -> bool:
    return not find_gpu(device_index).unified


def get_cpu_count() -> int:
    return os.cpu_count() or 1


def get_cpu_affinity(device_index: Device = None) -> list[int]:
    """The CPUs near a GPU. All of them, with a warning, if that is not known."""
    try:
        if near := find_gpu(device_index).cpus:
            return list(near)
        reason = f"the driver names no CPUs near GPU {device_index or 0}"
    except OptionError as error:
        reason = str(error)
    warnings.warn(f"taking every CPU: {reason}", RigWarning, stacklevel=2)
    return list(range(get_cpu_count()))


def unpack_bitmask(x: Iterable[int], mask_bits: int = 64) -> list[int]:
    """The places of the set bits in a list of words, the lowest word first."""
    words = list(x)
    if not all(isinstance(word, int) for word in words):
        raise TypeError(f"expected a list of integers, not {words!r}")
    return [n for n in range(len(words) * mask_bits) if words[n // mask_bits] >> n % mask_bits & 1]
