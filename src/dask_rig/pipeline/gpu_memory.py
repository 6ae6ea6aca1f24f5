"""Getting GPU memory back, after a failed call or a finished step."""

import gc
import traceback

from dask_rig.errors import DeviceMemoryError


def release_if_out_of_memory(error: Exception) -> bool:
    """The failed call's local variables would keep its arrays on the GPU."""
    from dask_rig.store.out_of_memory import chain_of, is_out_of_memory

    if not (isinstance(error, DeviceMemoryError) or is_out_of_memory(error)):
        return False
    for link in chain_of(error):
        traceback.clear_frames(link.__traceback__)
    return True


def give_back_memory() -> None:
    from dask_rig.store.adapters.registry import release_caches

    gc.collect()
    release_caches()
