"""The adapters in use, and finding device values inside others."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from distributed.sizeof import safe_sizeof

from dask_rig.store.adapters.base import Adapter
from dask_rig.store.adapters.cupy import CupyAdapter
from dask_rig.store.adapters.numba import NumbaAdapter
from dask_rig.store.adapters.rapids import CudfAdapter, RmmAdapter
from dask_rig.store.adapters.torch import TorchAdapter

logger = logging.getLogger("dask_rig.store")

_adapters: list[Adapter] = [
    *(CupyAdapter(), TorchAdapter(), NumbaAdapter(), RmmAdapter(), CudfAdapter()),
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
    for adapter in active_adapters() if adapters is None else adapters:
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


def _may_hold_others(cls: type) -> bool:
    is_container = issubclass(cls, list | tuple | dict) or dataclasses.is_dataclass(cls)
    return is_container or adapter_for(cls) is not None


def _levels(value: Any) -> Iterator[tuple[list[Any], list[Any]]]:
    """Level by level, its device values and everything else.

    Big lists of plain things are common, so those are passed over at C speed.
    """
    level, seen = [value], set()
    while level:
        kinds = {cls for cls in set(map(type, level)) if _may_hold_others(cls)}
        found: list[Any] = []
        inner: list[Any] = []
        for item in itertools.compress(level, map(kinds.__contains__, map(type, level))):
            if id(item) in seen:
                continue
            seen.add(id(item))
            if adapter := adapter_for(type(item)):
                if adapter.is_on_device(item):
                    found.append(item)
                else:
                    inner += adapter.contents(item)
            elif isinstance(item, list | tuple | dict):
                inner += item.values() if isinstance(item, dict) else item
            else:
                inner += [getattr(item, field.name, None) for field in dataclasses.fields(item)]
        yield found, level
        level = inner


def device_values(value: Any) -> list[Any]:
    if not any(adapter.is_active for adapter in _adapters):
        return []
    return [item for found, _ in _levels(value) for item in found]


class Footprint(NamedTuple):
    host: int
    #: Sizes by address, so that views of one buffer count once.
    allocations: dict[int, int]
    adapters: frozenset[Adapter]
    #: Device memory that its own library spills, and that no tier is charged for.
    elsewhere: int = 0

    @property
    def total(self) -> int:
        return self.host + self.device + self.elsewhere

    @property
    def device(self) -> int:
        return sum(self.allocations.values())


def footprint(value: Any) -> Footprint:
    """Never raises: a value that cannot be understood is kept as a host value."""
    try:
        if (adapter := adapter_for(type(value))) and adapter.spills_itself(value):
            return Footprint(0, {}, frozenset(), safe_sizeof(value))
        if found := device_values(value):
            return _device_footprint(value, found)
    except Exception:
        logger.warning("could not measure a %s", type(value).__name__, exc_info=True)
    return Footprint(safe_sizeof(value), {}, frozenset())


def _device_footprint(value: Any, found: list[Any]) -> Footprint:
    allocations: dict[int, int] = {}
    adapters = set()
    for item in found:
        adapter = adapter_for(type(item))
        assert adapter is not None
        adapters.add(adapter)
        for pointer, size, *_ in adapter.allocations(item):
            allocations[pointer] = max(size, allocations.get(pointer, 0))
    others = (item for _, level in _levels(value) for item in level if not device_adapter(item))
    host = sum(item.__sizeof__() if _is_opened(item) else safe_sizeof(item) for item in others)
    return Footprint(host, allocations, frozenset(adapters))


def _is_opened(item: Any) -> bool:
    """Whether its contents are on the next level, to be counted there."""
    return _may_hold_others(type(item)) and not hasattr(item, "nbytes")
