"""What has become of a fleet's groups, from their provider's answers and their workers."""

import asyncio
import logging
import math
import time
from collections.abc import Container, Iterator, Sequence

from dask.utils import format_time

from dask_rig.scaling import launchers, policy
from dask_rig.scaling.backend import Backend, Cause, GroupStatus
from dask_rig.scaling.policy import Group, Timing

logger = logging.getLogger("dask_rig")

_LOOK_SECONDS = 0.25
_FOR_CAUSE: dict[Cause, str] = {
    "pre-empted": "was pre-empted",
    "out of time": "has reached its walltime",
    "cancelled": "was cancelled",
    "node failure": "was on a node that failed",
}


class Watch:
    def __init__(self, backend: Backend, groups: dict[str, Group], timing: Timing) -> None:
        """`groups` are the fleet's own."""
        self.timing = timing
        #: The provider's latest word on each group.
        self.statuses: dict[str, GroupStatus] = {}
        self._backend, self._groups = backend, groups
        self._empty_since: dict[str, float] = {}
        self._changed_at, self._surveyed_at = time.monotonic(), -math.inf

    def note_change(self) -> None:
        """The provider is asked more often for a while."""
        self._changed_at = time.monotonic()

    def forget(self, name: str) -> None:
        self.statuses.pop(name, None)
        self._empty_since.pop(name, None)

    def set_end(self, group: Group, ends_at: float) -> None:
        policy.set_deadlines(group, ends_at, self.timing.drain, self.timing.renew_ahead)

    def is_requeued(self, group: Group, has_members: bool) -> bool:
        seen = self.statuses.get(group.name)
        has_run = group.running_at is not None
        return bool(seen and seen.state == "queued" and has_run and not has_members)

    def find_problem(self, group: Group, has_members: bool) -> str | None:
        now, timing = time.monotonic(), self.timing
        seen = self.statuses.get(group.name)
        if group.running_at is None and (has_members or (seen and seen.state != "queued")):
            group.running_at = now
        if has_members:
            self._empty_since.pop(group.name, None)
        elif seen and (seen.state == "ended" or (seen.state == "ending" and group.ready_at)):
            # One that never joined is left to finish ending, when its cause and log are known.
            return f"has ended ({seen.note})" if seen.note else "has ended"
        if group.ready_at is None:
            if group.running_at is not None and now - group.running_at > timing.join:
                return f"did not join within {format_time(timing.join)} (join_timeout)"
        elif not has_members:
            if group.name not in self._empty_since:
                self._empty_since[group.name] = self._changed_at = now
            if now - self._empty_since[group.name] > timing.lost:
                return f"has had no worker for {format_time(timing.lost)}"
        return None

    def incomplete(self, members: Container[str], workers: set[str]) -> Iterator[tuple[Group, str]]:
        """Groups that have lost one of their nodes, each with its problem."""
        now, patience = time.monotonic(), self.timing.lost
        for group in self._groups.values():
            if group.ready_at is None or group.is_leaving or group.name not in members:
                continue
            group.empty_nodes = {
                launcher: group.empty_nodes.get(launcher, now)
                for launcher, report in group.reports.items()
                if workers.isdisjoint(launchers.names_of_workers(launcher, report["workers"]))
            }
            if lost := [name for name, at in group.empty_nodes.items() if now - at > patience]:
                node = lost[0].rpartition("@")[2]
                yield group, f"has had no worker on {node} for {format_time(patience)}"

    def outside_cause(self, group: Group, notice: str | None) -> str | None:
        """What ends the group, if that is nothing which its log would explain.

        `notice` is the warning on which its launcher drained.
        """
        seen = self.statuses.get(group.name)
        cause = "pre-empted" if notice == launchers.SPOT_NOTICE else seen and seen.cause
        if not cause and time.monotonic() > group.ends_at:
            cause = "out of time"
        return _FOR_CAUSE[cause] if cause else notice and f"has ended on a warning ({notice})"

    async def keep_surveying(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            now, schedule = time.monotonic(), self._backend.poll_schedule
            names = [name for name in self._backend.accepted if name in self._groups]
            if names and schedule.is_due(now, -math.inf if self._is_steady() else self._changed_at):
                self._surveyed_at = now
                await self._survey(names)
                schedule.record_poll(time.monotonic())

    def _is_steady(self) -> bool:
        """Whether every group has its workers, and has been looked at since it got them."""
        return not self._empty_since and all(
            group.ready_at is not None and group.ready_at < self._surveyed_at
            for group in self._groups.values()
            if not group.is_leaving
        )

    async def _survey(self, names: Sequence[str]) -> None:
        asked_at = time.monotonic()
        try:
            statuses = await self._backend.survey(names)
        except Exception as error:
            logger.info("could not ask what has become of the workers' hosts: %s", error)
            return
        for name, seen in statuses.items():
            group = self._groups.get(name)
            # It may have begun to run while the answer was on its way.
            if group is None or (seen.state == "queued" and (group.running_at or 0) > asked_at):
                self.statuses.pop(name, None)
                continue
            self.statuses[name] = seen
            if seen.seconds_left is not None and group.ready_at is not None:
                self.set_end(group, asked_at + seen.seconds_left)
