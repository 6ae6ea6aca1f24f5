"""CUDA_VISIBLE_DEVICES as text and as lists. These do not ask whether its devices exist."""

import os
from collections.abc import Iterable

from dask_cuda.utils.devices import get_gpu_count
from dask_rig import OptionError


def parse_cuda_visible_device(dev: int | str) -> int | str:
    """One entry: an index as a number, or a UUID as it is."""
    if isinstance(dev, str) and dev.strip().startswith(("GPU-", "MIG-")):
        return dev.strip()
    try:
        return int(dev)
    except ValueError:
        raise OptionError(
            f"{dev!r} cannot be in CUDA_VISIBLE_DEVICES; give an index, GPU-UUID or MIG-UUID"
        ) from None


def cuda_visible_devices(i: int, visible: Iterable[int | str] | None = None) -> str:
    """The mask of worker `i`: the visible devices, starting from its own."""
    if visible is None and (mask := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        visible = map(parse_cuda_visible_device, filter(str.strip, mask.split(",")))
    entries = [str(entry) for entry in (range(get_gpu_count()) if visible is None else visible)]
    return ",".join([*entries[i:], *entries[:i]])


def nvml_device_index(i: int, CUDA_VISIBLE_DEVICES: str | list[int | str]) -> int | str:
    """Entry `i` of a mask."""
    if isinstance(CUDA_VISIBLE_DEVICES, list):
        return CUDA_VISIBLE_DEVICES[i]
    if not isinstance(CUDA_VISIBLE_DEVICES, str):
        raise OptionError(f"expected a mask as text or a list, not {CUDA_VISIBLE_DEVICES!r}")
    return parse_cuda_visible_device(CUDA_VISIBLE_DEVICES.split(",")[i])
