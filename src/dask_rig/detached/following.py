"""`dask-rig status` of a run, whether it waits, runs or has ended."""

import contextlib
import dataclasses
import time
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

from dask_rig.detached import control, views
from dask_rig.detached.connection import contact_of
from dask_rig.detached.control import State
from dask_rig.errors import RigError
from dask_rig.monitor import terminal
from dask_rig.monitor.status import Status
from dask_rig.monitor.status_client import statuses
from dask_rig.monitor.wording import span
from dask_rig.options import Options
from dask_rig.runs.folder import Run
from dask_rig.runs.presence import STATUS

# The queue is shared by everyone, so a watcher asks it seldom.
_ASK_SECONDS = 30.0


class RunView(NamedTuple):
    run: Run
    state: State
    #: The scheduler's answer, or else the last that the driver saved.
    status: Status | None
    is_live: bool


async def views_of(run: Run, options: Options, timeout: float) -> AsyncGenerator[RunView, None]:
    """A fresh one for each that is taken."""
    while True:
        state, asked_at = await control.state_of(run), time.monotonic()
        with contextlib.suppress(RigError):
            address, security = contact_of(run, state)
            source = statuses(address, dataclasses.replace(options, security=security), timeout)
            async with contextlib.aclosing(source):
                async for status in source:
                    yield RunView(run, state, status, is_live=True)
        attempts = len(run.attempts())
        while True:
            yield RunView(run, state, (run.read(STATUS) or {}).get("status"), is_live=False)
            has_news = run.outcome() or len(run.attempts()) > attempts
            if has_news or time.monotonic() > asked_at + _ASK_SECONDS:
                break


def lines_of(shown: Status | RunView, hosts_only: bool, height: int | None = None) -> list[str]:
    if not isinstance(shown, RunView):
        return terminal.lines_of(shown, hosts_only, height)
    lines = views.heading(shown.run, shown.state)
    if shown.status is None or shown.state.word == "waiting":
        return lines
    lines.append("")
    if shown.state.outcome is not None:
        lines.append("The cluster, when it was last seen:")
    elif not shown.is_live:
        ago = span(time.time() - shown.status["time"])
        lines.append(f"The scheduler cannot be reached from here. The cluster, {ago} ago:")
    room = height and max(1, height - len(lines))
    return [*lines, *terminal.lines_of(shown.status, hosts_only, room)]


def as_json_fields(shown: Status | RunView) -> Any:
    if not isinstance(shown, RunView):
        return shown
    cluster = {"cluster": shown.status, "is_live": shown.is_live}
    return {**views.as_json(shown.run, shown.state), **cluster}
