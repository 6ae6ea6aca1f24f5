"""Building a GPU worker's store from its slot and Dask's settings."""

import math
import sys
from typing import Any

import dask.config
from dask.utils import parse_bytes

from dask_rig._upstream.distributed import get_compression_settings
from dask_rig.import_hooks import when_imported
from dask_rig.machine import cuda_driver
from dask_rig.options import Options
from dask_rig.planning import Slot
from dask_rig.store import Adapter, Store, lazy, serialization
from dask_rig.store.adapters.registry import for_each_adapter, release_caches
from dask_rig.store.limits import Limits
from dask_rig.store.synchronization import activity, captures


def store_argument(slot: Slot, options: Options) -> tuple[type[Store], dict[str, Any]]:
    """For `Worker(data=)`."""
    target = dask.config.get("distributed.worker.memory.target")
    max_spill = dask.config.get("distributed.worker.memory.max-spill")
    limits = Limits(
        device=slot.device_memory_limit or math.inf,
        host=slot.memory_limit * target if slot.memory_limit and target else math.inf,
        disk=math.inf if max_spill is False else parse_bytes(max_spill),
        pinned=slot.pinned_memory_limit or 0,
        unified=slot.gpus[0].unified,
        gpus=len(slot.gpus),
        share=(slot.gpus[0].memory or math.inf) / slot.sharers,
    )
    return Store, {
        "limits": limits,
        "compression": get_compression_settings("distributed.worker.memory.spill-compression"),
        "jit_unspill": options.jit_unspill,
        "log_spilling": options.log_spilling,
    }


def connect_store(store: Store) -> None:
    """Have arriving values, and the libraries' failed allocations, make room through it."""
    serialization.process.copier = store.tiers.copier
    serialization.process.allocate = store.tiers.allocate
    activity.devices = range(store.tiers.limits.gpus)

    if store.jit_unspill:
        when_imported("jax", lazy.as_pytrees_in_jax)
        when_imported("torch", lazy.as_pytrees_in_torch)

    def hook(adapter: Adapter) -> None:
        when_imported(adapter.package, lambda: _watch_captures(adapter))
        # A library that cannot copy for itself is CUDA's alone, and its hook would call that.
        if (
            cuda_driver.own_device.vendor == "amd"
            and type(adapter).copy_to_host is Adapter.copy_to_host
        ):
            return
        if adapter.can_hook_allocator:
            when_imported(adapter.package, lambda: adapter.hook_allocator(store.tiers.make_room))
        elif adapter.package and adapter.package not in sys.modules:
            # The task that imports it has started already, with other caches left as they were.
            when_imported(adapter.package, release_caches)

    for_each_adapter(hook)


def _watch_captures(adapter: Adapter) -> None:
    if methods := adapter.capture_methods():
        captures.watch(*methods)
