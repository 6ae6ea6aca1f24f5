"""`dask-rig logs`."""

import asyncio
import contextlib
import os
import re
import shutil
import sys
import time
from pathlib import Path

import click

from dask_rig.cli.command import RigCommand
from dask_rig.cli.reporting import plain_reports
from dask_rig.detached import control
from dask_rig.errors import LaunchError, RunError
from dask_rig.runs import folder
from dask_rig.runs.folder import Run

_READ_SECONDS, _ASK_SECONDS = 0.25, 30.0


@click.command(name="logs", cls=RigCommand)
@click.argument("name")
@click.option("--follow", "-f", is_flag=True, help="Keep printing, until the run ends or Ctrl-C.")
@click.option("--job", metavar="ID", help="Print that job's own log, such as a job of workers.")
def main(name: str, follow: bool, job: str | None) -> None:
    """Print what a run's script and scheduler have printed. NAME may be a job's id."""
    with plain_reports(), contextlib.suppress(KeyboardInterrupt):
        run = folder.find(name)
        printed = dict.fromkeys(_logs_of(run, job), 0)
        is_over, asked_at = not follow, time.monotonic()
        while True:
            for path, offset in printed.items():
                # Opened each time, so that NFS shows what another host has added.
                with contextlib.suppress(FileNotFoundError), path.open("rb") as log:
                    log.seek(offset)
                    shutil.copyfileobj(log, sys.stdout.buffer)
                    printed[path] = log.tell()
            sys.stdout.flush()
            if is_over:
                return
            is_over = run.outcome() is not None
            if time.monotonic() > asked_at + _ASK_SECONDS:
                asked_at = time.monotonic()
                asyncio.run(control.state_of(run))  # A driver that was killed records no outcome.
            time.sleep(_READ_SECONDS)


def _logs_of(run: Run, job: str | None) -> list[Path]:
    if job is None and run.is_submitted:
        return [run.output]
    job = job or next((attempt.job_id for attempt in run.attempts()), None)
    if job is None:
        raise RunError(f"{run.name} prints to wherever it was started; give --job for a job's log")
    named = re.compile(rf"(^|-|\.[oe]){re.escape(job)}(\.|$)")
    found = [path for path in sorted(run.logs.glob("*")) if named.search(path.name)]
    if not found and run.description.scheduler:
        with contextlib.suppress(LaunchError, ImportError):
            paths = asyncio.run(control.queue_of(run).logs_of(job))
            found = [Path(run.description.directory, path) for path in paths]
    if not (found := list(filter(os.path.isfile, dict.fromkeys(found)))):
        jobs = ", ".join(sorted(run.job_ids())) or "none yet"
        raise RunError(f"found no log of job {job}; the jobs of {run.name} are {jobs}")
    return found
