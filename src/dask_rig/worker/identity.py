"""What a worker tells the scheduler about itself when it joins."""

import socket
from typing import TypedDict

from dask_rig.machine import Gpu
from dask_rig.options import Options
from dask_rig.planning import Slot


class GpuInfo(TypedDict):
    index: int
    uuid: str
    mask_name: str
    label: str
    name: str
    vendor: str
    memory: int | None
    is_slice: bool


class WorkerGpuInfo(GpuInfo):
    #: The GPU is in exclusive mode, and this worker's context keeps other processes off it.
    is_locked: bool


class WorkerInfo(TypedDict):
    hostname: str
    launcher: str
    device_memory_limit: int | None
    gpus: list[WorkerGpuInfo]


class SlotInfo(TypedDict):
    launcher: str
    gpus: list[GpuInfo]
    restarts: int


def introduction(slot: Slot, options: Options, launcher: str, has_mps: bool) -> WorkerInfo:
    """What the scheduler keeps of this worker, in `WorkerState.extra["rig"]`."""
    holds_context = options.create_cuda_context and not has_mps
    return {
        "hostname": socket.gethostname(),
        "launcher": launcher,
        "device_memory_limit": slot.device_memory_limit,
        "gpus": [
            {
                **_described(gpu),
                "is_locked": gpu.compute_mode == "exclusive_process" and holds_context and not n,
            }
            for n, gpu in enumerate(slot.gpus)
        ],
    }


def slot_facts(slot: Slot, launcher: str, restarts: int) -> SlotInfo:
    """For the event of a worker's end, since a stock scheduler forgets its `WorkerInfo`."""
    return {"launcher": launcher, "gpus": list(map(_described, slot.gpus)), "restarts": restarts}


def _described(gpu: Gpu) -> GpuInfo:
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "mask_name": gpu.mask_name,
        "label": gpu.label,
        "name": gpu.name,
        "vendor": gpu.vendor,
        "memory": gpu.memory,
        "is_slice": gpu.is_slice,
    }
