"""One attempt at a gang, run by the scheduler: hold its workers, start its ranks, end them."""

import asyncio
import contextlib
import pickle
from collections.abc import Sequence
from typing import Any

from distributed import Scheduler, connect

from dask_rig.gang import placement
from dask_rig.gang.agent import install_agent
from dask_rig.gang.placement import RankSlot
from dask_rig.gang.queue import listed
from dask_rig.gang.sharding import ShardPlan

# A rank's death makes its peers raise, and their errors can reach us first.
_CAUSE_SECONDS = 0.3
_ENDING_SECONDS = 4.0


class Failure(Exception):
    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.details = {"message": message, **details}


class Attempt:
    def __init__(
        self,
        scheduler: Scheduler,
        client: Any,
        request: dict[str, Any],
        slots: Sequence[RankSlot],
        number: int,
    ) -> None:
        self._scheduler, self._client, self._request = scheduler, client, request
        self._slots, self._number = slots, number
        self._comms: dict[str, Any] = {}
        # Bounded, so that a rank that prints faster than the client reads is held back.
        self._inbox: asyncio.Queue[tuple[str, dict[str, Any]]] = asyncio.Queue(256)
        self._links: dict[str, asyncio.Task[None]] = {}
        self._gone: set[str] = set()
        self._workers = list(dict.fromkeys(at for slot in slots for at in slot.workers))
        self._not_held = set(self._workers)

    def delay(self) -> str | None:
        """What keeps the ranks from starting, if anything does."""
        known = self._scheduler.workers
        if names := sorted(str(known[at].name) for at in self._not_held if at in known):
            return f"GPU tasks are finishing, or results are spilling, on {listed(names)}"
        return None

    async def run(self, plans: Sequence[Sequence[ShardPlan]]) -> list[bytes]:
        """Each rank's serialised result. No rank is left running, however it ends."""
        workers = self._workers
        self._links = {at: asyncio.ensure_future(self._relay(at)) for at in workers}
        listeners = [asyncio.ensure_future(self._report_loss(address)) for address in workers]
        try:
            for _ in workers:
                await self._next("held")
            await self._start_ranks(plans)
            master = await self._next("master")
            await self._tell_all({"op": "go", "host": master["host"], "port": master["port"]})
            await self._client.write({"op": "started", "size": len(self._slots)})
            results = [await self._next("result") for _ in self._slots]
            return [message["value"] for message in sorted(results, key=lambda m: m["rank"])]
        finally:
            await self._end(listeners)

    def lose(self, address: str) -> None:
        if link := self._links.get(address):
            link.cancel()

    async def _relay(self, address: str) -> None:
        with contextlib.suppress(OSError):
            await self._scheduler.rpc(address).run(function=pickle.dumps(install_agent))
            comm = await connect(address, **self._scheduler.connection_args)
            try:
                await comm.write({"op": "rig_gang", "reply": False})
                self._comms[address] = comm
                while True:
                    await self._inbox.put((address, await comm.read()))
            finally:
                comm.abort()

    async def _report_loss(self, address: str) -> None:
        await asyncio.gather(self._links[address], return_exceptions=True)
        self._gone.add(address)
        await self._inbox.put((address, {"op": "gone"}))

    async def _tell_all(self, message: dict[str, Any]) -> None:
        for address in list(self._comms):
            await self._tell(address, message)

    async def _tell(self, address: str, message: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # Its listener will say that it has gone.
            await self._comms[address].write(message)

    async def _start_ranks(self, plans: Sequence[Sequence[ShardPlan]]) -> None:
        request = self._request
        environments = placement.rank_environments(
            self._slots, request["id"], self._number, request["retries"]
        )
        gang = {"id": request["id"], "name": request["name"]}
        gang.update(size=len(self._slots), attempt=self._number)
        for address in self._comms:
            ranks = [
                {
                    "rank": rank,
                    "environ": environments[rank],
                    "plans": plans[rank],
                    **{name: request[name] for name in ("layout", "is_script", "is_sharing")},
                }
                for rank, slot in enumerate(self._slots)
                if slot.workers[0] == address
            ]
            call = request["call"] if ranks else None
            await self._tell(address, {"op": "start", "ranks": ranks, "call": call, "gang": gang})

    async def _next(self, op: str) -> dict[str, Any]:
        """The next message of that kind, passing on what is for the client."""
        while True:
            address, message = await self._inbox.get()
            self._not_held.discard(address)
            if message["op"] == op:
                return message
            if message["op"] == "raised":
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_CAUSE_SECONDS):
                        while (later := await self._inbox.get())[1]["op"] not in ("died", "gone"):
                            await self._pass_on(later[1])
                        address, message = later
            if message["op"] in ("raised", "died", "gone"):
                raise self._failure(address, message)
            await self._pass_on(message)

    async def _pass_on(self, message: dict[str, Any]) -> None:
        if message["op"] in ("output", "report"):
            await self._client.write({**message, "attempt": self._number})

    def _failure(self, address: str, message: dict[str, Any]) -> Failure:
        on_it = next(rank for rank, slot in enumerate(self._slots) if address in slot.workers)
        rank = message.get("rank", on_it)
        host, what = self._slots[rank].hostname, message.get("what", f"lost its worker {address}")
        details = {name: message.get(name) for name in ("error", "traceback", "exit_code")}
        return Failure(f"rank {rank} on {host} {what}", rank=rank, host=host, **details)

    async def _end(self, listeners: "list[asyncio.Task[None]]") -> None:
        """Each worker closes its connection once its ranks are gone."""
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ENDING_SECONDS):
                    told = set(self._comms)
                    await self._tell_all({"op": "stop"})
                    while told - self._gone or self._inbox.qsize():
                        with contextlib.suppress(OSError):
                            await self._pass_on((await self._inbox.get())[1])
        finally:
            for listener in (*listeners, *self._links.values()):
                listener.cancel()
