"""What the GPU really holds, beyond the bytes of the stored arrays."""

import logging
import math

from dask_rig.machine.cuda_driver import device_memory, free_device_memory
from dask_rig.store.adapters.base import Adapter, Holdings
from dask_rig.store.adapters.registry import active_adapters, release_caches

logger = logging.getLogger("dask_rig.store")

# How much of the memory within its reach a worker fills, unless its limit asks for more.
_USUAL_FILL = 0.8
# A cache below this part of the free memory is in nobody's way, and saves its library time.
_HARMLESS_CACHE = 1 / 16


def _holdings() -> dict[Adapter, Holdings]:
    found = {}
    for adapter in active_adapters():
        try:
            found[adapter] = adapter.holdings()
        except Exception:
            logger.debug("could not read the allocator of %s", adapter.package, exc_info=True)
    return found


class DeviceUsage:
    """Asking the libraries can block, so the event loop reads `room` as it last stood."""

    def __init__(self, limit: float, share: float) -> None:
        self._limit, self._share = limit, share
        self._fill = max(_USUAL_FILL, limit / share)
        #: How many bytes of arrays may be on the device.
        self.room = limit

    def could_ever_hold(self, size: float) -> bool:
        return size <= min(self._share, device_memory()[1] or math.inf)

    def measure(self, stored: int) -> None:
        """`stored` is the bytes of the arrays that are there now."""
        if not stored or self._limit == math.inf:
            self.room = self._limit
            return
        holdings = _holdings()
        used = sum(each.used for each in holdings.values())
        slack = max(0, sum(each.reserved for each in holdings.values()) - used)
        # Arrays that are not stored, such as a resident model, bear their part of it.
        slack = slack * stored // max(stored, used)
        limit = self._limit
        # Such a library fails when the GPU is full, so the context, that model and
        # other processes must not use up what the limit leaves for tasks.
        if any(not adapter.can_hook_allocator for adapter in holdings):
            free, total = device_memory()
            in_pools = sum(each.pool for each in holdings.values())
            ceiling = min(each.ceiling for each in holdings.values())
            reach = free + slack + max(stored, in_pools) if total else math.inf
            limit = min(limit, self._fill * min(reach, ceiling))
        self.room = limit - slack


def clear_caches_for_others() -> None:
    """Before a task: a library that cannot ask for room must not find it in another's cache."""
    active = active_adapters()
    unhooked = {adapter for adapter in active if not adapter.can_hook_allocator}
    if len(active) < 2 or not unhooked:
        return
    for adapter, held in _holdings().items():
        cache = held.reserved - held.used
        if cache > 0 and unhooked - {adapter} and cache > _HARMLESS_CACHE * free_device_memory():
            release_caches([adapter])
