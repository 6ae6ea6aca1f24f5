"""Device values on a CPU worker: its tasks get host equivalents, and its peers the real thing."""

import contextvars
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, MutableMapping
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.comm.core import Comm
from distributed.utils import offload

from dask_rig._upstream import distributed as upstream
from dask_rig._upstream import patches
from dask_rig._upstream.distributed import Event
from dask_rig.store import serialization
from dask_rig.store.lazy import map_nested
from dask_rig.transfer.host_views import HostView, host_view_of

_is_sending = contextvars.ContextVar("is_sending", default=False)


def _only_the_network() -> dict[str, Any]:
    return {}


class Unwrapping(MutableMapping[Hashable, Any]):
    """Dask's own mapping, with each `HostView` opened as its reader needs."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __getitem__(self, key: Hashable) -> Any:
        value = self._data[key]
        if type(value) is not HostView:
            return value
        return value.current_form() if _is_sending.get() else value.expose()

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self._data[key] = value

    def __delitem__(self, key: Hashable) -> None:
        del self._data[key]

    def __contains__(self, key: object) -> bool:
        return key in self._data

    def __iter__(self) -> Iterator[Hashable]:
        yield from self._data

    def __len__(self) -> int:
        return len(self._data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._data, name)


class CpuTransfers:
    """Values come by fetch, gather or scatter. The methods are those of `GpuTransfers`."""

    def __init__(self, worker: Worker) -> None:
        self.has_device_values = False
        worker.handlers["rig_routes"] = _only_the_network

    def _wrap_all(self, data: dict[Key, Any]) -> None:
        self.has_device_values = True
        data.update({key: host_view_of(value) for key, value in data.items()})

    async def answer(
        self,
        keys: Collection[Key],
        peer: str | None,
        reply: Callable[[Collection[Key]], Awaitable[Any]],
    ) -> Any:
        reset = _is_sending.set(True)
        try:
            return await reply(keys)
        finally:
            _is_sending.reset(reset)

    async def fetch(
        self,
        peer: str,
        keys: Collection[Key],
        nbytes: int,
        ask: Callable[[Collection[Key]], Awaitable[Event]],
    ) -> Event:
        with serialization.staying_packed() as arrivals:
            event = await ask(keys)
        if arrivals and (data := upstream.received_data(event)):
            await offload(self._wrap_all, data)
        return event

    def accept(self, data: dict[Key, Any], put: Callable[[dict[Key, Any]], Any]) -> Any:
        with serialization.unpacking_again() as has_packed:
            if has_packed:
                self._wrap_all(data)
            return put(data)

    def watch_for_scatters(self, comm: Comm) -> None:
        """A message is deserialised before it is known to be one."""
        read: Callable[..., Awaitable[Any]] = comm.read

        async def read_packed(*args: Any, **kwargs: Any) -> Any:
            with serialization.staying_packed() as arrivals:
                message = await read(*args, **kwargs)
            if not arrivals:
                return message
            if isinstance(message, dict) and message.get("op") == "update_data":
                await offload(self._wrap_all, message["data"])
                return message
            return await offload(map_nested, message, serialization.unpack_arrival)

        patches.apply(patches.SCATTERED_DEVICE_VALUES, comm, read=lambda _: read_packed)
