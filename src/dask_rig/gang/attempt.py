"""One attempt at a gang, run by the scheduler: hold its workers, start its ranks, end them."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any

from distributed import Scheduler
from distributed.comm.core import Comm

from dask_rig.background import unless
from dask_rig.gang import placement, stacks
from dask_rig.gang.agent import LINGER_SECONDS
from dask_rig.gang.double_split import split_again
from dask_rig.gang.failures import Failure, NotStarted
from dask_rig.gang.limits import Limit, Limits
from dask_rig.gang.links import Links, Message
from dask_rig.gang.messages import GangSpec, Master, Notice, ShowStack, StopAt
from dask_rig.gang.placement import RankSlot
from dask_rig.gang.queue import listed
from dask_rig.gang.sharding import ShardPlan

# A rank's death makes its peers raise, and their errors can reach us first.
_CAUSE_SECONDS = 0.3
_ENDING_SECONDS = 4.0
_STACKS_SECONDS = 3.0
_NO_STACK = "Its worker does not answer: it may be frozen, or a task may hold its GIL."


class Attempt:
    def __init__(
        self,
        scheduler: Scheduler,
        client: Comm,
        spec: GangSpec,
        slots: Sequence[RankSlot],
        number: int,
        has_watched: bool,
    ) -> None:
        """`has_watched` is whether an earlier attempt has looked for a notice."""
        self._scheduler, self._client, self._spec = scheduler, client, spec
        self._slots, self._number = slots, number
        self._links = Links(scheduler, self._intercept)
        self._limits = Limits(spec, len(slots), has_watched)
        self._workers = list(dict.fromkeys(at for slot in slots for at in slot.workers))
        self._not_held = set(self._workers)
        self._counted_calls: dict[int, int] = {}
        self._stacks: dict[int, str] = {}
        self._has_all_stacks, self._asking_for_stacks = asyncio.Event(), asyncio.Lock()
        self._has_started, self._has_ended = False, asyncio.Event()
        #: Of each dataset that a library has split, from the first rank to do so.
        self._fingerprints: dict[int, str] = {}

    @property
    def has_watched(self) -> bool:
        return self._limits.is_watching

    def delay(self) -> str | None:
        """What keeps the ranks from starting or from exiting, if anything does."""
        known, limits = self._scheduler.workers, self._limits
        if names := sorted(str(known[at].name) for at in self._not_held if at in known):
            return f"GPU tasks are finishing, or results are spilling, on {listed(names)}"
        if (rank := limits.slowest_to_exit()) is not None:
            return f"rank {rank} has returned, and waits for {limits.exits[rank]}"
        return limits.notice and f"{limits.notice}, and the ranks have notice to stop"

    async def run(self, plans: Sequence[Sequence[ShardPlan]]) -> list[bytes]:
        """Each rank's serialised result. No rank is left running, however it ends."""
        has_succeeded = False
        self._links.open(self._workers)
        try:
            for _ in self._workers:
                await self._next("held")
            await self._start_ranks(plans)
            master = await self._next("master")
            self._has_started, self._limits.progressed_at = True, time.monotonic()
            await self._links.tell_ranks(Master(master["host"], master["port"]))
            await self._client.write({"op": "started", "size": len(self._slots)})
            values = await self._results()
            has_succeeded = True
            if None in values:
                raise self._limits.returned_after_notice()
            return values
        finally:
            await self._end(has_succeeded)

    async def interrupt(self, why: str, seconds: float) -> None:
        """Give the ranks that long to return. This returns once they are gone."""
        notice = {"op": "notice", "why": why, "seconds": seconds}
        await unless(self._has_ended.wait(), self._links.inbox.put(("", notice)))
        await self._has_ended.wait()

    def lose(self, address: str) -> None:
        self._links.lose(address)

    async def stacks(self, all_threads: bool = False) -> str | None:
        """Of every rank, with like ones grouped. None unless the ranks are running."""
        async with self._asking_for_stacks:
            if not self._has_started or self._has_ended.is_set():
                return None
            self._stacks.clear()
            self._has_all_stacks.clear()
            await self._links.tell_ranks(ShowStack(all_threads))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STACKS_SECONDS):
                    await unless(self._has_ended.wait(), self._has_all_stacks.wait())
            if self._has_ended.is_set():
                return None
            found = [self._stacks.get(rank, _NO_STACK) for rank in range(len(self._slots))]
            return stacks.describe(found, [slot.hostname for slot in self._slots])

    def _intercept(self, message: Message) -> bool:
        """What `stacks` needs does not wait in the inbox, whose reader may be its caller."""
        if message["op"] in ("report", "progress") and self._has_started:
            self._limits.progressed_at = time.monotonic()
        if message["op"] != "stack":
            return False
        self._stacks[message["rank"]] = message["text"]
        if len(self._stacks) == len(self._slots):
            self._has_all_stacks.set()
        return True

    async def _start_ranks(self, plans: Sequence[Sequence[ShardPlan]]) -> None:
        spec = self._spec
        environments = placement.rank_environments(self._slots, spec.id, self._number, spec.retries)
        gang = {"id": spec.id, "name": spec.name, "size": len(self._slots), "attempt": self._number}
        for address in self._workers:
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
            start = {"ranks": ranks, "call": spec.call if ranks else None, "gang": gang}
            await self._links.tell(address, {"op": "start", **start})

    async def _results(self) -> list[Any]:
        values = {}
        for _ in self._slots:
            message = await self._next("result")
            values[message["rank"]] = message["value"]
            self._limits.note_return(message["rank"], None, time.monotonic())
        return [values[rank] for rank in sorted(values)]

    async def _next(self, op: str) -> Message:
        """The next message of that kind, acting on any others."""
        while True:
            address, message = await self._within_limits()
            if message["op"] == "gone" and address in self._not_held:
                # It may have died with the last attempt, and been chosen before that was known.
                await asyncio.sleep(_CAUSE_SECONDS)
                if address not in self._scheduler.workers:
                    raise NotStarted
            self._not_held.discard(address)
            if message["op"] == op:
                return message
            if message["op"] in ("raised", "died", "gone"):
                raise self._rank_failure(*await self._cause_of(address, message))
            await self._act_on(message)

    async def _act_on(self, message: Message) -> None:
        match message["op"]:
            case "exiting":
                self._limits.note_return(message["rank"], message["unfinished"], time.monotonic())
            case "datasetsplit":
                self._compare_datasets(message)
            case "notice":
                await self._give_notice(message["why"], message["seconds"])
            case "terminated":
                await self._give_notice(f"rank {message['rank']} got SIGTERM", message["seconds"])
            case "watching":
                self._limits.is_watching = True
            case "saving":
                self._limits.is_saving = True
            case "counted":
                await self._agree_on_step(message["rank"], message["calls"])
            case _:
                await self._pass_on(message)

    async def _pass_on(self, message: Message) -> None:
        if message["op"] in ("output", "report", "outlasted"):
            await self._client.write({**message, "attempt": self._number})

    async def _give_notice(self, why: str, seconds: float) -> None:
        if not self._has_started:
            raise NotStarted
        if self._limits.note_notice(why, seconds, time.monotonic()):
            await self._links.tell_ranks(Notice())
            await self._client.write({"op": "stopping", "why": why, "seconds": seconds})

    async def _agree_on_step(self, rank: int, calls: int) -> None:
        self._counted_calls[rank] = calls
        if len(self._counted_calls) == len(self._slots):
            await self._links.tell_ranks(StopAt(max(self._counted_calls.values()) + 1))

    def _compare_datasets(self, split: Message) -> None:
        own = split["fingerprint"]
        if self._fingerprints.setdefault(split["number"], own) != own:
            raise self._failure(split["rank"], f"was stopped: {split_again(split['library'])}")

    async def _within_limits(self) -> tuple[str, Message]:
        while True:
            limit = self._limits.earliest()
            if (left := limit.at - time.monotonic()) > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if left == math.inf else left):
                        return await self._links.inbox.get()
                continue
            found = await self.stacks(all_threads=limit.kind == "exit")
            # If it was the scheduler that stood still, reports have arrived ahead of the stacks.
            if self._limits.earliest() == limit:
                raise self._failure_at(limit, found)

    def _failure_at(self, limit: Limit, stacks: str | None) -> Failure:
        if limit.kind == "grace":
            return self._limits.cut_off_after_notice(limit.at, stacks=stacks)
        if limit.kind == "stall":
            return Failure(
                f"the gang stalled: no rank has reported for {self._spec.stall:g} s; if it is only "
                "slow, call gang.report more often, or raise stall",
                can_retry=True,
                is_stalled=True,
                stacks=stacks,
            )
        rank = self._limits.slowest_to_exit()
        assert rank is not None
        return self._failure(
            rank,
            f"returned, but was still waiting for {self._limits.exits[rank]} after "
            f"{self._spec.exit_timeout:g} s, so that work was cut off; end it before "
            "returning, make it a daemon if it need not finish, or raise exit_timeout",
            stacks=stacks,
        )

    async def _cause_of(self, address: str, message: Message) -> tuple[str, Message]:
        if message["op"] == "raised":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CAUSE_SECONDS):
                    while (later := await self._links.inbox.get())[1]["op"] not in ("died", "gone"):
                        await self._pass_on(later[1])
                    return later
        return address, message

    def _rank_failure(self, address: str, message: Message) -> Failure:
        if message["op"] == "gone" and self._limits.notice:
            return self._limits.cut_off_after_notice(time.monotonic())
        on_it = next(rank for rank, slot in enumerate(self._slots) if address in slot.workers)
        what = message.get("what", f"lost its worker {address}")
        details = {name: message.get(name) for name in ("error", "traceback", "exit_code")}
        return self._failure(message.get("rank", on_it), what, can_retry=True, **details)

    def _failure(self, rank: int, what: str, **details: Any) -> Failure:
        host = self._slots[rank].hostname
        return Failure(f"rank {rank} on {host} {what}", rank=rank, host=host, **details)

    async def _end(self, has_succeeded: bool) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ENDING_SECONDS + LINGER_SECONDS * has_succeeded):
                    async for message in self._links.stop_ranks(has_succeeded):
                        with contextlib.suppress(OSError):
                            await self._pass_on(message)
        finally:
            self._links.close()
            self._has_ended.set()
