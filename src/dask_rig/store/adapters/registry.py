"""The adapters in use."""

import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

from dask_rig.machine.cuda_driver import relaxed_capture_mode
from dask_rig.store.adapters.base import Adapter
from dask_rig.store.adapters.cupy import CupyAdapter
from dask_rig.store.adapters.jax import JaxAdapter
from dask_rig.store.adapters.numba import NumbaAdapter
from dask_rig.store.adapters.rapids import CudfAdapter, RmmAdapter
from dask_rig.store.adapters.torch import TorchAdapter
from dask_rig.store.synchronization import captures

logger = logging.getLogger("dask_rig.store")

_adapters: list[Adapter] = [
    *(CupyAdapter(), TorchAdapter(), NumbaAdapter(), RmmAdapter(), CudfAdapter(), JaxAdapter()),
]
_listeners: list[Callable[[Adapter], None]] = []


def register_adapter(adapter: Adapter | type[Adapter]) -> None:
    """Teach this process's store another array library. The latest adapter is asked first.

    Call it in each worker, from a preload, a plugin or `client.run`.
    """
    adapter = adapter() if isinstance(adapter, type) else adapter
    if not isinstance(adapter, Adapter):
        raise TypeError(f"expected a dask_rig.store.Adapter, not {adapter!r}")
    if all(type(known) is not type(adapter) for known in _adapters):
        _adapters.insert(0, adapter)
        _adapter_by_class.cache_clear()
        for listener in _listeners:
            listener(adapter)


def for_each_adapter(listener: Callable[[Adapter], None]) -> None:
    """Call this on every adapter, those registered later included."""
    _listeners.append(listener)
    for adapter in list(_adapters):
        listener(adapter)


def active_adapters() -> list[Adapter]:
    return [adapter for adapter in _adapters if adapter.is_active]


def release_caches(adapters: Iterable[Adapter] | None = None) -> None:
    """Not during a capture, whose graph may have been given cached memory."""
    if not (chosen := active_adapters() if adapters is None else list(adapters)):
        return
    with captures.excluded() as is_clear, relaxed_capture_mode():
        for adapter in chosen if is_clear else ():
            try:
                adapter.release_cache()
            except Exception:
                logger.debug("could not release the cache of %s", adapter.package, exc_info=True)


@functools.lru_cache(maxsize=4096)
def _adapter_by_class(cls: type) -> Adapter | None:
    return next((adapter for adapter in _adapters if adapter.handles(cls)), None)


adapter_for: Callable[[type], Adapter | None] = _adapter_by_class


def device_adapter(value: Any) -> Adapter | None:
    """The adapter that takes this very value apart, if there is one."""
    adapter = adapter_for(type(value))
    return adapter if adapter is not None and adapter.is_on_device(value) else None
