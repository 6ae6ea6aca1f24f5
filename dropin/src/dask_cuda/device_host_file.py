"""`DeviceHostFile`: dask-rig's store, with dask-cuda's constructor and attributes."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from dask.utils import parse_bytes
from distributed import Worker, WorkerPlugin

from dask_rig._upstream.distributed import get_compression_settings
from dask_rig.store import Store
from dask_rig.store.limits import Limits

_MOVES = {
    "device-to-host": "Device to Host",
    "host-to-device": "Host to Device",
    "disk-write": "Host to Disk",
    "disk-read": "Disk to Host",
}


class Tier(Mapping[Hashable, Any]):
    """The values whose highest copy is in one of these tiers. Reading one brings it back."""

    def __init__(self, store: Store, *names: str) -> None:
        self._store, self._names = store, names

    def __contains__(self, key: object) -> bool:
        try:
            return self._store.tier_of(key) in self._names
        except KeyError:
            return False

    def __iter__(self) -> Iterator[Hashable]:
        return iter([key for key in self._store if key in self])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, key: Hashable) -> Any:
        if key not in self:
            raise KeyError(key)
        return self._store[key]


class Buffer(Tier):
    """A tier with those below it, in the shape of zict's class of this name."""

    def __init__(self, store: Store, limit: float, *names: str) -> None:
        super().__init__(store, *names)
        self.n = None if limit == math.inf else int(limit)
        self.fast, self.slow = Tier(store, names[0]), Tier(store, *names[1:])


class DeviceHostFile(Store):
    """Values across device, host and disk, the least recently used leaving first.

    Limits are bytes or text such as "5GB", and None for no limit.
    """

    _loads_lazily = False
    # dask-rig's own worker waits for the store's thread before each task. Nothing else
    # would, so a store that is made directly spills before each call returns.
    _stands_alone = False

    def __init__(
        self,
        worker_local_directory: str,
        *,
        device_memory_limit: int | str | None = None,
        memory_limit: int | str | None = None,
        log_spilling: bool = False,
    ) -> None:
        limits = Limits(
            device=math.inf if device_memory_limit is None else parse_bytes(device_memory_limit),
            host=parse_bytes(memory_limit or 0) or math.inf,
        )
        super().__init__(
            worker_local_directory,
            limits,
            compression=get_compression_settings("distributed.worker.memory.spill-compression"),
            jit_unspill=self._loads_lazily,
            log_spilling=log_spilling,
        )
        self._stands_alone = True

    def _later(self, chore: Callable[[], object]) -> None:
        if self._stands_alone:
            chore()
        else:
            super()._later(chore)

    def evict(self) -> int:
        """Move one value from the host to disk. Returns its size, or -1 if none could go."""
        if not self._stands_alone:
            return super().evict()
        before = self.tiers.accounting.host
        return max(0, before - self.tiers.accounting.host) if self.tiers.evict_from_host() else -1

    @property
    def device(self) -> Tier:
        return Tier(self, "device")

    @property
    def host(self) -> Tier:
        return Tier(self, "host")

    @property
    def disk(self) -> Tier:
        return Tier(self, "disk")

    @property
    def device_buffer(self) -> Buffer:
        return Buffer(self, self.tiers.limits.device, "device", "host", "disk")

    @property
    def host_buffer(self) -> Buffer:
        return Buffer(self, self.tiers.limits.host, "host", "disk")

    @property
    def disk_func_path(self) -> str:
        return self.tiers.disk.folder

    def get_total_spilling_time(self) -> dict[str, float]:
        """Seconds, for each kind of move."""
        spent = self.cumulative_metrics
        return {
            f"Total spilling time from {route}": spent.get((move, "seconds"), 0.0)
            for move, route in _MOVES.items()
        }


class StoreViews(WorkerPlugin):
    """Makes a dask-rig worker's own store a DeviceHostFile, which adds no state to it."""

    name = "dask-cuda-store-views"

    def setup(self, worker: Worker) -> None:
        from dask_cuda.proxify_host_file import ProxifyHostFile

        if type(store := worker.data) is Store:
            store.__class__ = ProxifyHostFile if store.jit_unspill else DeviceHostFile
