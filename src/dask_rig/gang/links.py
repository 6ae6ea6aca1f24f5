"""The scheduler's connections to the workers of one attempt. A worker is held while its lasts."""

import asyncio
import contextlib
import pickle
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from distributed import Scheduler, connect
from distributed.comm.core import Comm

from dask_rig.gang.agent import install_agent

Message = dict[str, Any]


class Links:
    def __init__(self, scheduler: Scheduler, intercept: Callable[[Message], bool]) -> None:
        """`intercept` sees each message as it arrives, and may keep it out of the inbox."""
        #: Each with its worker's address. The last from a worker is "gone". It is bounded, so
        #: that a rank that prints faster than the client reads is held back.
        self.inbox: asyncio.Queue[tuple[str, Message]] = asyncio.Queue(256)
        self._scheduler, self._intercept = scheduler, intercept
        self._comms: dict[str, Comm] = {}
        self._relays: dict[str, asyncio.Task[None]] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._gone: set[str] = set()

    def open(self, addresses: Iterable[str]) -> None:
        self._relays = {at: asyncio.ensure_future(self._relay(at)) for at in addresses}
        self._watchers = [asyncio.ensure_future(self._report_loss(at)) for at in self._relays]

    def lose(self, address: str) -> None:
        if relay := self._relays.get(address):
            relay.cancel()

    def close(self) -> None:
        for task in (*self._watchers, *self._relays.values()):
            task.cancel()

    async def tell(self, address: str, message: Message) -> None:
        with contextlib.suppress(OSError):  # Its watcher will say that it has gone.
            await self._comms[address].write(message)

    async def tell_ranks(self, order: tuple[object, ...]) -> None:
        for address in list(self._comms):
            message = {"op": "order", "kind": type(order).__name__, "fields": list(order)}
            await self.tell(address, message)

    async def stop_ranks(self, has_succeeded: bool) -> AsyncIterator[Message]:
        """Yields the last messages. Each worker closes its connection once its ranks are gone."""
        told = set(self._comms)
        for address in told:
            await self.tell(address, {"op": "stop", "has_succeeded": has_succeeded})
        while told - self._gone or self.inbox.qsize():
            yield (await self.inbox.get())[1]

    async def _relay(self, address: str) -> None:
        with contextlib.suppress(OSError):
            await self._scheduler.rpc(address).run(function=pickle.dumps(install_agent))
            comm = await connect(address, **self._scheduler.connection_args)
            try:
                await comm.write({"op": "rig_gang", "reply": False})
                self._comms[address] = comm
                while True:
                    if not self._intercept(message := await comm.read()):
                        await self.inbox.put((address, message))
            finally:
                comm.abort()

    async def _report_loss(self, address: str) -> None:
        await asyncio.gather(self._relays[address], return_exceptions=True)
        self._gone.add(address)
        await self.inbox.put((address, {"op": "gone"}))
