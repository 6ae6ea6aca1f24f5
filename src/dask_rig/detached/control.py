"""Finding out what has become of a run, and ending it. Any host that sees its folder can."""

import contextlib
import socket
import time
from typing import TYPE_CHECKING, NamedTuple

import psutil

from dask_rig.detached import endings
from dask_rig.errors import LaunchError
from dask_rig.runs.folder import Run
from dask_rig.runs.presence import pid_space
from dask_rig.runs.records import Attempt, Outcome
from dask_rig.scaling.backend import GroupStatus, tail

if TYPE_CHECKING:
    from dask_rig.jobqueue.single_job import Queue

# Some sites answer from a cache, which may not have a new job yet.
_CACHE_SECONDS = 150.0
_FRESH_SECONDS, _SILENT_SECONDS = 20.0, 600.0


class State(NamedTuple):
    #: "waiting", "running", or the outcome's state.
    word: str
    detail: str = ""
    #: The latest, if any has started.
    attempt: Attempt | None = None
    outcome: Outcome | None = None


def queue_of(run: Run) -> "Queue":
    from dask_rig.jobqueue.single_job import Queue

    return Queue(str(run.description.scheduler), run.description.queue_access)


async def state_of(run: Run) -> State:
    """If the run turns out to have died, its outcome is recorded and its jobs are cancelled."""
    attempt = next(reversed(run.attempts()), None)
    if (outcome := run.outcome()) is None:
        try:
            found = await (_of_submitted if run.is_submitted else _of_announced)(run, attempt)
        except (LaunchError, ImportError) as error:
            found = State("running" if attempt else "waiting", f"the queue is silent: {error}")
        if isinstance(found, State):
            return found._replace(attempt=attempt)
        outcome = found
    # The driver removes its keys last. While it is at that, it is left alone.
    if run.private.exists() and not _is_alive(attempt):
        with contextlib.suppress(LaunchError, ImportError):
            await clear_up(run, wait=False)
    return State(outcome.state, outcome.reason, attempt, outcome)


async def cancel(run: Run) -> Outcome:
    """A driver that is not one of the run's jobs sees the outcome, and stops."""
    outcome = run.conclude("cancelled", "by `dask-rig cancel`")
    if run.description.job_tag:
        await clear_up(run)
    return outcome


async def clear_up(run: Run, but: str | None = None, wait: bool = True) -> None:
    """For a run that has its outcome."""
    if tag := run.description.job_tag:
        await queue_of(run).cancel(tag, [but], wait)
    run.remove_keys()


async def job_status(run: Run, job_id: str, known_at: float) -> GroupStatus | None:
    """None if the queue does not say. `known_at` is when the job was last known to exist."""
    from dask_rig.jobqueue.queues.base import UNLISTED

    seen = (await queue_of(run).survey([job_id])).get(job_id)
    if seen != UNLISTED:
        return seen
    return None if time.time() < known_at + _CACHE_SECONDS else GroupStatus("ended")


async def how_it_ended(run: Run, attempt: Attempt) -> tuple[str | None, str] | None:
    """The cause, and any other word from the queue. None while the attempt's job may be running."""
    seen = await job_status(run, str(attempt.job_id), 0 if attempt.signal else attempt.started)
    if seen is None or seen.state in ("running", "ending"):
        return None
    # It may have heard of its end since `attempt` was read.
    attempt, is_requeued = run.attempts()[attempt.number - 1], seen.state == "queued"
    return endings.cause_of(attempt, seen.cause, is_requeued, seen.note), seen.note


async def _of_submitted(run: Run, attempt: Attempt | None) -> State | Outcome:
    number = attempt.number if attempt else 0
    if attempt is not None:
        is_at_work = _is_alive(attempt) and not attempt.signal  # So the queue is spared.
        if is_at_work or (ended := await how_it_ended(run, attempt)) is None:
            return State("running")
        if not endings.goes_on(run.description, attempt, ended[0]):
            return conclude_after(run, attempt, *ended)
    before = f"{endings.what_happened(attempt, *ended)}; " if attempt and ended else ""
    if (job := run.submission(number + 1)) is None:
        if attempt is None and time.time() < run.description.created + _SILENT_SECONDS:
            return State("waiting", "it is being submitted")
        return run.conclude("failed", f"{before}no job was submitted for the driver")
    seen = await job_status(run, job.job_id, job.at) or GroupStatus("queued")
    if seen.state == "queued":
        return State("waiting", f"{before}job {job.job_id} is in the queue{_aside(seen.note)}")
    if seen.state != "ended" or len(run.attempts()) > number:
        return State("waiting", f"{before}job {job.job_id} is starting")
    reason = f"{before}job {job.job_id} ended before the script began{_aside(seen.note)}"
    # A job that ran and failed has said why.
    output = "" if attempt else tail(str(run.output), run.end_of_output())
    if seen.cause == "cancelled":
        return run.conclude("cancelled", reason)
    hint = f"If it was not cancelled, check that the nodes see {run.path}."
    return run.conclude("failed", f"{reason}\n{output or ('' if attempt else hint)}".rstrip())


def conclude_after(run: Run, attempt: Attempt, cause: str | None, note: str = "") -> Outcome:
    return run.conclude(*endings.ending_of(run.description, attempt, cause, note), at=attempt.seen)


async def _of_announced(run: Run, attempt: Attempt | None) -> State | Outcome:
    """Silence alone ends no run: its process may be suspended, or the disk full."""
    if attempt is None or _is_alive(attempt):
        return State("running")
    if attempt.job_id is not None and (ended := await how_it_ended(run, attempt)):
        return conclude_after(run, attempt, *ended)
    if _is_gone(attempt):
        return conclude_after(run, attempt, endings.cause_of(attempt, None, False, ""))
    if time.time() > attempt.seen + _SILENT_SECONDS:
        return State("silent", f"see whether process {attempt.pid} on {attempt.host} is alive")
    return State("running")


def _is_gone(attempt: Attempt) -> bool:
    """As far as this host can see."""
    is_here = (attempt.host, attempt.pid_space) == (socket.gethostname(), pid_space())
    return is_here and not psutil.pid_exists(attempt.pid)


def _is_alive(attempt: Attempt | None) -> bool:
    return bool(attempt and time.time() < attempt.seen + _FRESH_SECONDS and not _is_gone(attempt))


def _aside(note: str) -> str:
    return f" ({note})" if note else ""
