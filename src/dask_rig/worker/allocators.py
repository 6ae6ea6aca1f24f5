"""Setting up a GPU worker's allocators.

In order: RMM's stack, the libraries that use it, cuDF's own spilling, the caps of a
worker that shares its card, and last the store's out-of-memory hooks, which wrap
whatever came before.
"""

import os
from typing import Any

from dask_rig.options import Options
from dask_rig.planning import Slot
from dask_rig.worker.import_hooks import when_imported


def rmm_stack(slot: Slot, options: Options) -> list[tuple[str, dict[str, Any]]]:
    """The classes in `rmm.mr` and their arguments, each on top of the one before."""
    stack: list[tuple[str, dict[str, Any]]]
    if options.rmm_async:
        sizes = {"initial_pool_size": slot.rmm_pool_size}
        sizes["release_threshold"] = slot.rmm_release_threshold
        stack = [("CudaAsyncMemoryResource", sizes)]
        if slot.rmm_maximum_pool_size:
            limit = {"allocation_limit": slot.rmm_maximum_pool_size}
            stack.append(("LimitingResourceAdaptor", limit))
    else:
        base = "ManagedMemoryResource" if options.rmm_managed_memory else "CudaMemoryResource"
        stack = [(base, {})]
        if slot.rmm_pool_size:
            sizes = {"initial_pool_size": slot.rmm_pool_size}
            sizes["maximum_pool_size"] = slot.rmm_maximum_pool_size
            stack.append(("PoolMemoryResource", sizes))
    if options.rmm_log_directory:
        name = f"rmm_log_{slot.name}.txt".replace(os.sep, "_")
        log = {"log_file_name": os.path.join(options.rmm_log_directory, name)}
        stack.append(("LoggingResourceAdaptor", log))
    if options.rmm_track_allocations:
        stack.append(("TrackingResourceAdaptor", {}))
    return [] if stack == [("CudaMemoryResource", {})] else stack


def set_up_allocators(slot: Slot, options: Options) -> None:
    if stack := rmm_stack(slot, options):
        import rmm.mr

        if options.rmm_log_directory:
            os.makedirs(options.rmm_log_directory, exist_ok=True)
        below: list[Any] = []
        for name, arguments in stack:
            below = [getattr(rmm.mr, name)(*below, **arguments)]
        rmm.mr.set_current_device_resource(below[0])
    on_rmm = options.rmm_allocator_external_lib_list or ()
    if "cupy" in on_rmm:
        import cupy
        from rmm.allocators.cupy import rmm_cupy_allocator

        cupy.cuda.set_allocator(rmm_cupy_allocator)
    if "torch" in on_rmm:
        import torch
        from rmm.allocators.torch import rmm_torch_allocator

        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    if options.enable_cudf_spill or options.cudf_spill_stats:
        import cudf

        cudf.set_option("spill", options.enable_cudf_spill)
        cudf.set_option("spill_stats", options.cudf_spill_stats)
    if slot.sharers > 1 and "XLA_PYTHON_CLIENT_MEM_FRACTION" in os.environ:
        del os.environ["XLA_CLIENT_MEM_FRACTION"]  # JAX refuses both; the user's own stands.
    # CuPy and JAX are capped by variables, which the planner sets.
    if slot.sharers > 1 and "torch" not in on_rmm and options.create_cuda_context:
        when_imported("torch", lambda: _cap_torch(1 / slot.sharers))


def _cap_torch(fraction: float) -> None:
    import torch

    if (torch.version.cuda or torch.version.hip) and torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(fraction, 0)
