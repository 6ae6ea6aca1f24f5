"""Setting up a GPU worker's allocators.

In order: RMM's stack, the libraries that use it, cuDF's own spilling, the caps of a
worker that shares its GPU, and last the store's out-of-memory hooks, which wrap
whatever came before.
"""

import atexit
import os
import threading
import time
from typing import Any

from dask_rig.import_hooks import when_imported
from dask_rig.options import DECLARATIONS, Options
from dask_rig.planning import Slot

# Of a worker's share, what rmm_async keeps when idle. RMM's own default is all that it ever took.
_ASYNC_CACHE = 1 / 16
_FLUSH_SECONDS = 0.5

_rmm_logs: list[Any] = []


def _share(slot: Slot) -> int | None:
    return slot.gpus[0].memory // slot.sharers if slot.gpus and slot.gpus[0].memory else None


def rmm_stack(slot: Slot, options: Options) -> list[tuple[str, dict[str, Any]]]:
    """The classes in `rmm.mr` and their arguments, each on top of the one before."""
    stack: list[tuple[str, dict[str, Any]]]
    share = _share(slot)
    cap = share if slot.sharers > 1 and not options.rmm_managed_memory else None
    if options.rmm_async:
        sizes = {"initial_pool_size": slot.rmm_pool_size}
        sizes["release_threshold"] = slot.rmm_release_threshold or (
            share and int(share * _ASYNC_CACHE)
        )
        stack = [("CudaAsyncMemoryResource", sizes)]
        cap = slot.rmm_maximum_pool_size or cap
    else:
        base = "ManagedMemoryResource" if options.rmm_managed_memory else "CudaMemoryResource"
        stack = [(base, {})]
        if slot.rmm_pool_size:
            sizes = {"initial_pool_size": slot.rmm_pool_size}
            sizes["maximum_pool_size"] = slot.rmm_maximum_pool_size
            stack.append(("PoolMemoryResource", sizes))
            cap = None  # The planner has given the pool a maximum.
    if cap:
        stack.append(("LimitingResourceAdaptor", {"allocation_limit": cap}))
    if options.rmm_log_directory:
        name = f"rmm_log_{slot.name}.txt".replace(os.sep, "_")
        log = {"log_file_name": os.path.join(options.rmm_log_directory, name)}
        stack.append(("LoggingResourceAdaptor", log))
    if options.rmm_track_allocations:
        stack.append(("TrackingResourceAdaptor", {}))
    return [] if stack == [("CudaMemoryResource", {})] else stack


def _install(stack: list[tuple[str, dict[str, Any]]], on_current: bool = False) -> None:
    import rmm.mr

    below = [rmm.mr.get_current_device_resource()] if on_current else []
    for name, arguments in stack:
        below = [getattr(rmm.mr, name)(*below, **arguments)]
        if name == "LoggingResourceAdaptor":
            _keep_flushed(below[0])
    rmm.mr.set_current_device_resource(below[0])


def _keep_flushed(log: Any) -> None:
    """RMM writes its log out only when it is destroyed, which in a worker is never."""

    def flush_for_ever() -> None:
        while True:
            time.sleep(_FLUSH_SECONDS)
            log.flush()

    _rmm_logs.append(log)
    atexit.register(log.flush)
    threading.Thread(target=flush_for_ever, name="dask-rig-rmm-log", daemon=True).start()


def flush_rmm_logs() -> None:
    for log in _rmm_logs:
        log.flush()


def set_up_allocators(slot: Slot, options: Options) -> None:
    if options.rmm_log_directory:
        os.makedirs(options.rmm_log_directory, exist_ok=True)
    stack = rmm_stack(slot, options)
    if stack and any(getattr(options, n) for n in DECLARATIONS if DECLARATIONS[n].needs == "rmm"):
        _install(stack)
    elif stack and slot.vendor == "nvidia":
        # Only a sharer's cap. cuDF allocates through RMM, and makes CuPy do so too.
        when_imported("rmm", lambda: _install(stack[1:], on_current=True))
    if slot.gpus and slot.sharers == 1:
        # With this set, as it is for the template's sake, cudf.pandas makes no pool.
        when_imported("cudf.pandas", lambda: os.environ.pop("RAPIDS_NO_INITIALIZE", None))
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
    if slot.sharers > 1 and "torch" not in on_rmm and options.create_cuda_context:
        when_imported("torch", lambda: cap_torch(1 / slot.sharers))


def cap_torch(fraction: float) -> None:
    """For a worker, a rank or a step's process. CuPy and JAX are capped by variables."""
    import torch

    if (torch.version.cuda or torch.version.hip) and torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(fraction, 0)
