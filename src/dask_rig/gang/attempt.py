"""One attempt at a gang, run by the scheduler: hold its workers, start its ranks, end them."""

import asyncio
import contextlib
import math
import pickle
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from distributed import Scheduler, connect
from distributed.comm.core import Comm

from dask_rig.background import unless
from dask_rig.gang import placement, stacks
from dask_rig.gang.agent import LINGER_SECONDS, install_agent
from dask_rig.gang.double_split import split_again
from dask_rig.gang.messages import GangSpec, Master, Notice, ShowStack, StopAt
from dask_rig.gang.placement import RankSlot
from dask_rig.gang.queue import listed
from dask_rig.gang.sharding import ShardPlan

# A rank's death makes its peers raise, and their errors can reach us first.
_CAUSE_SECONDS = 0.3
_ENDING_SECONDS = 4.0
_STACKS_SECONDS = 3.0
# A long grace time is of no use to ranks that show no sign of looking for a notice.
_UNWATCHED_SECONDS = 20.0
_NO_STACK = "Its worker does not answer: it may be frozen, or a task may hold its GIL."


class Failure(Exception):
    def __init__(self, message: str, can_retry: bool = False, **details: Any) -> None:
        super().__init__(message)
        self.can_retry, self.details = can_retry, {"message": message, **details}


class Interruption(Failure):
    """The ranks had notice, looked for it, and returned."""


class NotStarted(Exception):
    """A notice came before the function was called."""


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
        #: Of the first notice, as the start of a sentence.
        self._notice: str | None = None
        self._is_watching = False
        self._counted_calls: dict[int, int] = {}
        self._stacks: dict[int, str] = {}
        self._has_all_stacks, self._asking_for_stacks = asyncio.Event(), asyncio.Lock()
        self._has_started, self._has_ended = False, asyncio.Event()
        # By the monotonic clock. A limit counts from each, once it has happened.
        self._progressed_at = self._returned_at = self._noticed_at = self._grace_ends_at = math.inf
        #: Of each dataset that a library has split, from the first rank to do so.
        self._fingerprints: dict[int, str] = {}

    def delay(self) -> str | None:
        """What keeps the ranks from starting or from exiting, if anything does."""
        known = self._scheduler.workers
        if names := sorted(str(known[at].name) for at in self._not_held if at in known):
            return f"GPU tasks are finishing, or results are spilling, on {listed(names)}"
        if (rank := self._slowest_to_exit()) is not None:
            return f"rank {rank} has returned, and waits for {self._exits[rank]}"
        return self._notice and f"{self._notice}, and the ranks have notice to stop"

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
            self._has_started, self._progressed_at = True, time.monotonic()
            await self._tell_ranks(Master(master["host"], master["port"]))
            await self._client.write({"op": "started", "size": len(self._slots)})
            results = await self._results()
            has_succeeded = True
            return self._values_of(results)
        finally:
            try:
                await self._end(listeners, has_succeeded)
            finally:
                self._has_ended.set()

    async def _results(self) -> list[dict[str, Any]]:
        results = {}
        for _ in self._slots:
            message = await self._next("result")
            results[message["rank"]], self._exits[message["rank"]] = message, None
        return [results[rank] for rank in sorted(results)]

    def _values_of(self, results: Sequence[dict[str, Any]]) -> list[bytes]:
        if all(result["value"] is not None for result in results):
            return [result["value"] for result in results]
        head = f"the gang was interrupted: {self._notice or 'a rank got SIGTERM'}"
        if self._is_watching:
            raise Interruption(head, is_interrupted=True)
        raise Failure(
            f"{head}, and the ranks then returned without having looked for that notice, so their "
            "work may be unfinished; give retries, or check gang.current().should_stop()",
            can_retry=True,
            is_interrupted=True,
        )

    async def interrupt(self, why: str, seconds: float) -> None:
        """Give the ranks that long to return. This returns once they are gone."""
        notice = {"op": "notice", "why": why, "seconds": seconds}
        await unless(self._has_ended.wait(), self._inbox.put(("", notice)))
        await self._has_ended.wait()

    async def _give_notice(self, why: str, seconds: float) -> None:
        if not self._has_started:
            raise NotStarted
        now = time.monotonic()
        if self._notice is None:
            self._notice, self._noticed_at, self._grace_ends_at = why, now, now
            await self._tell_ranks(Notice())
            await self._client.write({"op": "stopping", "why": why, "seconds": seconds})
        # A worker that has less time than another ends the attempt by leaving.
        self._grace_ends_at = max(self._grace_ends_at, now + seconds)

    async def _agree_on_step(self, rank: int, calls: int) -> None:
        self._counted_calls[rank] = calls
        if len(self._counted_calls) == len(self._slots):
            await self._tell_ranks(StopAt(max(self._counted_calls.values()) + 1))

    async def stacks(self, all_threads: bool = False) -> str | None:
        """Of every rank, with like ones grouped. None unless the ranks are running."""
        async with self._asking_for_stacks:
            if not self._has_started or self._has_ended.is_set():
                return None
            self._stacks.clear()
            self._has_all_stacks.clear()
            await self._tell_ranks(ShowStack(all_threads))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STACKS_SECONDS):
                    await unless(self._has_ended.wait(), self._has_all_stacks.wait())
            if self._has_ended.is_set():
                return None
            found = [self._stacks.get(rank, _NO_STACK) for rank in range(len(self._slots))]
            return stacks.describe(found, [slot.hostname for slot in self._slots])

    def _next_limit(self) -> tuple[float, Callable[[], Awaitable[None]]]:
        """When it is, and what ends the attempt then."""
        spec = self._spec
        limits = [(self._grace_ends_at, self._fail_after_grace)]
        if not self._is_watching and self._returned_at == math.inf:
            limits.append((self._noticed_at + _UNWATCHED_SECONDS, self._fail_after_grace))
        if spec.exit_timeout is not None and self._slowest_to_exit() is not None:
            limits.append((self._returned_at + spec.exit_timeout, self._fail_to_exit))
        # Ranks that are saving, or exiting, have the other limits.
        if spec.stall and self._notice is None and self._returned_at == math.inf:
            limits.append((self._progressed_at + spec.stall, self._fail_if_stalled))
        return min(limits, key=lambda limit: limit[0])

    async def _fail_after_grace(self) -> None:
        fix = "save and return when gang.current().should_stop() is true"
        fix = "save sooner or faster, or raise drain_timeout" if self._is_watching else fix
        raise Failure(
            f"the gang was interrupted: {self._notice}, and the ranks had not ended "
            f"{time.monotonic() - self._noticed_at:.0f} s after their notice; {fix}",
            can_retry=True,
            is_interrupted=True,
            stacks=await self.stacks(),
        )

    async def _fail_to_exit(self) -> None:
        rank = self._slowest_to_exit()
        assert rank is not None
        raise self._failure(
            rank,
            f"returned, but was still waiting for {self._exits[rank]} after "
            f"{self._spec.exit_timeout:g} s, so that work was cut off; end it before "
            "returning, make it a daemon if it need not finish, or raise exit_timeout",
            stacks=await self.stacks(all_threads=True),
        )

    async def _fail_if_stalled(self) -> None:
        """If it was the scheduler that stood still, reports arrive ahead of the stacks."""
        progressed_at, found = self._progressed_at, await self.stacks()
        if self._progressed_at == progressed_at:
            raise Failure(
                f"the gang stalled: no rank has reported for {self._spec.stall:g} s; if it is only "
                "slow, call gang.report more often, or raise stall",
                can_retry=True,
                is_stalled=True,
                stacks=found,
            )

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
                    await self._take(address, await comm.read())
            finally:
                comm.abort()

    async def _take(self, address: str, message: dict[str, Any]) -> None:
        """What `stacks` needs does not wait in the inbox, whose reader may be its caller."""
        if message["op"] in ("report", "progress") and self._has_started:
            self._progressed_at = time.monotonic()
        if message["op"] == "stack":
            self._stacks[message["rank"]] = message["text"]
            if len(self._stacks) == len(self._slots):
                self._has_all_stacks.set()
        else:
            await self._inbox.put((address, message))

    async def _report_loss(self, address: str) -> None:
        await asyncio.gather(self._links[address], return_exceptions=True)
        self._gone.add(address)
        await self._inbox.put((address, {"op": "gone"}))

    async def _tell_all(self, message: dict[str, Any]) -> None:
        for address in list(self._comms):
            await self._tell(address, message)

    async def _tell_ranks(self, order: tuple[object, ...]) -> None:
        await self._tell_all({"op": "order", "kind": type(order).__name__, "fields": list(order)})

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
            address, message = await self._within_limits()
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
            elif message["op"] == "notice":
                await self._give_notice(message["why"], message["seconds"])
            elif message["op"] == "terminated":
                await self._give_notice(f"rank {message['rank']} got SIGTERM", message["seconds"])
            elif message["op"] == "watching":
                self._is_watching = True
            elif message["op"] == "counted":
                await self._agree_on_step(message["rank"], message["calls"])
            await self._pass_on(message)

    async def _within_limits(self) -> tuple[str, dict[str, Any]]:
        while True:
            when, fail = self._next_limit()
            if (left := when - time.monotonic()) <= 0:
                await fail()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if left == math.inf else left):
                    return await self._inbox.get()

    async def _pass_on(self, message: dict[str, Any]) -> None:
        if message["op"] in ("output", "report", "outlasted"):
            await self._client.write({**message, "attempt": self._number})

    def _note_exit(self, rank: int, unfinished: str) -> None:
        self._exits[rank] = unfinished
        if len(self._exits) == len(self._slots):
            self._returned_at = min(self._returned_at, time.monotonic())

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
