"""What a worker tells Dask about its card and its memory."""

from typing import Any

from distributed import Worker

from dask_rig import distributed_internals
from dask_rig.machine import Gpu
from dask_rig.machine.nvidia import optional
from dask_rig.worker.board import Board


def watch_gpu(gpu: Gpu | None) -> None:
    """Point Dask's GPU metrics at this card, by UUID. A refused query reads as None."""
    if gpu is None:
        distributed_internals.report_no_gpu()
        return

    def readings() -> dict[str, Any]:
        handle = optional("nvmlDeviceGetHandleByUUID", gpu.uuid)
        rates = handle and optional("nvmlDeviceGetUtilizationRates", handle)
        memory = handle and optional("nvmlDeviceGetMemoryInfo", handle)
        return {
            "utilization": getattr(rates, "gpu", None),
            "memory-used": getattr(memory, "used", None),
        }

    identity = {"memory-total": gpu.memory, "name": gpu.name}
    distributed_internals.report_gpu(identity.copy, readings)


def count_tree_memory(worker: Worker, board: Board) -> None:
    """Spilling, pausing and the dashboard all read this one method.

    The keeper measures the tree; adding its offset to a fresh RSS keeps the figure
    exact while the worker spills.
    """
    own_memory = worker.monitor.get_process_memory
    vars(worker.monitor)["get_process_memory"] = lambda: max(0, own_memory() + board.memory_offset)
