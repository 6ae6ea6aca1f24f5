"""One attempt at a gang, run by the scheduler: hold its workers, start its ranks, end them."""

import asyncio
import contextlib
import pickle
from collections.abc import Sequence
from typing import Any

from distributed import Scheduler, connect
from distributed.comm.core import Comm

from dask_rig.gang import placement
from dask_rig.gang.agent import LINGER_SECONDS, install_agent
from dask_rig.gang.double_split import split_again
from dask_rig.gang.messages import GangSpec
from dask_rig.gang.placement import RankSlot
from dask_rig.gang.queue import listed
from dask_rig.gang.sharding import ShardPlan

# A rank's death makes its peers raise, and their errors can reach us first.
_CAUSE_SECONDS = 0.3
_ENDING_SECONDS = 4.0


class Failure(Exception):
    def __init__(self, message: str, can_retry: bool = False, **details: Any) -> None:
        super().__init__(message)
        self.can_retry, self.details = can_retry, {"message": message, **details}


class Attempt:
    def __init__(
        self,
        scheduler: Scheduler,
        client: Comm,
        spec: GangSpec,
        slots: Sequence[RankSlot],
        number: int,
    ) -> None:
        self._scheduler, self._client, self._spec = scheduler, client, spec
        self._slots, self._number = slots, number
        self._comms: dict[str, Comm] = {}
        # Bounded, so that a rank that prints faster than the client reads is held back.
        self._inbox: asyncio.Queue[tuple[str, dict[str, Any]]] = asyncio.Queue(256)
        self._links: dict[str, asyncio.Task[None]] = {}
        self._gone: set[str] = set()
        self._workers = list(dict.fromkeys(at for slot in slots for at in slot.workers))
        self._not_held = set(self._workers)
        #: For each rank that has returned, what its exit waits for. None once that is over.
        self._exits: dict[int, str | None] = {}
        self._exit_limit = asyncio.timeout(None)
        #: Of each dataset that a library has split, from the first rank to do so.
        self._fingerprints: dict[int, str] = {}

    def delay(self) -> str | None:
        """What keeps the ranks from starting or from exiting, if anything does."""
        known = self._scheduler.workers
        if names := sorted(str(known[at].name) for at in self._not_held if at in known):
            return f"GPU tasks are finishing, or results are spilling, on {listed(names)}"
        if (rank := self._slowest_to_exit()) is not None:
            return f"rank {rank} has returned, and waits for {self._exits[rank]}"
        return None

    def _slowest_to_exit(self) -> int | None:
        """Only once all have returned, since a rank's thread may be waiting for the others."""
        if len(self._exits) < len(self._slots):
            return None
        return min((rank for rank, what in self._exits.items() if what), default=None)

    async def run(self, plans: Sequence[Sequence[ShardPlan]]) -> list[bytes]:
        """Each rank's serialised result. No rank is left running, however it ends."""
        workers, has_succeeded = self._workers, False
        self._links = {at: asyncio.ensure_future(self._relay(at)) for at in workers}
        listeners = [asyncio.ensure_future(self._report_loss(address)) for address in workers]
        try:
            for _ in workers:
                await self._next("held")
            await self._start_ranks(plans)
            master = await self._next("master")
            await self._tell_all({"op": "go", "host": master["host"], "port": master["port"]})
            await self._client.write({"op": "started", "size": len(self._slots)})
            results = await self._results()
            has_succeeded = True
            return results
        finally:
            await self._end(listeners, has_succeeded)

    async def _results(self) -> list[bytes]:
        results = {}
        try:
            async with self._exit_limit:
                for _ in self._slots:
                    message = await self._next("result")
                    results[message["rank"]], self._exits[message["rank"]] = message["value"], None
        except TimeoutError:
            if (rank := self._slowest_to_exit()) is None:
                raise
            raise self._failure(
                rank,
                f"returned, but was still waiting for {self._exits[rank]} after "
                f"{self._spec.exit_timeout:g} s, so that work was cut off; end it before "
                "returning, make it a daemon if it need not finish, or raise exit_timeout",
            ) from None
        return [results[rank] for rank in sorted(results)]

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
        spec = self._spec
        environments = placement.rank_environments(self._slots, spec.id, self._number, spec.retries)
        gang = {"id": spec.id, "name": spec.name, "size": len(self._slots), "attempt": self._number}
        for address in self._comms:
            ranks = [
                {
                    "rank": rank,
                    "environ": environments[rank],
                    "plans": plans[rank],
                    "uuid_mask": placement.uuid_mask(self._slots, slot),
                    "layout": spec.layout,
                    "is_script": spec.is_script,
                    "is_sharing": spec.is_sharing,
                }
                for rank, slot in enumerate(self._slots)
                if slot.workers[0] == address
            ]
            call = spec.call if ranks else None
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
                raise self._rank_failure(address, message)
            if message["op"] == "exiting":
                self._note_exit(message["rank"], message["unfinished"])
            elif message["op"] == "datasetsplit":
                self._compare_datasets(message)
            await self._pass_on(message)

    async def _pass_on(self, message: dict[str, Any]) -> None:
        if message["op"] in ("output", "report", "outlasted"):
            await self._client.write({**message, "attempt": self._number})

    def _note_exit(self, rank: int, unfinished: str) -> None:
        self._exits[rank] = unfinished
        seconds, is_last = self._spec.exit_timeout, len(self._exits) == len(self._slots)
        if is_last and seconds is not None and self._exit_limit.when() is None:
            self._exit_limit.reschedule(asyncio.get_running_loop().time() + seconds)

    def _compare_datasets(self, split: dict[str, Any]) -> None:
        own = split["fingerprint"]
        if self._fingerprints.setdefault(split["number"], own) != own:
            raise self._failure(split["rank"], f"was stopped: {split_again(split['library'])}")

    def _rank_failure(self, address: str, message: dict[str, Any]) -> Failure:
        on_it = next(rank for rank, slot in enumerate(self._slots) if address in slot.workers)
        what = message.get("what", f"lost its worker {address}")
        details = {name: message.get(name) for name in ("error", "traceback", "exit_code")}
        return self._failure(message.get("rank", on_it), what, can_retry=True, **details)

    def _failure(self, rank: int, what: str, **details: Any) -> Failure:
        host = self._slots[rank].hostname
        return Failure(f"rank {rank} on {host} {what}", rank=rank, host=host, **details)

    async def _end(self, listeners: "list[asyncio.Task[None]]", has_succeeded: bool) -> None:
        """Each worker closes its connection once its ranks are gone."""
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ENDING_SECONDS + LINGER_SECONDS * has_succeeded):
                    told = set(self._comms)
                    await self._tell_all({"op": "stop", "has_succeeded": has_succeeded})
                    while told - self._gone or self._inbox.qsize():
                        with contextlib.suppress(OSError):
                            await self._pass_on((await self._inbox.get())[1])
        finally:
            for listener in (*listeners, *self._links.values()):
                listener.cancel()
