"""The base of the cluster classes whose workers come in groups."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Coroutine, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

from dask.utils import parse_timedelta
from distributed import Adaptive, Scheduler, Status
from distributed.exceptions import WorkerStartTimeoutError
from distributed.utils import NoOpAwaitable

from dask_rig.deploy.base import POLL_SECONDS
from dask_rig.deploy.pool_keywords import group_count, naming_pool
from dask_rig.deploy.scheduler_cluster import SchedulerCluster
from dask_rig.errors import LaunchError, OptionError, UnknownOptionError
from dask_rig.launch.transport import prepare_transport
from dask_rig.options import Options, values
from dask_rig.pipeline import missing_resources
from dask_rig.project import sharing
from dask_rig.scaling import launchers
from dask_rig.scaling.adaptive import GroupAdaptive
from dask_rig.scaling.backend import Backend
from dask_rig.scaling.division import WorkerKind
from dask_rig.scaling.fleet import Fleet
from dask_rig.scaling.policy import GroupSize, ScalingTarget, Timing
from dask_rig.scaling.pools import UNNAMED, Limits, Pool, keep_informed, statuses_of
from dask_rig.scaling.scheduler_view import SchedulerView
from dask_rig.scaling.waiting import QueueTimeoutError

logger = logging.getLogger("dask_rig")

TIMING_DEFAULTS = {"join_timeout": "15m", "retire_timeout": "10m", "renew_ahead": None}
_TERMINATE_SECONDS = 5.0
# A shorter wait in a queue is not worth a word.
_QUIET_SECONDS = 10.0


def take_timing(given: dict[str, Any]) -> Timing:
    """Removes the keywords that every such cluster has."""
    join, retire, ahead = (
        values.checked(name, values.duration, given.pop(name, None) or default)
        for name, default in TIMING_DEFAULTS.items()
    )
    return Timing(join=join, retire=retire, renew_ahead=ahead)


@contextlib.contextmanager
def _quiet_about_cancellations() -> Iterator[None]:
    """A closing scheduler logs a traceback for each worker that has left but not yet hung up."""

    def is_kept(record: logging.LogRecord) -> bool:
        return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)

    theirs = logging.getLogger("distributed.scheduler")
    theirs.addFilter(is_kept)
    try:
        yield
    finally:
        theirs.removeFilter(is_kept)


async def _all_or_first_error(waits: Iterable[Coroutine[Any, Any, None]]) -> None:
    tasks = list(map(asyncio.ensure_future, waits))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class GroupCluster(SchedulerCluster):
    """Counts are in workers, and round up to whole groups. See docs/scaling.md."""

    #: What `scale` and `adapt` call the groups.
    group_unit: ClassVar[str]
    #: Whether starting means waiting for the first workers to join.
    waits_for_first_workers: ClassVar[bool] = True
    #: Whether the scheduler may be working on, out of our reach, when we lose it.
    may_outlive_our_connection: ClassVar[bool] = False

    #: Where the scheduler keeps the last group's results until the next has joined.
    handover_folder: str | None = None
    _closing: asyncio.Future[None] | None = None

    @functools.cached_property
    def _pools(self) -> dict[str, Pool]:
        return {}

    @functools.cached_property
    def _scheduler_view(self) -> SchedulerView:
        return SchedulerView(self)

    @property
    def _fleets(self) -> list[Fleet]:
        return [pool.fleet for pool in self._pools.values()]

    def set_up_fleet(
        self,
        backend: Backend,
        timing: Timing,
        options: Options,
        shape: GroupSize | None,
        target: ScalingTarget,
        *,
        name: str = UNNAMED,
        limits: Limits | None = None,
        workers: Sequence[WorkerKind] = (),
    ) -> None:
        """To be called before the constructor, once for each pool."""
        timing = dataclasses.replace(timing, drain=options.drain_timeout)
        fleet = Fleet(backend, self._scheduler_view, timing, shape, self.keep_log_line, name)
        fleet.peers = self._fleets
        for peer in fleet.peers:
            peer.peers.append(fleet)
        pool = Pool(name, fleet, backend, options, limits or Limits(), list(workers))
        self._refuse_beyond_limit(pool, target)
        fleet.target = target._replace(groups=pool.limits.least.groups or target.groups)
        fleet.limit = pool.limits.most.at_most(None)
        self._pools[name] = pool

    def _chosen(self, name: str | None) -> list[Pool]:
        """The pool of that name, or else all."""
        if name is None:
            return list(self._pools.values())
        if UNNAMED in self._pools:
            raise OptionError(f"this cluster was given no pools; leave out pool={name!r}")
        if not isinstance(name, str) or name not in self._pools:
            raise OptionError(f"there is no pool {name!r}; give one of {', '.join(self._pools)}")
        return [self._pools[name]]

    def _only(self, name: str | None, what: str) -> Pool:
        first, *others = self._chosen(name)
        if others:
            raise OptionError(
                f"{what} needs a pool, since the cluster has {', '.join(self._pools)}; "
                f"add one, as in pool={first.name!r}"
            )
        return first

    def _refuse_beyond_limit(self, pool: Pool, target: ScalingTarget) -> None:
        wanted, most = target.at_least(pool.fleet.shape), pool.limits.most.groups
        if most is not None and wanted > most:
            unit = self.group_unit
            raise OptionError(f"that takes {wanted} {unit}, but max_{unit} is {most}; ask for less")

    def parse_target(self, prefix: str, amounts: Mapping[str, Any]) -> ScalingTarget:
        """From keywords such as minimum_jobs, for that prefix."""
        parsed = {}
        for field, unit in zip(
            ScalingTarget._fields, (self.group_unit, "", "cores", "memory"), strict=True
        ):
            name = f"{prefix}_{unit}".strip("_") or "n_workers"
            if (amount := amounts.get(name)) is not None and amount != math.inf:
                parsed[field] = values.checked(
                    name, values.byte_count if unit == "memory" else group_count, amount
                )
        return ScalingTarget(**parsed)

    def scale(
        self,
        n: int | None = None,
        memory: int | str | None = None,
        cores: int | None = None,
        *,
        pool: str | None = None,
        **groups: int | None,
    ) -> Any:
        """Have at least this much, in that pool. Groups that leave hand their results over."""
        if unknown := groups.keys() - {self.group_unit}:
            raise UnknownOptionError(
                f"scale takes workers, {self.group_unit}, cores or memory, not {min(unknown)!r}"
            )
        target = self.parse_target("", {"n_workers": n, "memory": memory, "cores": cores, **groups})
        for each in [self._only(pool, "scale")] if any(target) else self._chosen(pool):
            with naming_pool(each.name):
                self._scale(each, target)
        return NoOpAwaitable() if self.asynchronous else None

    def _scale(self, pool: Pool, target: ScalingTarget) -> None:
        fleet, capacity = pool.fleet, pool.backend.capacity
        wanted = target.at_least(fleet.shape)
        if wanted and fleet.is_closed:
            raise LaunchError("cannot scale a cluster that is closed; start a new one")
        if wanted > capacity and target.groups is not None:
            raise OptionError(f"cannot scale to {wanted} {self.group_unit}: there are {capacity}")
        self._refuse_beyond_limit(pool, target)
        fleet.target, fleet.keep_gangs = target, pool in self._adaptive_bounds
        if not fleet.keep_gangs:
            fleet.cap, fleet.last_to_go = ScalingTarget(), ()
        fleet.reset_backoff()

    def scale_up(self, n: int | None = None, **amounts: Any) -> Any:
        return self.scale(n, **amounts)

    async def scale_down(self, workers: Iterable[str | int]) -> None:
        """Send away the groups that these workers, given by name, belong to."""
        names = list(map(str, workers))
        for fleet in self._fleets:
            fleet.remove({launchers.group_of_worker(name, fleet.groups) or "" for name in names})

    def adapt(
        self, Adaptive: type[Adaptive] = Adaptive, *, pool: str | None = None, **options: Any
    ) -> Adaptive:
        """Follow the load, between `minimum` and `maximum` workers.

        Each also comes with _cores, _memory, or the groups' own unit, as in `maximum_jobs`.
        With `hard_maximum=True`, not even a replacement takes the cluster beyond its maximum.
        Each pool keeps within its own limits. With `pool`, the others go on as they were.
        """
        is_hard = values.checked("hard_maximum", values.boolean, options.pop("hard_maximum", False))
        given = Limits(self.parse_target("minimum", options), self.parse_target("maximum", options))
        has_bounds = any(given.least) or given.most != ScalingTarget()
        chosen = [self._only(pool, "a bound for adapt")] if has_bounds else self._chosen(pool)
        caps = {}
        for each in chosen:
            with naming_pool(each.name):
                caps[each] = self._checked_cap(each, given, is_hard)
        for each, cap in caps.items():
            each.fleet.cap = cap
        bounds = self._bounds = {**self._adaptive_bounds, **dict.fromkeys(chosen, given)}
        suffixes = ("", "_cores", "_memory", f"_{self.group_unit}")
        taken = {f"{bound}{suffix}" for bound in ("minimum", "maximum") for suffix in suffixes}
        rest = {name: value for name, value in options.items() if name not in taken}
        bases = (
            (GroupAdaptive,) if issubclass(GroupAdaptive, Adaptive) else (GroupAdaptive, Adaptive)
        )
        cls, view = type(Adaptive.__name__, bases, {}), self._scheduler_view
        return self.adopt_adaptive(lambda: cls(self, view, self._chosen(None), bounds, **rest))

    @property
    def _adaptive_bounds(self) -> Mapping[Pool, Limits]:
        return self._bounds if self.is_adaptive else {}

    def _checked_cap(self, pool: Pool, given: Limits, is_hard: bool) -> ScalingTarget:
        (least, most), shape, unit = given, pool.fleet.shape, self.group_unit
        if any(
            high is not None and (low or 0) > high for low, high in zip(least, most, strict=True)
        ):
            raise OptionError("adapt's minimum is above its maximum; swap them")
        self._refuse_beyond_limit(pool, least)
        if not is_hard:
            return ScalingTarget()
        counts = (n for n in (most.groups, pool.limits.most.groups) if n is not None)
        if (cap := most._replace(groups=min(counts, default=None))) == ScalingTarget():
            raise OptionError("hard_maximum needs a maximum; give one, such as maximum=8")
        if least.at_least(shape) > cap.at_most(shape):
            raise OptionError(
                f"no number of {unit} lies between adapt's minimum and its hard maximum; give "
                f"them as minimum_{unit} and maximum_{unit}"
            )
        return cap

    @property
    def plan(self) -> set[str]:
        """The names of the workers that are running or on their way."""
        return {f"{name}{end}" for name, spec in self.worker_spec.items() for end in spec["group"]}

    @property
    def requested(self) -> set[str]:
        specs = [(name, spec) for name, spec in self.worker_spec.items() if name in self.workers]
        return {f"{name}{end}" for name, spec in specs for end in spec["group"]}

    @property
    def worker_spec(self) -> dict[str, Any]:
        return {
            group.name: {"group": pool.name_endings(group)}
            for pool in self._pools.values()
            for group in list(pool.fleet.groups.values())
            if not group.is_leaving
        }

    @property
    def workers(self) -> dict[str, Any]:
        """The provider's object for each group."""
        return {
            k: v for pool in self._pools.values() for k, v in dict(pool.backend.accepted).items()
        }

    def failing_pools(self) -> dict[str, tuple[int, LaunchError]]:
        """For each pool that has never had a worker, how many starts failed, and the last error."""
        return {
            n: failed for n, pool in self._pools.items() if (failed := pool.fleet.failed_starts)
        }

    def wait_for_workers(
        self, n_workers: int, timeout: float | str | None = None, *, pool: str | None = None
    ) -> Any:
        """Raises the reason if workers cannot start. With `pool`, only its workers count."""
        if not isinstance(n_workers, int) or n_workers < 1:
            raise OptionError(f"n_workers must be a positive integer, not {n_workers!r}")
        only = None if pool is None else self._only(pool, "wait_for_workers").fleet
        return self.sync(self._wait_for_running, n_workers, parse_timedelta(timeout), only)  # type: ignore[no-untyped-call]

    async def _wait_for_running(
        self, wanted: int, timeout: float | None, only: Fleet | None = None
    ) -> None:
        fleets, began = [only] if only else self._fleets, time.monotonic()
        telling = self.background.start(self._tell_why_we_wait(fleets))
        try:
            while (running := await self._count_running(wanted, only)) < wanted:
                for fleet in fleets:
                    fleet.raise_if_failed()
                if timeout and time.monotonic() - began > timeout:
                    if why := ". ".join(each["text"] for fleet in fleets for each in fleet.waiting):
                        raise QueueTimeoutError(running, wanted, timeout, why)
                    raise WorkerStartTimeoutError(running, wanted, timeout)
                await asyncio.sleep(POLL_SECONDS)
        finally:
            telling.cancel()

    async def _tell_why_we_wait(self, fleets: Sequence[Fleet]) -> None:
        """Once for each reason, and again when the queue first has an estimate for it."""
        told = set()
        while True:
            await asyncio.sleep(_QUIET_SECONDS)
            for activity in (each for fleet in fleets for each in fleet.waiting):
                if (cause := (activity["reason"], bool(activity["estimated_start"]))) not in told:
                    told.add(cause)
                    logger.warning("%s", activity["text"])

    async def _count_running(self, wanted: int, only: Fleet | None = None) -> int:
        def counted(workers: Mapping[str, Any]) -> list[Any]:
            return [
                worker
                for worker in workers.values()
                if only is None or launchers.group_of_worker(str(worker["name"]), only.groups)
            ]

        listed = len(counted(self.scheduler_info["workers"]))
        if listed < wanted or any(fleet.is_closed for fleet in self._fleets):
            return min(listed, wanted - 1)
        workers = (await self._scheduler_view.ask("identity", n_workers=-1))["workers"]
        return sum(worker["status"] == "running" for worker in counted(workers))

    def before_start(self) -> None:
        for pool in self._pools.values():
            prepare_transport(pool.options)

    async def after_start(self) -> None:
        await sharing.share(self.scheduler_comm)  # type: ignore[arg-type]
        for pool in self._pools.values():
            if len(self._pools) > 1:
                await missing_resources.announce_slots(self.scheduler_comm, pool.workers)
            else:
                may_have_gpus = pool.has_gpus or not pool.workers
                await missing_resources.announce_guess(
                    self.scheduler_comm, pool.options, may_have_gpus
                )
        await self._scheduler_view.open()
        await self._scheduler_view.show([], statuses_of(self._pools.values()))
        for fleet in self._fleets:
            fleet.open(self.name)
        self.background.start(keep_informed(self._scheduler_view, self._pools.values()))
        self.background.start(self._stop_without_scheduler())
        if self.waits_for_first_workers:
            for fleet in self._fleets:
                fleet.lifecycle.on("wait")
            waits = [self._wait_for_first_groups(pool) for pool in self._pools.values()]
            await _all_or_first_error(waits)
            for fleet in self._fleets:
                fleet.lifecycle.on("waited")
        else:
            await self._wait_accepted()

    async def _wait_for_first_groups(self, pool: Pool) -> None:
        while not pool.fleet.is_complete:
            pool.fleet.raise_if_failed()
            await asyncio.sleep(POLL_SECONDS)

    async def _wait_accepted(self) -> None:
        for fleet in self._fleets:
            await fleet.step()
        for fleet in self._fleets:
            await fleet.wait_accepted()

    async def _stop_without_scheduler(self) -> None:
        await self.wait_for_loss_of_scheduler()
        if self._closing is None:
            logger.warning("lost the scheduler at %s; scaling has stopped", self.scheduler_address)
            self._freeze()
            if not self.may_outlive_our_connection:
                await self.before_close()

    def __await__(self) -> Generator[Any, None, Self]:
        """Also waits until the provider has accepted the groups that are wanted."""
        yield from super().__await__()
        yield from self._wait_accepted().__await__()
        return self

    async def before_close(self) -> None:
        self._closing = self._closing or asyncio.ensure_future(self._end_everything())
        await asyncio.shield(self._closing)

    def _freeze(self) -> None:
        for fleet in self._fleets:
            fleet.freeze()

    async def _end_everything(self) -> None:
        self._freeze()
        # The scheduler goes first, or the workers would pass their results to each other.
        if isinstance(self.scheduler, Scheduler):
            with _quiet_about_cancellations():
                await self.scheduler.close()
        elif self.scheduler_comm is not None and self.scheduler.status == Status.running:
            # It can fail in any way as it closes, and the groups must still be ended.
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self.scheduler_comm.terminate(), _TERMINATE_SECONDS)
        closing = [] if self.scheduler is None else [self.scheduler.close()]
        await asyncio.gather(*(fleet.close() for fleet in self._fleets), *closing)
