"""Jobs as groups of workers."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Collection, Mapping

from dask_jobqueue.core import Job
from distributed import Status

from dask_rig.errors import LaunchError
from dask_rig.jobqueue import commands
from dask_rig.jobqueue.queues.base import UNLISTED, QueueSystem
from dask_rig.scaling.backend import Backend, GroupStatus, tail
from dask_rig.scaling.poll_schedule import PollSchedule

logger = logging.getLogger("dask_rig")

_SUBMISSIONS_AT_ONCE = 4
_CANCEL_SECONDS, _ENDING_SECONDS = 20.0, 3.0
# Some sites answer from a cache, which they refresh every minute or so.
_CACHE_SECONDS = 150.0
# How late an overloaded queue may still act on a submission that it did not answer.
_LATE_SECONDS = 600.0
_TAIL_BYTES = 8192


class Jobs(Backend):
    has_queue = True

    def __init__(
        self,
        system: QueueSystem,
        make_job: Callable[[str], Job],
        walltime: float | None,
        nodes: int,
        poll_interval: float | None,
    ) -> None:
        super().__init__()
        self._system, self._make_job, self.walltime = system, make_job, walltime
        self.nodes = nodes
        if poll_interval is None:
            self.poll_schedule = PollSchedule(shortest=2.0, longest=60.0, spacing=30.0, burst=20)
        else:
            self.poll_schedule = PollSchedule(poll_interval, poll_interval, spacing=poll_interval)
        self._submitting = asyncio.Semaphore(_SUBMISSIONS_AT_ONCE)
        # Until when each job may wrongly be said to be so.
        self._unlisted_until: dict[str, float] = {}
        self._queued_until: dict[str, float] = {}
        # Submissions that failed, with when. The queue may have taken them all the same.
        self._unconfirmed: dict[Job, float] = {}

    async def start(self, name: str, is_wanted: Callable[[], bool]) -> None:
        async with self._submitting:
            if is_wanted():
                self.accepted[name] = await self._submit(self._make_job(name))
                self._unlisted_until[name] = time.monotonic() + _CACHE_SECONDS

    async def _submit(self, job: Job) -> Job:
        try:
            return await job
        except commands.NotRunError:
            raise
        except (LaunchError, ValueError):  # The latter for an answer with no id in it.
            with contextlib.suppress(LaunchError):
                await self._look_for_unconfirmed(job)
            if job.job_id is None:
                self._unconfirmed[job] = time.monotonic()
                raise
        job.status = Status.running
        return job

    async def _look_for_unconfirmed(self, wanted: Job | None = None) -> None:
        """`wanted` gets its id, if it is listed. Others have been replaced, and are cancelled."""
        late, asked_at = list(self._unconfirmed), time.monotonic()
        if not (any_job := wanted or next(iter(late), None)):
            return
        listed = await self._system.own_jobs(any_job)
        if wanted:
            wanted.job_id = next((id for id, text in listed.items() if wanted.tag in text), None)
        if ids := [id for id, text in listed.items() if any(job.tag in text for job in late)]:
            (await commands.run([*self._system.cancel_command(any_job), *ids])).checked()
        for job in late:
            if asked_at > self._unconfirmed.get(job, asked_at) + _LATE_SECONDS:
                del self._unconfirmed[job]

    async def close(self) -> None:
        try:
            await self._look_for_unconfirmed()
        except LaunchError as error:
            logger.warning(
                "a submission failed, and may have left a job that could not be cancelled (%s); "
                "look for it in the queue. If it starts, it finds no scheduler and ends",
                error,
            )
        self._unconfirmed.clear()

    def note_ready(self, name: str) -> None:
        self._queued_until.setdefault(name, time.monotonic() + _CACHE_SECONDS)

    def label(self, name: str) -> str:
        return f"job {self.accepted[name].job_id}" if name in self.accepted else "a job"

    async def survey(self, names: Collection[str]) -> Mapping[str, GroupStatus]:
        with contextlib.suppress(LaunchError):
            await self._look_for_unconfirmed()
        jobs = {name: self.accepted[name] for name in names if name in self.accepted}
        if not jobs:
            return {}
        ids = [job.job_id for job in jobs.values()]
        seen = await self._system.survey(next(iter(jobs.values())), ids)
        found = {name: seen[job.job_id] for name, job in jobs.items() if job.job_id in seen}
        return {name: own for name, own in found.items() if self._is_current(name, own)}

    def _is_current(self, name: str, seen: GroupStatus) -> bool:
        """A cached listing lacks a job that is new, and has one waiting that has begun."""
        now = time.monotonic()
        if seen == UNLISTED:
            return now > self._unlisted_until.get(name, 0.0)
        self._unlisted_until.pop(name, None)
        if seen.state == "queued":
            return now > self._queued_until.get(name, 0.0)
        self._queued_until[name] = 0.0
        return True

    async def stop(self, names: Collection[str]) -> None:
        """A cancellation fails for a job that has just ended, so the queue is asked instead."""
        ours = left = [name for name in names if name in self.accepted]
        deadline, rest = time.monotonic() + _CANCEL_SECONDS, 0.25
        while left and not await self._cancel(left):
            if left := await self._still(left, "queued", "running", None):
                if time.monotonic() > deadline:
                    raise LaunchError(f"could not cancel {', '.join(map(self.label, left))}")
                await asyncio.sleep(rest := rest * 2)
        # Briefly, so that a replacement does not meet a quota that these still count toward.
        deadline, rest = time.monotonic() + _ENDING_SECONDS, 0.1
        while left and time.monotonic() + 3 * rest < deadline:
            if not self.poll_schedule.has_budget(time.monotonic() + 3 * rest):
                break
            await asyncio.sleep(rest := rest * 3)
            left = await self._still(left, "queued", "running", "ending")
        for name in ours:
            self._unlisted_until.pop(name, None)
            self._queued_until.pop(name, None)

    async def _still(self, names: list[str], *states: str | None) -> list[str]:
        """Those in any of these states. None is for a job whose state cannot be had."""
        self.poll_schedule.record_poll(time.monotonic())
        jobs, seen = [self.accepted[name] for name in names], {}
        with contextlib.suppress(LaunchError):
            seen = await self._system.survey(jobs[0], [job.job_id for job in jobs])
        found = [seen[job.job_id].state if job.job_id in seen else None for job in jobs]
        return [name for name, state in zip(names, found, strict=True) if state in states]

    async def _cancel(self, names: list[str]) -> bool:
        jobs = [self.accepted[name] for name in names]
        command = [*self._system.cancel_command(jobs[0]), *(job.job_id for job in jobs)]
        with contextlib.suppress(LaunchError):
            return not (await commands.run(command)).status
        return False

    async def explain(self, name: str) -> str:
        if name not in self.accepted:
            return ""
        for path in await self._system.logs_of(self.accepted[name]):
            with contextlib.suppress(OSError), path.open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
                if text := tail(str(path), log.read().decode(errors="replace")):
                    return text
        return "It left no log that can be read from here; give log_directory a shared folder."
