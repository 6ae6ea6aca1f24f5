"""Carrying out the policy: starting, draining and replacing the groups of one pool."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from dask_rig.background import Background
from dask_rig.errors import LaunchError
from dask_rig.lifecycle import Lifecycle
from dask_rig.scaling import launchers, policy, waiting
from dask_rig.scaling.backend import Backend
from dask_rig.scaling.policy import Group, GroupSize, ScalingTarget, Timing
from dask_rig.scaling.scheduler_view import SchedulerView
from dask_rig.scaling.states import FLEET_MOVES, FleetState, GroupState
from dask_rig.scaling.watch import Watch

logger = logging.getLogger("dask_rig")

_STEP_SECONDS = 0.25
_EXPLAIN_SECONDS = 30.0
# A group that lasted this long was not failing from the start.
_SETTLED_SECONDS = 60.0
# For the running tasks of a group that `adapt` lets go, if no walltime comes sooner.
_FINISH_SECONDS = 7 * 86400.0


class Fleet:
    """`target`, `keep_gangs` and `cap` may be set from any thread; the rest runs on one loop."""

    def __init__(
        self,
        backend: Backend,
        scheduler_view: SchedulerView,
        timing: Timing,
        shape: GroupSize | None,
        keep_line: Callable[[str], None],
        pool: str = "",
    ) -> None:
        self.target = ScalingTarget()
        #: Whether scaling down leaves alone the groups that hold a gang.
        self.keep_gangs = False
        #: The most that there may be, counting replacements and those that are leaving.
        self.cap = ScalingTarget()
        #: The most that may be wanted, in groups, whatever the target comes to.
        self.limit = math.inf
        #: The groups that scaling down takes only after all the others.
        self.last_to_go: Container[str] = ()
        #: The fleets of the cluster's other pools.
        self.peers: list[Fleet] = []
        self.shape = shape
        self.groups: dict[str, Group] = {}
        #: Why the latest group that never became ready failed, until raised or outdated.
        self.failure: LaunchError | None = None
        #: How many groups have failed to start, and why the last did, until one has succeeded.
        self.failed_starts: tuple[int, LaunchError] | None = None
        self.lifecycle = Lifecycle(FleetState.RUNNING, FLEET_MOVES)
        self._backend, self._scheduler_view = backend, scheduler_view
        self.watch = Watch(backend, self.groups, timing)
        self._keep_line, self._pool = keep_line, pool
        self._finishing: set[str] = set()
        self._prefix = ""
        self._numbers = itertools.count()
        self._backoff = policy.Backoff()
        self._not_stopped: set[str] = set()
        self._smallest = math.inf
        self._warned: set[str] = set()
        self._starts: dict[str, asyncio.Task[None]] = {}
        self._background = Background("scaling the cluster")
        # Never cancelled, which could lose track of what the provider runs.
        self._provider_calls = Background("starting or stopping a group")
        self._stepping = asyncio.Lock()

    @property
    def is_closed(self) -> bool:
        return self.lifecycle.state is FleetState.CLOSED

    @property
    def wanted(self) -> int:
        return int(min(self._backend.capacity, self.limit, self.target.at_least(self.shape)))

    @property
    def is_complete(self) -> bool:
        staying = (group for group in self.groups.values() if not group.is_leaving)
        return sum(group.ready_at is not None for group in staying) >= self.wanted

    @property
    def staying(self) -> set[str]:
        return {group.name for group in self.groups.values() if not group.is_leaving}

    @property
    def finishing(self) -> int:
        """How many groups are no longer wanted, and wait for their running tasks."""
        return len(self._finishing)

    @property
    def coming(self) -> int:
        """How many groups are wanted and have yet to join, unless starts keep failing."""
        is_failing = self.lifecycle.state is FleetState.FAILING and self._backoff.is_lasting
        if is_failing or self.is_closed:
            return 0
        ready = {g.name for g in self.groups.values() if g.ready_at and not g.is_leaving}
        return max(0, self.wanted - len(self._scheduler_view.members(ready)))

    @property
    def waiting(self) -> list[dict[str, Any]]:
        """Why groups are still in the queue, as activities."""
        queued = (g.name for g in self.groups.values() if g.running_at is None and not g.is_leaving)
        seen = self.watch.statuses
        return waiting.activities(
            {self._label(name): seen[name] for name in queued if name in seen}
        )

    def _label(self, name: str) -> str:
        return self._backend.label(name) + f" of the pool {self._pool}" * bool(self._pool)

    def open(self, cluster: str) -> None:
        self._prefix = f"{cluster}-{self._pool}" if self._pool else cluster
        self._background.start(self._keep_stepping())
        self._background.start(self.watch.keep_surveying())

    def raise_if_failed(self) -> None:
        """For those who wait for workers. Each failure is raised once."""
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure
        if self.is_closed:
            raise LaunchError(
                "no more workers will come: the cluster has closed or lost its scheduler"
            )

    def reset_backoff(self) -> None:
        self.failure = None
        self.lifecycle.on("reset")
        self._backoff.reset()

    async def count_busy(self) -> int:
        """The groups that are staying, and have tasks."""
        return len(await self._scheduler_view.busy(self.staying))

    def remove(self, names: Container[str]) -> None:
        chosen = [g for g in self.groups.values() if g.name in names and not g.is_leaving]
        if chosen:
            self.target = ScalingTarget(groups=max(0, self.wanted - len(chosen)))
            self._retire(chosen)

    async def wait_accepted(self) -> None:
        if starts := [start for start in self._starts.values() if not start.done()]:
            await asyncio.wait(starts)

    def freeze(self) -> None:
        self.lifecycle.on("close")
        self._background.cancel()

    async def close(self) -> None:
        self.freeze()
        await self._background.wait()
        left_earlier = list(self._not_stopped)
        await asyncio.gather(self._stop(list(self.groups.values())), self._end(left_earlier))
        await self._provider_calls.wait()

    def _report(self, action: str, text: str, level: int = logging.WARNING) -> None:
        logger.log(level, "%s", text)
        self._keep_line(text)
        if not self.is_closed:
            self._background.start(
                self._scheduler_view.log_event({"action": action, "message": text})
            )

    # Deciding

    async def _keep_stepping(self) -> None:
        while not self.is_closed:
            try:
                await self.step()
            except Exception:
                logger.exception("could not scale the cluster; trying again")
            await asyncio.sleep(_STEP_SECONDS)

    async def step(self) -> None:
        async with self._stepping:
            with contextlib.suppress(OSError):  # The workers will leave a scheduler that is gone.
                if not self.is_closed:
                    await self._step()

    async def _step(self) -> None:
        groups = self.groups.values()
        if any(group.ready_at is None and not group.is_leaving for group in groups):
            for name, report in (await self._scheduler_view.take_reports(self.groups)).items():
                owner = launchers.group_of(name, self.groups)
                if owner and not self.groups[owner].is_leaving:
                    self._take_report(self.groups[owner], name, report)
        members = self._scheduler_view.members(self.groups)
        for group in groups:
            if not group.is_leaving:
                self._check(group, group.name in members)
        if self._backend.nodes > 1:
            # The other nodes' results can still be saved.
            for group, problem in self.watch.incomplete(
                members, self._scheduler_view.worker_names()
            ):
                self._report("group-lost", f"{self._label(group.name)} {problem}")
                self._retire([group])

        decision = policy.decide(groups, self.wanted, time.monotonic())
        if any(group.ready_at is not None for group in (*decision.surplus, *decision.expiring)):
            ranked = await self._scheduler_view.idlest_first(self.groups)
            ranked.sort(key=lambda group: group.name in self.last_to_go)
            decision = policy.decide(groups, self.wanted, time.monotonic(), ranked, self.keep_gangs)
        if self.is_closed:
            return
        for group in decision.expiring:
            seen = self.watch.statuses.get(group.name)
            is_preempted = seen and seen.cause == "pre-empted"
            why = "was pre-empted" if is_preempted else "is near its walltime"
            text = f"{self._label(group.name)} {why}, and hands over"
            self._report("group-expiring", text, logging.WARNING if is_preempted else logging.INFO)
            self._retire([group], task_timeout=group.drain_at - time.monotonic())
        if self.peers and self.keep_gangs:
            # Their tasks may be another pool's kind of work, which is not worth starting again.
            for group in decision.surplus:
                self._finishing.add(group.name)
                self._retire([group], min(_FINISH_SECONDS, group.last_drain_at - time.monotonic()))
        elif decision.surplus:
            self._retire(decision.surplus)
        if self.lifecycle.state is FleetState.START_FAILED:
            return
        most = min(self._backend.capacity, self.cap.at_most(self.shape) - len(self._not_stopped))
        room = max(0, min(decision.start, most - len(self.groups)))
        for _ in range(self._backoff.admit(int(room), time.monotonic())):
            self._start_one()

    def _take_report(self, group: Group, launcher: str, report: Mapping[str, Any]) -> None:
        if "error" in report:
            where = launcher.removeprefix(group.name).replace("@", " on ")
            problem = f"could not start its workers{where}: {report['error']}"
            self._report_loss(group, problem, explained=True)
            return
        # Every job would say the same.
        for warning in report.get("warnings", ()):
            if warning not in self._warned:
                self._warned.add(warning)
                self._report("group-differs", f"{self._label(group.name)}: {warning}")
        group.reports[launcher] = report
        if len(group.reports) < self._backend.nodes:
            return
        now = group.ready_at = time.monotonic()
        self.watch.note_change()
        has = GroupSize(
            *(sum(own[key] for own in group.reports.values()) for key in GroupSize._fields)
        )
        self._smallest = min(has.workers, self._smallest)
        _, cores, memory = self.shape or (0, 0, 0)
        self.shape = GroupSize(int(self._smallest), cores or has.cores, memory or has.memory)
        self.failed_starts = None
        self._backend.note_ready(group.name)
        if self._backend.walltime:
            self.watch.set_end(group, now + self._backend.walltime - report["age"])
        if self.lifecycle.state is FleetState.FAILING:
            self.reset_backoff()
        self.lifecycle.on("ready")

    def _check(self, group: Group, has_members: bool) -> None:
        if self.watch.is_requeued(group, has_members):
            self.groups[group.name] = Group(group.name, group.number, time.monotonic())
            if group.ready_at is not None:
                text = f"{self._label(group.name)} was pre-empted or requeued, and waits again"
                self._report("group-requeued", text)
        elif problem := self.watch.find_problem(group, has_members):
            self._report_loss(group, problem)

    # Starting and stopping

    def _start_one(self) -> None:
        number = next(self._numbers)
        self.watch.note_change()
        group = Group(f"{self._prefix}-{number}", number, time.monotonic())
        self.groups[group.name] = group

        def is_wanted() -> bool:
            return not group.is_leaving and not self.is_closed

        async def start() -> None:
            try:
                await self._backend.start(group.name, is_wanted)
            except Exception as error:
                if is_wanted():
                    self._report_loss(group, f"could not be started: {error}")
            else:
                self.watch.note_change()
                if not self._backend.has_queue:
                    group.running_at = group.running_at or time.monotonic()

        self._starts[group.name] = self._provider_calls.start(start())

    def _report_loss(self, group: Group, problem: str, explained: bool = False) -> None:
        now, group.state = time.monotonic(), GroupState.LEAVING
        if group.ready_at is not None and now - group.ready_at > _SETTLED_SECONDS:
            self._backoff.reset()
        elif now < group.renew_at:
            self._backoff.note_failure(group, now)

        seen = self.watch.statuses.get(group.name)
        is_failure = group.ready_at is None and not (seen and seen.was_taken_away)
        explained = explained or bool(seen and seen.never_ran)
        if is_failure:
            self.lifecycle.on("failed")

        async def report_and_stop() -> None:
            notice = None if is_failure else await self._scheduler_view.notice_to(group.name)
            cause = None if is_failure else self.watch.outside_cause(group, notice)
            text = f"{self._label(group.name)} {cause or problem}"
            with contextlib.suppress(Exception):
                async with asyncio.timeout(_EXPLAIN_SECONDS):
                    output = "" if explained or cause else await self._backend.explain(group.name)
                    text = f"{text}\n{output}".rstrip()
            if is_failure:
                self.failure = LaunchError(text)
                if self._smallest == math.inf:
                    self.failed_starts = (self.failed_starts or [0])[0] + 1, self.failure
                self.lifecycle.on("failed")  # Again, as the user may have scaled meanwhile.
            is_awaited = self.lifecycle.state in (FleetState.STARTING, FleetState.START_FAILED)
            level = logging.DEBUG if is_awaited else logging.WARNING
            self._report("group-failed" if is_failure else "group-lost", text, level)
            await self._stop([group])

        self._background.start(report_and_stop())

    def _retire(self, groups: Sequence[Group], task_timeout: float = 0.0) -> None:
        for group in groups:
            group.state = GroupState.LEAVING
        members = self._scheduler_view.members({group.name for group in groups})
        addresses = [address for own in members.values() for address in own]
        task_timeout = max(0.0, task_timeout)
        limit = min(group.ends_at for group in groups) - time.monotonic()
        timeout = max(1.0, min(limit, task_timeout + self.watch.timing.retire))

        async def hand_over_and_stop() -> None:
            view, may_store = self._scheduler_view, any(f.wanted for f in (self, *self.peers))
            try:
                problem = await view.hand_over(addresses, timeout, task_timeout, may_store)
            except Exception as error:  # They must be ended all the same.
                problem = repr(error)
            if problem:
                names = ", ".join(map(self._label, members))
                text = f"results held only by {names} may be lost: {problem}"
                self._report("drain-incomplete", text)
            await self._stop([group for group in groups if group.name in members])

        if members:
            self._background.start(hand_over_and_stop())
        self._background.start(self._stop([group for group in groups if group.name not in members]))

    async def _stop(self, groups: Sequence[Group]) -> None:
        """Once begun it is finished, whatever becomes of the caller."""

        async def stop(names: list[str]) -> None:
            await asyncio.wait([self._starts[name] for name in names])
            await self._end(names)
            for name in names:
                self._starts.pop(name, None)
                self.groups.pop(name, None)
                self.watch.forget(name)
                self._finishing.discard(name)

        present = [self.groups[group.name] for group in groups if group.name in self.groups]
        names = [group.name for group in present if group.state is not GroupState.STOPPING]
        for group in present:
            group.state = GroupState.STOPPING
        # One that is slow to start must not keep the others running.
        batches = [[name] for name in names if not self._starts[name].done()]
        batches.append([name for name in names if self._starts[name].done()])
        if stops := [self._provider_calls.start(stop(batch)) for batch in batches if batch]:
            await asyncio.wait(stops)

    async def _end(self, names: Sequence[str]) -> None:
        try:
            if names:
                await self._backend.stop(names)
        except Exception as error:
            self._not_stopped.update(names)  # Closing tries them again.
            text = f"could not end everything that was started, so end it yourself: {error}"
            self._report("group-left-behind", text, logging.ERROR)
        else:
            for name in names:
                self._not_stopped.discard(name)
                self._backend.accepted.pop(name, None)
