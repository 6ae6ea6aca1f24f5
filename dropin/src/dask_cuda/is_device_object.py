"""`is_device_object`. The store asks its adapters instead, so registering here moves nothing."""

from typing import Any

from dask.utils import Dispatch

from dask_cuda.is_spillable_object import is_spillable_object
from dask_rig.store.traversal import device_values

is_device_object = Dispatch(name="is_device_object")


def _holds_device_memory(value: Any) -> bool:
    if isinstance(value, list | tuple | set | frozenset | dict):
        return any(map(is_device_object, value.values() if isinstance(value, dict) else value))
    # The adapters first: the attribute raises on a torch tensor that requires grad.
    found = device_values(value) or is_spillable_object(value)
    return bool(found) or hasattr(value, "__cuda_array_interface__")


is_device_object.register(object, _holds_device_memory)
