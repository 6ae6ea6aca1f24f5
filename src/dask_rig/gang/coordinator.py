"""The scheduler's part: one queue for all gangs, so that none can deadlock another.

A gang lives as long as its client's connection, and each rank as long as the
connection to its worker. So whoever dies, the rest find out, and end.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler, SchedulerPlugin, Status

from dask_rig._upstream.scheduler_records import is_serving
from dask_rig._upstream.steering import raise_adaptive_target
from dask_rig.background import Background
from dask_rig.errors import printable
from dask_rig.gang import placement, queue, sharding
from dask_rig.gang.attempt import Attempt, Failure
from dask_rig.gang.placement import RankSlot
from dask_rig.gang.sharding import CollectionInfo
from dask_rig.planning.records import counted

WAITING_FOR_DATA = "its data is being computed"
_POLL_SECONDS = 0.05
_ACTIVITY = ["dask-rig-activities", "waiting_gangs"]


@dataclass(eq=False)
class _GangState:
    request: dict[str, Any]
    size: int | None
    #: None until the client has measured the data.
    sources: list[CollectionInfo] | None
    #: Set while it is in the queue, and done when it may leave that.
    turn: "asyncio.Future[None] | None" = None
    slots: Sequence[RankSlot] = ()
    attempt: Attempt | None = None
    #: Why it is not running, and since when.
    reason: str | None = None
    since: float = field(default_factory=time.time)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    #: When the cluster was last large enough for it.
    short_since: float = 0.0

    @property
    def wish(self) -> queue.GangRequest:
        request = self.request
        among = request["workers"] and tuple(request["workers"])
        label = f"{request['name']} ({request['id'][:8]})"
        return queue.GangRequest(label, self.size, among, request["is_sharing"])

    @property
    def is_queued(self) -> bool:
        return self.turn is not None and not self.turn.done()

    def explain(self, reason: str | None) -> None:
        if reason != self.reason:
            self.reason = reason
            self.has_news.set()


class Coordinator(SchedulerPlugin):
    name = "dask-rig-gangs"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._claims: list[_GangState] = []
        self._background = Background("the queue of gangs")
        self._watching: asyncio.Task[None] | None = None
        scheduler.handlers.update(rig_gang=self._serve)
        raise_adaptive_target(scheduler, self._workers_wanted)

    async def close(self) -> None:
        self._background.cancel()

    def _workers(self) -> dict[str, dict[str, Any]]:
        return {
            address: {**worker.extra["rig"], "name": str(worker.name), "host": worker.host}
            for address, worker in self._scheduler.workers.items()
            if "rig" in worker.extra and is_serving(worker)
        }

    def _holders(self) -> dict[str, str]:
        return {at: c.wish.label for c in self._claims for slot in c.slots for at in slot.workers}

    def _workers_wanted(self, _seconds: float) -> int:
        if not (wishes := [c.wish for c in self._claims if c.is_queued or c.slots]):
            return 0
        workers = self._workers()
        whole = len(placement.slots_of(workers))
        share = whole / len(placement.slots_of(workers, is_sharing=True)) if whole else 1
        wanted = math.ceil(sum(share if wish.is_sharing else wish.size or 1 for wish in wishes))
        everyone = self._scheduler.workers.values()
        return sum(map(is_serving, everyone)) + wanted - whole

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        """A frozen worker's connection stays open after the scheduler has given it up."""
        for claim in self._claims:
            if claim.attempt is not None:
                claim.attempt.lose(worker)

    def valid_workers_downscaling(self, scheduler: Scheduler, workers: list[Any]) -> list[Any]:
        held = self._holders()
        return [worker for worker in workers if worker.address not in held]

    async def _serve(self, comm: Any, request: dict[str, Any]) -> Status:
        claim = _GangState(request, request["size"], None if request["layout"] else [])
        running = asyncio.ensure_future(self._run(comm, claim))
        leaving = asyncio.ensure_future(_listen(comm, claim))
        telling = asyncio.ensure_future(_tell_reasons(comm, claim))
        try:
            await asyncio.wait([running, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            telling.cancel()
            outcome, _ = await asyncio.gather(running, telling, return_exceptions=True)
        if isinstance(outcome, Failure):
            outcome = {"op": "failed", **outcome.details}
        elif isinstance(outcome, asyncio.CancelledError):
            outcome = {"op": "cancelled"}
        elif isinstance(outcome, BaseException):
            outcome = {"op": "failed", "message": f"the gang could not be run: {outcome!r}"}
        with contextlib.suppress(OSError):
            await comm.write(outcome)
        await comm.close()
        await asyncio.gather(leaving, return_exceptions=True)
        return Status.dont_reply

    async def _run(self, client: Any, claim: _GangState) -> dict[str, Any]:
        request = claim.request
        self._claims.append(claim)
        if self._watching is None or self._watching.done():
            self._watching = self._background.start(self._watch())
        try:
            number, plans = 0, None
            while True:
                await self._wait_for_turn(claim)
                # Once only, so that a retry goes on from its checkpoint with the same rows.
                plans = plans or self._plan_shards(claim)
                claim.attempt = Attempt(self._scheduler, client, request, claim.slots, number)
                try:
                    return {"op": "finished", "results": await claim.attempt.run(plans)}
                except Failure as failure:
                    if number == request["retries"] or "rank" not in failure.details:
                        raise
                    await client.write({"op": "retrying", **failure.details})
                claim.slots, claim.attempt, claim.since, number = (), None, time.time(), number + 1
        finally:
            self._claims.remove(claim)
            self._move_queue()

    async def _wait_for_turn(self, claim: _GangState) -> None:
        """It holds no worker while data is being computed, since that may need their GPUs."""
        while True:
            while not self._has_data(claim):
                claim.slots = ()
                claim.explain(WAITING_FOR_DATA)
                await asyncio.sleep(_POLL_SECONDS)
            if claim.slots:
                return
            claim.turn = asyncio.get_running_loop().create_future()
            claim.short_since = time.monotonic()
            self._move_queue()
            await claim.turn

    def _has_data(self, claim: _GangState) -> bool:
        for key in (key for source in claim.sources or () for key in source.keys):
            state = task.state if (task := self._scheduler.tasks.get(key)) else "forgotten"
            if state in ("forgotten", "released", "erred"):
                raise Failure(
                    f"the partition {key} was lost, and cannot be computed again; "
                    "make the data with tasks rather than scatter, or replicate it"
                )
            if state != "memory":
                return False
        return claim.sources is not None

    def _plan_shards(self, claim: _GangState) -> list[list[sharding.ShardPlan]]:
        sources, tasks = claim.sources or (), self._scheduler.tasks
        keys = (key for source in sources for key in source.keys)
        holders = {key: [worker.address for worker in tasks[key].who_has or ()] for key in keys}
        nodes = {address: worker["launcher"] for address, worker in self._workers().items()}
        try:
            return sharding.plan_shards(
                sources, claim.request["split"], claim.slots, holders, nodes
            )
        except sharding.TooLittleDataError as error:
            raise Failure(str(error)) from None

    async def _watch(self) -> None:
        while self._claims:
            await asyncio.sleep(_POLL_SECONDS)
            self._move_queue()

    def _move_queue(self) -> None:
        if queued := [claim for claim in self._claims if claim.is_queued]:
            taken = queue.schedule([c.wish for c in queued], self._workers(), self._holders())
            for claim, turn in zip(queued, taken, strict=True):
                _apply(turn, claim)
        for claim in self._claims:
            if claim.attempt is not None:
                claim.explain(claim.attempt.delay())
        self._scheduler.set_metadata(
            [*_ACTIVITY], [_activity(claim) for claim in self._claims if claim.reason]
        )


def _apply(turn: queue.Decision, claim: _GangState) -> None:
    """Only time in a cluster that is too small counts against `wait`."""
    assert claim.turn is not None
    claim.size, claim.slots, wait = turn.size, turn.slots, claim.request["wait"]
    claim.explain(turn.reason or None)
    if turn.slots:
        claim.turn.set_result(None)
    elif turn.is_refused:
        claim.turn.set_exception(Failure(f"{turn.reason}; {turn.fix}"))
    elif turn.fix is None:
        claim.short_since = time.monotonic()
    elif time.monotonic() - claim.short_since > wait:
        head = f"a gang of {turn.size or 'any size'} cannot start: after {wait:g} s"
        claim.turn.set_exception(Failure(f"{head} {turn.reason}; {turn.fix}"))


def _activity(claim: _GangState) -> dict[str, Any]:
    of_size = f" of {counted(claim.size, 'rank')}" if claim.size else ""
    text = f"Gang {claim.wish.label}{of_size} waits: {claim.reason}"
    facts = {"id": claim.request["id"], "name": claim.request["name"], "size": claim.size}
    return {"text": printable(text, keep=""), **facts, "reason": claim.reason, "since": claim.since}


async def _listen(client: Any, claim: _GangState) -> None:
    """Anything else from the client, or its leaving, cancels the gang."""
    while (message := await client.read())["op"] == "measured":
        claim.sources = [CollectionInfo(*source) for source in message["sources"]]


async def _tell_reasons(client: Any, claim: _GangState) -> None:
    while await claim.has_news.wait():
        claim.has_news.clear()
        await client.write({"op": "waiting", "reason": claim.reason})
