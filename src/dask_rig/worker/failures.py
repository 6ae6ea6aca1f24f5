"""What a GPU worker does about a task that failed for want of device memory."""

import gc
import os
import traceback

from dask.utils import format_bytes

from dask_rig.errors import DeviceMemoryError
from dask_rig.machine import Gpu, amd
from dask_rig.machine.nvidia import optional
from dask_rig.store import Store
from dask_rig.store.adapters.registry import release_caches
from dask_rig.store.out_of_memory import chain_of


def release_frames(error: BaseException) -> None:
    """A traceback's local variables would keep device arrays until the future is released."""
    for link in chain_of(error):
        traceback.clear_frames(link.__traceback__)


def empty_device(store: Store, gpu: Gpu, spill: bool = True) -> str:
    """Free what the task left, and spill all that can be. Returns what held the GPU before."""
    gc.collect()
    holders = _holders(store, gpu)
    if spill:
        store.tiers.spill_from_device()
    else:
        release_caches()
    return holders


def _holders(store: Store, gpu: Gpu) -> str:
    results = store.usage()["device"]
    parts = [f"this worker's results held {format_bytes(results)}"]
    handle = gpu.vendor == "nvidia" and optional("nvmlDeviceGetHandleByUUID", gpu.uuid)
    if gpu.vendor == "amd" and (used := amd.read(gpu).memory_used) is not None:
        parts.append(f"everything else {format_bytes(max(0, used - results))}")
    listed = (handle and optional("nvmlDeviceGetComputeRunningProcesses", handle)) or []
    sizes = {process.pid: process.usedGpuMemory or 0 for process in listed}
    if os.getpid() in sizes:
        rest = max(0, sizes.pop(os.getpid()) - results)
        parts.append(f"its context, caches and other arrays {format_bytes(rest)}")
    parts += [f"process {pid} {format_bytes(size)}" for pid, size in sizes.items()]
    total = f" of {format_bytes(gpu.memory)}" if gpu.memory else ""
    return f"GPU {gpu.label}{total} is out of memory: {', '.join(parts)}"


def explained(error: BaseException, holders: str, advice: str) -> DeviceMemoryError:
    original = f"{type(error).__name__}: {error}"
    clearer = DeviceMemoryError(f"{holders}. {advice} The library said: {original[:1000]}")
    clearer.__cause__ = error
    return clearer.with_traceback(error.__traceback__)


def advice_for_task(was_retried: bool) -> str:
    if was_retried:
        return (
            "retry_on_oom spilled the results that it could and ran the task again, and it "
            "still did not fit; give it smaller inputs."
        )
    return (
        "With retry_on_oom=True (--retry-on-oom) the worker would spill its results and run "
        "the task once more; or lower device_memory_limit, or use smaller chunks."
    )


def advice_for_request(size: int) -> str:
    return (
        f"The task asked for {format_bytes(size)} at once, more than the whole of this worker's "
        "GPU memory, so neither spilling nor retry_on_oom can help; use smaller chunks."
    )


ADVICE_FOR_INPUTS = (
    "The task's inputs do not fit on it together, so retry_on_oom cannot help; use smaller "
    "chunks, or pass them as one list with jit_unspill=True, which loads each when it is used."
)
