"""The scheduler's part: one queue for all gangs, so that none can deadlock another.

A gang lives as long as its client's connection, and each rank as long as the
connection to its worker. So whoever dies, the rest find out, and end.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from distributed import Scheduler, Status
from distributed.comm.core import Comm

from dask_rig import demand, extension
from dask_rig._upstream.scheduler_records import is_serving
from dask_rig.gang import placement, queue, sharding
from dask_rig.gang.attempt import Attempt
from dask_rig.gang.failures import Failure, NotStarted
from dask_rig.gang.messages import GangSpec
from dask_rig.gang.sharding import CollectionInfo
from dask_rig.gang.state import GangState, count_retry, ended_activity, waiting_activity
from dask_rig.launch.notices import GANGS_PART

WAITING_FOR_DATA = "its data is being computed"
_POLL_SECONDS = 0.05
# How long after its ranks' time a worker that was to leave may take to go.
_LEAVING_SECONDS = 10.0
_ACTIVITIES = "dask-rig-activities"
_MOST_RECENT = 20


class Coordinator(extension.Part):
    name = GANGS_PART
    tick_seconds = _POLL_SECONDS

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._gangs: list[GangState] = []
        #: As activities, the latest first.
        self._recent: deque[dict[str, Any]] = deque(maxlen=_MOST_RECENT)
        #: Until when each of these workers takes no rank. They may not yet say that they leave.
        self._leaving: dict[str, float] = {}

    def restart(self, scheduler: Scheduler) -> None:
        """A scheduler empties its metadata when it restarts."""
        self._publish_recent()

    def _publish_recent(self) -> None:
        self.scheduler.set_metadata([_ACTIVITIES, "recent_gangs"], list(self._recent))

    def handlers(self) -> Mapping[str, Callable[..., Any]]:
        return {"rig_gang": self._serve, "rig_stop_gangs": self.stop_gangs}

    async def stop_gangs(self, workers: Sequence[str] | None, seconds: float) -> bool:
        """Give notice to the gangs on these workers, or on any, and wait. False if none runs."""
        known, stops = self.scheduler.workers, []
        leaving = set(known) if workers is None else known.keys() & workers
        self._leaving.update(dict.fromkeys(leaving, time.monotonic() + seconds + _LEAVING_SECONDS))
        for gang in self._gangs:
            own = leaving.intersection(at for slot in gang.slots for at in slot.workers)
            if own and gang.attempt is None:
                gang.slots = ()
            elif own and gang.attempt is not None:
                names = queue.listed([str(known[at].name) for at in own])
                why = (
                    f"workers {names} are leaving" if len(own) > 1 else f"worker {names} is leaving"
                )
                stops.append(gang.attempt.interrupt(why, seconds))
        return bool(await asyncio.gather(*stops))

    async def stacks(self, all_threads: bool) -> dict[str, str]:
        """Of the gangs that are running, by label."""
        attempts = {gang.request.label: gang.attempt for gang in self._gangs if gang.attempt}
        found = await asyncio.gather(*(each.stacks(all_threads) for each in attempts.values()))
        return {label: text for label, text in zip(attempts, found, strict=True) if text}

    def tick(self) -> None:
        if self._gangs:
            self._schedule()

    def workers_wanted(self, seconds: float) -> int:
        if not (requests := [gang.request for gang in self._gangs if gang.is_queued or gang.slots]):
            return 0
        workers = self._workers()
        whole = len(placement.slots_of(workers))
        share = whole / len(placement.slots_of(workers, is_sharing=True)) if whole else 1
        wanted = math.ceil(sum(share if each.is_sharing else each.size or 1 for each in requests))
        return sum(map(is_serving, self.scheduler.workers.values())) + wanted - whole

    def demands(self, seconds: float) -> Iterator[demand.Demand]:
        for gang in self._gangs:
            if gang.is_queued or gang.slots:
                yield demand.Demand(
                    "sharing rank" if gang.spec.is_sharing else "rank", gang.size or 1
                )

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        """A frozen worker's connection stays open after the scheduler has given it up."""
        self._leaving.pop(worker, None)
        for gang in self._gangs:
            if gang.attempt is not None:
                gang.attempt.lose(worker)

    def valid_workers_downscaling(self, scheduler: Scheduler, workers: list[Any]) -> list[Any]:
        held = self._holders()
        return [worker for worker in workers if worker.address not in held]

    def _workers(self) -> dict[str, dict[str, Any]]:
        now = time.monotonic()
        return {
            address: {**worker.extra["rig"], "name": str(worker.name), "host": worker.host}
            for address, worker in self.scheduler.workers.items()
            if "rig" in worker.extra and is_serving(worker) and self._leaving.get(address, 0) < now
        }

    def _holders(self) -> dict[str, str]:
        return {at: g.request.label for g in self._gangs for slot in g.slots for at in slot.workers}

    async def _serve(self, comm: Comm, spec: dict[str, Any]) -> Status:
        gang = GangState(GangSpec(**spec), spec["size"], None if spec["layout"] else [])
        running = asyncio.ensure_future(self._run(comm, gang))
        leaving = asyncio.ensure_future(_listen(comm, gang))
        telling = asyncio.ensure_future(_tell_reasons(comm, gang))
        try:
            await asyncio.wait([running, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            telling.cancel()
            outcome, _ = await asyncio.gather(running, telling, return_exceptions=True)
        if isinstance(outcome, Failure):
            outcome = {"op": "failed", **outcome.details}
        elif isinstance(outcome, asyncio.CancelledError):
            outcome = {"op": "cancelled", "stacks": gang.stacks}
        elif isinstance(outcome, BaseException):
            outcome = {"op": "failed", "message": f"the gang could not be run: {outcome!r}"}
        self._recent.appendleft(ended_activity(gang, outcome))
        self._publish_recent()
        with contextlib.suppress(OSError):
            await comm.write(outcome)
        await comm.close()
        await asyncio.gather(leaving, return_exceptions=True)
        return Status.dont_reply

    async def _run(self, client: Comm, gang: GangState) -> dict[str, Any]:
        self._gangs.append(gang)
        try:
            plans = None
            while True:
                await self._wait_for_slots(gang)
                # Once only, so that a retry goes on from its checkpoint with the same rows.
                plans = plans or self._plan_shards(gang)
                earlier = len(gang.retries), gang.has_watched
                gang.attempt = Attempt(self.scheduler, client, gang.spec, gang.slots, *earlier)
                try:
                    return {"op": "finished", "results": await gang.attempt.run(plans)}
                except NotStarted:
                    pass
                except Failure as failure:
                    if gang.is_ending:
                        raise
                    count_retry(gang, failure)
                    await client.write({"op": "retrying", **failure.details})
                gang.has_watched = gang.attempt.has_watched
                gang.slots, gang.attempt, gang.since = (), None, time.time()
        finally:
            self._gangs.remove(gang)
            self._schedule()

    async def _wait_for_slots(self, gang: GangState) -> None:
        """It holds no worker while data is being computed, since that may need their GPUs."""
        while True:
            while not self._has_data(gang):
                gang.slots = ()
                gang.explain(WAITING_FOR_DATA)
                await asyncio.sleep(_POLL_SECONDS)
            if gang.slots:
                return
            gang.admitted = asyncio.get_running_loop().create_future()
            gang.short_since = time.monotonic()
            self._schedule()
            await gang.admitted

    def _has_data(self, gang: GangState) -> bool:
        for key in (key for source in gang.sources or () for key in source.keys):
            state = task.state if (task := self.scheduler.tasks.get(key)) else "forgotten"
            if state in ("forgotten", "released", "erred"):
                raise Failure(
                    f"the partition {key} was lost, and cannot be computed again; "
                    "make the data with tasks rather than scatter, or replicate it"
                )
            if state != "memory":
                return False
        return gang.sources is not None

    def _plan_shards(self, gang: GangState) -> list[list[sharding.ShardPlan]]:
        sources, tasks = gang.sources or (), self.scheduler.tasks
        keys = (key for source in sources for key in source.keys)
        holders = {key: [worker.address for worker in tasks[key].who_has or ()] for key in keys}
        nodes = {address: worker["launcher"] for address, worker in self._workers().items()}
        try:
            return sharding.plan_shards(sources, gang.spec.split, gang.slots, holders, nodes)
        except sharding.TooLittleDataError as error:
            raise Failure(str(error)) from None

    def _schedule(self) -> None:
        if queued := [gang for gang in self._gangs if gang.is_queued]:
            has_gpus = demand.has_gpu_pool(self.scheduler)
            requests = [
                g.request._replace(needs_gpu=has_gpus and not g.spec.workers) for g in queued
            ]
            decisions = queue.schedule(requests, self._workers(), self._holders())
            for gang, request, decision in zip(queued, requests, decisions, strict=True):
                coming = demand.groups_coming(self.scheduler, with_gpus=request.needs_gpu)
                _apply(decision, gang, coming > 0)
        for gang in self._gangs:
            if gang.attempt is not None:
                gang.explain(gang.attempt.delay())
        self.scheduler.set_metadata(
            [_ACTIVITIES, "waiting_gangs"],
            [waiting_activity(gang) for gang in self._gangs if gang.reason],
        )


def _apply(decision: queue.Decision, gang: GangState, are_workers_coming: bool) -> None:
    """Only time in a cluster that is too small, and is not about to grow, counts against `wait`."""
    assert gang.admitted is not None
    gang.size, gang.slots, wait = decision.size, decision.slots, gang.spec.wait
    is_growing = are_workers_coming and decision.fix is not None
    gang.explain(decision.reason + "; more workers are on their way" * is_growing or None)
    if decision.slots:
        gang.admitted.set_result(None)
    elif decision.is_refused:
        gang.admitted.set_exception(Failure(f"{decision.reason}; {decision.fix}"))
    elif decision.fix is None or is_growing:
        gang.short_since = time.monotonic()
    elif time.monotonic() - gang.short_since > wait:
        head = f"a gang of {decision.size or 'any size'} cannot start: after {wait:g} s"
        gang.admitted.set_exception(Failure(f"{head} {decision.reason}; {decision.fix}"))


async def _listen(client: Comm, gang: GangState) -> None:
    """Anything else from the client, or its leaving, cancels the gang."""
    while (message := await client.read())["op"] == "measured":
        gang.sources = [CollectionInfo(*source) for source in message["sources"]]
    gang.client_error = message["error"]
    if message["grace"] and gang.attempt is not None and gang.attempt.has_watched:
        gang.is_ending = True
        await gang.attempt.interrupt("its script got SIGTERM", message["grace"])
    if gang.client_error and gang.attempt is not None:
        gang.stacks = await gang.attempt.stacks()


async def _tell_reasons(client: Comm, gang: GangState) -> None:
    while await gang.reason_changed.wait():
        gang.reason_changed.clear()
        await client.write({"op": "waiting", "reason": gang.reason})
