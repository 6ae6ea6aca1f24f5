"""Sizes of device memory, and RMM's log and count."""

import os
import sys
from typing import Any

from dask_cuda.utils.devices import Device, get_device_total_memory, has_device_memory_resource
from dask_rig import OptionError
from dask_rig.options import values


def parse_device_bytes(
    device_bytes: Any, device_index: Device = 0, alignment_size: int = 1
) -> int | None:
    """Bytes, from a number, text or a fraction of that GPU, rounded down. None for 0."""
    try:
        size = values.size(device_bytes)
    except ValueError as error:
        raise OptionError(f"bad size {device_bytes!r}: {error}") from None
    if isinstance(size, values.Share):
        if not (total := get_device_total_memory(device_index)):
            raise OptionError(
                f"GPU {device_index} has no known memory of its own to take a fraction of; "
                "give the size in bytes"
            )
        size = size.of(total)
    return None if size is None else size - size % alignment_size


def parse_device_memory_limit(
    device_memory_limit: Any, device_index: Device = 0, alignment_size: int = 1
) -> int | None:
    """As `parse_device_bytes`, with "default" for 80% of the GPU and "auto" for all of it."""
    if device_memory_limit in ("auto", "default"):
        if not has_device_memory_resource(device_index):
            return None
        device_memory_limit = values.device_memory(device_memory_limit)
    return parse_device_bytes(device_memory_limit, device_index, alignment_size)


def get_rmm_log_file_name(
    dask_worker: Any, logging: bool = False, log_directory: str | None = None
) -> str | None:
    if not logging:
        return None
    name = str(getattr(dask_worker, "name", "scheduler")).rpartition("/")[2]
    return os.path.join(log_directory or "", f"rmm_log_{name}.txt")


def get_rmm_device_memory_usage() -> int | None:
    """The bytes that RMM has handed out in this process, or None if it is not counting."""
    rmm = sys.modules.get("rmm")
    resource = rmm and rmm.mr.get_current_device_resource()
    while rmm and resource is not None:
        if isinstance(resource, rmm.mr.TrackingResourceAdaptor):
            return int(resource.get_allocated_bytes())
        if isinstance(resource, rmm.mr.StatisticsResourceAdaptor):
            return int(resource.allocation_counts.current_bytes)
        resource = getattr(resource, "upstream_mr", None)
    return None
