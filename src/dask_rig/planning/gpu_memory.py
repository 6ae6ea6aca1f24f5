"""A GPU worker's allocator sizes and caps, and its UCX device."""

from typing import Any

from dask_rig.errors import OptionError
from dask_rig.machine import Machine
from dask_rig.options import Options
from dask_rig.options.values import LEAST_DEVICE_MEMORY, Share, lacks_unit, unit_advice
from dask_rig.planning.placement import Placement
from dask_rig.planning.records import Diagnostics, counted
from dask_rig.planning.shares import readable

_RMM_SIZES = ("rmm_pool_size", "rmm_maximum_pool_size", "rmm_release_threshold")
_RMM_ALIGNMENT = 256


def check_allocators(options: Options, diagnostics: Diagnostics) -> None:
    if options.enable_nvlink and not (options.rmm_pool_size or options.rmm_async):
        diagnostics.warn(
            "NVLink without an RMM pool is slow, since each new allocation must be mapped by "
            "its peer; set rmm_pool_size"
        )
    if options.rmm_async and options.rmm_pool_size:
        diagnostics.warn(
            "with rmm_async, rmm_pool_size only warms the pool and reserves nothing; drop it, "
            "or use rmm_release_threshold"
        )


def check_bare_sizes(options: Options, diagnostics: Diagnostics) -> None:
    """A worker runs with these however small they are, and tests use that to force spilling."""
    for name in ("device_memory_limit", "pinned_memory_limit", *_RMM_SIZES):
        if lacks_unit(size := getattr(options, name), LEAST_DEVICE_MEMORY):
            fix = "1.0 means the whole card" if size == 1 else unit_advice(size)
            diagnostics.warn(f"{name} is {counted(size, 'byte')}; {fix}")


def rmm_sizes(placement: Placement, sharers: int) -> dict[str, Any]:
    """In bytes, with fractions taken of the worker's share of its card."""
    sizes: dict[str, Any] = {}
    for name in _RMM_SIZES if placement.gpus else ():
        if (wanted := getattr(placement.options, name)) is None:
            continue
        gpu = placement.gpus[0]
        share = gpu.memory and gpu.memory // sharers
        if isinstance(wanted, Share) and not share:
            raise OptionError(f"the size of GPU {gpu.label} is unknown; give {name} in bytes")
        size = wanted.of(share or 0) if isinstance(wanted, Share) else wanted
        if size < _RMM_ALIGNMENT:
            raise OptionError(f"{name} is only {size} bytes; add a unit, or write 1.0 for the card")
        if (
            name == "rmm_pool_size"
            and share
            and size > share
            and not placement.options.rmm_managed_memory
        ):
            raise OptionError(
                f"rmm_pool_size {readable(size)} is more than a worker's {readable(share)} of GPU "
                f"{gpu.label}; lower it, or give a fraction"
            )
        sizes[name] = size - size % _RMM_ALIGNMENT
    if sizes.get("rmm_pool_size", 0) > sizes.get("rmm_maximum_pool_size", float("inf")):
        raise OptionError("rmm_pool_size is more than rmm_maximum_pool_size; raise the maximum")
    may_grow = sharers > 1 and "rmm_pool_size" in sizes and not placement.options.rmm_managed_memory
    if may_grow and placement.gpus[0].memory:
        own = placement.gpus[0].memory // sharers
        sizes.setdefault("rmm_maximum_pool_size", own - own % _RMM_ALIGNMENT)
    return sizes


def pinned_memory_limit(placement: Placement, host_share: int) -> int | None:
    wanted = placement.options.pinned_memory_limit
    if (
        not placement.gpus
        or placement.gpus[0].unified
        or placement.gpus[0].vendor == "amd"
        or wanted is None
    ):
        return None
    return wanted.of(host_share) if isinstance(wanted, Share) else int(min(wanted, host_share))


def sharing_caps(placement: Placement, sharers: int) -> dict[str, str]:
    """Variables that hold CuPy and JAX to a sharer's part of the card."""
    if sharers == 1:
        return {}
    memory = placement.gpus[0].memory
    return {
        "CUPY_GPU_MEMORY_LIMIT": str(memory // sharers) if memory else f"{100 // sharers}%",
        # JAX's default of three quarters, applied to the share.
        "XLA_CLIENT_MEM_FRACTION": f"{0.75 / sharers:.4f}",
    }


def net_device(placement: Placement, machine: Machine) -> tuple[dict[str, str], str | None]:
    """The variables that choose a worker's UCX device, and that device's interface."""
    choice = placement.options.ucx_net_devices
    if callable(choice):
        try:
            choice = choice(placement.gpus[0].index) if placement.gpus else None
        except Exception as error:
            label = placement.gpus[0].label
            raise OptionError(f"ucx_net_devices failed for GPU {label}: {error!r}") from error
        if placement.gpus and not (isinstance(choice, str) and choice.strip()):
            raise OptionError(f"ucx_net_devices must return a device's name, not {choice!r}")
    if choice is None:
        return {}, None
    first, is_adapter, _ = choice.split(",")[0].partition(":")
    interface = machine.infiniband.get(first, None if is_adapter or first == "all" else first)
    return {"UCX_NET_DEVICES": choice}, interface
