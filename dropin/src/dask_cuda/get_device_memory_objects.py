"""The device allocations that a value keeps alive."""

from typing import Any, NamedTuple

from dask_rig.store.traversal import footprint


class DeviceMemoryId(NamedTuple):
    #: The allocation's address.
    id: int
    nbytes: int


def get_device_memory_ids(obj: Any) -> set[DeviceMemoryId]:
    """Views of one buffer count once."""
    return {DeviceMemoryId(*allocation) for allocation in footprint(obj).allocations.items()}


get_device_memory_objects = get_device_memory_ids
