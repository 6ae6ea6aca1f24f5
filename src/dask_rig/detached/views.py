"""A run as lines for a terminal, and as JSON."""

import dataclasses
import getpass
import shlex
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from dask_rig.detached import endings
from dask_rig.detached.control import State
from dask_rig.errors import printable
from dask_rig.monitor.wording import span
from dask_rig.runs.folder import Run
from dask_rig.runs.presence import REPORTS
from dask_rig.runs.records import FORMAT_VERSION, Attempt
from dask_rig.tables import table_lines

_LOCAL_PORT, _MOST_JOBS = 8787, 10


def _when(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


def _job_of(run: Run, state: State) -> str | None:
    number = state.attempt.number if state.attempt else 0
    if (state.word == "waiting" or not number) and (submission := run.submission(number + 1)):
        return submission.job_id
    return state.attempt.job_id if state.attempt else None


def _seconds_of(run: Run, state: State) -> float | None:
    """Since its first attempt began."""
    if state.attempt is None:
        return None
    return max(
        0.0, (state.outcome.at if state.outcome else time.time()) - run.attempts()[0].started
    )


def as_json(run: Run, state: State) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "name": run.name,
        "state": state.word,
        "detail": state.detail,
        "job_id": _job_of(run, state),
        "exit_status": state.outcome.exit_status if state.outcome else None,
        "created": run.description.created,
        "seconds": _seconds_of(run, state),
        "command": run.description.command,
        "folder": str(run.path),
        "attempts": list(map(dataclasses.asdict, run.attempts())),
        "writes": list((run.read(REPORTS) or {}).get("writes", {}).values()),
    }


def listing(runs: Sequence[tuple[Run, State]]) -> list[str]:
    rows = [
        [
            *(run.name, state.word, _job_of(run, state) or "", _when(run.description.created)),
            "" if (seconds := _seconds_of(run, state)) is None else span(seconds),
            shlex.join(run.description.command)[:60],
        ]
        for run, state in runs
    ]
    return table_lines(["Name", "State", "Job", "Created", "Time", "Command"], rows)


def heading(run: Run, state: State) -> list[str]:
    return [printable(line) for line in _heading(run, state)]


def _heading(run: Run, state: State) -> Iterator[str]:
    attempt, seconds = state.attempt, span(_seconds_of(run, state) or 0)
    if state.outcome is not None:
        after = f", after {seconds}" if attempt else ""
        yield f"{run.name}: {state.word} at {_when(state.outcome.at)}{after}"
    elif state.word == "running" and attempt is not None:
        job = f" in job {attempt.job_id}" if attempt.job_id else ""
        left = (
            f", {span(attempt.deadline - time.time())} of walltime left" if attempt.deadline else ""
        )
        yield f"{run.name}: running for {seconds}{job} on {attempt.host}{left}"
    else:
        yield f"{run.name}: {state.word}"
    yield from (f"  {line}" for line in state.detail.splitlines())
    yield ""
    yield f"Command:    {shlex.join(run.description.command)}"
    yield f"Folder:     {run.path}"
    if attempt is not None and (jobs := attempt.worker_jobs):
        earlier = f"{len(jobs) - _MOST_JOBS} earlier, " * (len(jobs) > _MOST_JOBS)
        yield f"Jobs:       {earlier}{', '.join(jobs[-_MOST_JOBS:])} (of workers)"
    if (most := run.description.resubmissions) and attempt is not None:
        yield f"Attempt:    {attempt.number} of at most {most + 1}"
        for each in run.attempts()[: attempt.number - 1]:
            yield f"            {_when(each.seen)}  {endings.what_happened(each, each.cause)}"
    if state.word == "running" and attempt is not None and attempt.dashboard:
        yield from _tunnel_to(attempt)
    for report in (run.read(REPORTS) or {}).get("writes", {}).values():
        yield f"{'Wrote:' if report.get('complete') else 'Unfinished:':<12}{report.get('text')}"


def _tunnel_to(attempt: Attempt) -> Iterator[str]:
    link, login = urlsplit(attempt.dashboard or ""), f"{getpass.getuser()}@{socket.gethostname()}"
    forward = f"ssh -N -L {_LOCAL_PORT}:{link.hostname}:{link.port}"
    if link.hostname == "127.0.0.1" and attempt.host != socket.gethostname():
        login = f"-J {login} {getpass.getuser()}@{attempt.host}"
    if link.port is None:  # The user's own template for links.
        yield f"Dashboard:  {attempt.dashboard}"
    else:
        yield f"Dashboard:  on your own computer, run  {forward} {login}"
        yield f"            and open http://localhost:{_LOCAL_PORT}{link.path}"
