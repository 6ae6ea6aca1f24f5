"""What a worker tells Dask about its GPUs, its memory and its processes."""

from collections.abc import Sequence
from typing import Any

from distributed import Worker
from distributed.utils import offload

from dask_rig._upstream import gpu_metrics, patches
from dask_rig.machine import Gpu, vendors
from dask_rig.machine.records import Reading
from dask_rig.process.shared_page import SharedPage
from dask_rig.transfer.traffic import received
from dask_rig.worker.freed_memory import FreedMemory


def watch_gpu(gpu: Gpu | None) -> None:
    """Point Dask's GPU metrics at this GPU, by UUID. A refused query reads as None."""
    if gpu is None:
        gpu_metrics.report_no_gpu()
        return
    identity = {"memory-total": gpu.memory, "name": gpu.name}
    gpu_metrics.report_gpu(identity.copy, lambda: _as_dask_does(vendors.read(gpu)))


def _as_dask_does(reading: Reading) -> dict[str, Any]:
    return {"utilization": reading.utilization, "memory-used": reading.memory_used}


def add_to_heartbeats(
    worker: Worker, gpus: Sequence[Gpu], page: SharedPage, freed: FreedMemory | None
) -> None:
    """The figures that `dask_rig.monitor` shows, beside the store's own."""

    def readings() -> dict[str, Any]:
        each = [vendors.read(gpu) for gpu in gpus]
        by_uuid = {gpu.uuid: list(reading) for gpu, reading in zip(gpus, each, strict=True)}
        mute = [gpu for gpu, reading in zip(gpus, each, strict=True) if reading == Reading()]
        lost = [gpu.uuid for gpu in mute if vendors.is_lost(gpu)]
        return {**_as_dask_does(each[0]), "by-uuid": by_uuid, "lost": lost}

    def figures(_: Worker) -> dict[str, Any]:
        traffic = dict(getattr(worker.data, "cumulative_metrics", {}))
        moved = {move: int(amount) for (move, unit), amount in traffic.items() if unit == "bytes"}
        own = {"children": page.children, "moved": moved, "received": dict(+received)}
        return own if (kept := freed and freed.kept) is None else {**own, "kept": kept}

    worker.metrics["rig_worker"] = figures
    # A gang replaces this. Adding it then could break a heartbeat that was under way.
    worker.metrics["rig_gang"] = lambda _: None
    if gpus:
        # In place of Dask's own, so that the driver is asked no more often than before.
        worker.metrics["gpu"] = lambda _: offload(readings)


def count_tree_memory(worker: Worker, page: SharedPage) -> None:
    """Spilling, pausing and the dashboard all read this one method.

    The keeper measures the tree; adding its offset to a fresh RSS keeps the figure
    exact while the worker spills.
    """
    patches.apply(
        patches.TREE_MEMORY,
        worker.monitor,
        get_process_memory=lambda own: lambda: max(0, own() + page.memory_offset),
    )
