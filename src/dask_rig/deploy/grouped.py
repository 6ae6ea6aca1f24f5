"""The base of the cluster classes whose workers come in groups."""

import asyncio
import contextlib
import dataclasses
import logging
import math
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from distributed import Adaptive, Scheduler, Status
from distributed.exceptions import WorkerStartTimeoutError
from distributed.utils import NoOpAwaitable

from dask_rig.deploy.base import POLL_SECONDS
from dask_rig.deploy.scheduler_cluster import SchedulerCluster
from dask_rig.errors import LaunchError, OptionError, UnknownOptionError
from dask_rig.launch.transport import prepare_transport
from dask_rig.options import Options, values
from dask_rig.pipeline import missing_resources
from dask_rig.scaling import launchers
from dask_rig.scaling.adaptive import GroupAdaptive
from dask_rig.scaling.backend import Backend
from dask_rig.scaling.fleet import Fleet, Timing
from dask_rig.scaling.policy import Group, GroupSize, ScalingTarget
from dask_rig.scaling.scheduler_view import SchedulerView
from dask_rig.scaling.waiting import QueueTimeoutError

logger = logging.getLogger("dask_rig")

TIMING_DEFAULTS = {"join_timeout": "15m", "retire_timeout": "10m", "renew_ahead": None}
_TERMINATE_SECONDS = 5.0
# A shorter wait in a queue is not worth a word.
_QUIET_SECONDS = 10.0
_count = values.whole_number(0, 10**7)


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
    may_have_gpus = True

    def set_up_fleet(
        self,
        backend: Backend,
        timing: Timing,
        options: Options,
        shape: GroupSize | None,
        target: ScalingTarget,
    ) -> None:
        """To be called before the constructor."""
        self.rig_options = options
        timing = dataclasses.replace(timing, drain=options.drain_timeout)
        self._backend, self._scheduler_view = backend, SchedulerView(self)
        self._fleet = Fleet(backend, self._scheduler_view, timing, shape, self.keep_log_line)
        self._fleet.target = target
        self._closing: asyncio.Future[None] | None = None

    def parse_target(self, prefix: str, amounts: Mapping[str, Any]) -> ScalingTarget:
        """From keywords such as minimum_jobs, for that prefix."""
        parsed = {}
        for field, unit in zip(
            ScalingTarget._fields, (self.group_unit, "", "cores", "memory"), strict=True
        ):
            name = f"{prefix}_{unit}".strip("_") or "n_workers"
            if (amount := amounts.get(name)) is not None and amount != math.inf:
                parsed[field] = values.checked(
                    name, values.byte_count if unit == "memory" else _count, amount
                )
        return ScalingTarget(**parsed)

    def scale(
        self,
        n: int | None = None,
        memory: int | str | None = None,
        cores: int | None = None,
        **groups: int | None,
    ) -> Any:
        """Have at least this much. Groups that leave hand their results over first."""
        if unknown := groups.keys() - {self.group_unit}:
            raise UnknownOptionError(
                f"scale takes workers, {self.group_unit}, cores or memory, not {min(unknown)!r}"
            )
        target = self.parse_target("", {"n_workers": n, "memory": memory, "cores": cores, **groups})
        wanted = target.at_least(self._fleet.shape)
        if wanted and self._fleet.is_closed:
            raise LaunchError("cannot scale a cluster that is closed; start a new one")
        if wanted > self._backend.capacity and target.groups is not None:
            raise OptionError(
                f"cannot scale to {wanted} {self.group_unit}: there are {self._backend.capacity}"
            )
        self._fleet.target, self._fleet.keep_gangs = target, self.is_adaptive
        if not self.is_adaptive:
            self._fleet.cap = ScalingTarget()
        self._fleet.reset_backoff()
        return NoOpAwaitable() if self.asynchronous else None

    def scale_up(self, n: int | None = None, **amounts: Any) -> Any:
        return self.scale(n, **amounts)

    async def scale_down(self, workers: Iterable[str | int]) -> None:
        """Send away the groups that these workers, given by name, belong to."""
        owners = (launchers.group_of_worker(str(name), self._fleet.groups) for name in workers)
        self._fleet.remove({owner for owner in owners if owner})

    def adapt(self, Adaptive: type[Adaptive] = Adaptive, **options: Any) -> Adaptive:
        """Follow the load, between `minimum` and `maximum` workers.

        Each also comes with _cores, _memory, or the groups' own unit, as in `maximum_jobs`.
        With `hard_maximum=True`, not even a replacement takes the cluster beyond its maximum.
        """
        is_hard = values.checked("hard_maximum", values.boolean, options.pop("hard_maximum", False))
        least, most = self.parse_target("minimum", options), self.parse_target("maximum", options)
        if any(
            high is not None and (low or 0) > high for low, high in zip(least, most, strict=True)
        ):
            raise OptionError("adapt's minimum is above its maximum; swap them")
        if is_hard and most == ScalingTarget():
            raise OptionError("hard_maximum needs a maximum; give one, such as maximum=8")
        if is_hard and least.at_least(self._fleet.shape) > most.at_most(self._fleet.shape):
            raise OptionError(
                f"no number of {self.group_unit} lies between adapt's minimum and its hard "
                f"maximum; give them as minimum_{self.group_unit} and maximum_{self.group_unit}"
            )
        self._fleet.cap = most if is_hard else ScalingTarget()
        suffixes = ("", "_cores", "_memory", f"_{self.group_unit}")
        bounds = {f"{bound}{suffix}" for bound in ("minimum", "maximum") for suffix in suffixes}
        rest = {name: value for name, value in options.items() if name not in bounds}
        bases = (
            (GroupAdaptive,) if issubclass(GroupAdaptive, Adaptive) else (GroupAdaptive, Adaptive)
        )
        cls = type(Adaptive.__name__, bases, {})
        return self.adopt_adaptive(lambda: cls(self, self._fleet, least, most, **rest))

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
        groups = [group for group in list(self._fleet.groups.values()) if not group.is_leaving]
        return {group.name: {"group": self._name_endings(group)} for group in groups}

    def _name_endings(self, group: Group) -> list[str]:
        """Workers on several nodes are named after those, which are known once they join."""
        if self._backend.nodes == 1 or group.ready_at is None:
            sizes = {"": self._fleet.shape.workers if self._fleet.shape else 1}
        else:
            sizes = {k.removeprefix(group.name): v["workers"] for k, v in group.reports.items()}
        return [end for node, n in sizes.items() for end in launchers.names_of_workers(node, n)]

    @property
    def workers(self) -> dict[str, Any]:
        """The provider's object for each group."""
        return dict(self._backend.accepted)

    async def _wait_for_running(self, wanted: int, timeout: float | None) -> None:
        telling = self.background.start(self._tell_why_we_wait())
        try:
            await super()._wait_for_running(wanted, timeout)
        except WorkerStartTimeoutError as error:
            if why := ". ".join(activity["text"] for activity in self._fleet.waiting):
                raise QueueTimeoutError(
                    error.available_workers, wanted, error.timeout, why
                ) from None
            raise
        finally:
            telling.cancel()

    async def _tell_why_we_wait(self) -> None:
        """Once for each reason, and again when the queue first has an estimate for it."""
        told = set()
        while True:
            await asyncio.sleep(_QUIET_SECONDS)
            for activity in self._fleet.waiting:
                if (cause := (activity["reason"], bool(activity["estimated_start"]))) not in told:
                    told.add(cause)
                    logger.warning("%s", activity["text"])

    async def _count_running(self, wanted: int) -> int:
        if (listed := len(self.scheduler_info["workers"])) < wanted or self._fleet.is_closed:
            return min(listed, wanted - 1)
        workers = (await self._scheduler_view.ask("identity", n_workers=-1))["workers"].values()
        return sum(worker["status"] == "running" for worker in workers)

    def _raise_if_failed(self, wanted: int) -> None:
        failure, self._fleet.failure = self._fleet.failure, None
        if failure is not None:
            raise failure
        if self._fleet.is_closed:
            raise LaunchError(
                "no more workers will come: the cluster has closed or lost its scheduler"
            )

    def before_start(self) -> None:
        prepare_transport(self.rig_options)

    async def after_start(self) -> None:
        await missing_resources.announce_guess(
            self.scheduler_comm, self.rig_options, self.may_have_gpus
        )
        await self._fleet.open(self.name)
        self.background.start(self._stop_without_scheduler())
        if self.waits_for_first_workers:
            self._fleet.lifecycle.on("wait")
            await self._wait_for_first_groups()
            self._fleet.lifecycle.on("waited")
        else:
            await self._fleet.step()
            await self._fleet.wait_accepted()

    async def _wait_for_first_groups(self) -> None:
        while not self._fleet.is_complete:
            self._raise_if_failed(self._fleet.wanted)
            await asyncio.sleep(POLL_SECONDS)

    async def _stop_without_scheduler(self) -> None:
        await self.wait_for_loss_of_scheduler()
        if self._closing is None:
            logger.warning("lost the scheduler at %s; scaling has stopped", self.scheduler_address)
            self._fleet.freeze()
            if not self.may_outlive_our_connection:
                await self.before_close()

    def __await__(self) -> Generator[Any, None, Self]:
        """Also waits until the provider has accepted the groups that are wanted."""
        yield from super().__await__()
        yield from self._fleet.step().__await__()
        yield from self._fleet.wait_accepted().__await__()
        return self

    async def before_close(self) -> None:
        self._closing = self._closing or asyncio.ensure_future(self._end_everything())
        await asyncio.shield(self._closing)

    async def _end_everything(self) -> None:
        self._fleet.freeze()
        # The scheduler goes first, or the workers would pass their results to each other.
        if isinstance(self.scheduler, Scheduler):
            with _quiet_about_cancellations():
                await self.scheduler.close()
        elif self.scheduler_comm is not None and self.scheduler.status == Status.running:
            # It can fail in any way as it closes, and the groups must still be ended.
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self.scheduler_comm.terminate(), _TERMINATE_SECONDS)
        closing = [] if self.scheduler is None else [self.scheduler.close()]
        await asyncio.gather(self._fleet.close(), *closing)
