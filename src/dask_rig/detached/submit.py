"""Checking a run, making its folder, and queueing its driver."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dask_jobqueue.core import Job

from dask_rig.deploy.pool_keywords import naming_pool
from dask_rig.deploy.remote import keywords_of
from dask_rig.detached import control, jobs
from dask_rig.detached.settings import Settings
from dask_rig.errors import LaunchError, OptionError
from dask_rig.jobqueue.cluster import access_among
from dask_rig.jobqueue.single_job import Queue, cluster_class
from dask_rig.project.snapshot import take_snapshot
from dask_rig.runs import folder
from dask_rig.runs.folder import Run
from dask_rig.runs.records import Description

# dask-jobqueue's own default of 30 minutes would end most runs.
_HOURS = (24, 12, 8, 4, 2, 1)


async def submit(
    name: str, command: Sequence[str], settings: Settings, resubmissions: int
) -> tuple[Run, Settings]:
    """Returns the settings as they were completed. If it raises, nothing is left in the queue."""
    folder.check_name(name)
    snapshot = take_snapshot(Path(command[0]))
    _check_syntax(command[0], snapshot.files[snapshot.script])
    earlier = await _ended_run_named(name)
    cluster = cluster_class(settings.scheduler)(asynchronous=True, **settings.cluster)
    try:
        samples = cluster.sample_jobs()
    finally:
        await cluster.close()
    queue = Queue(settings.scheduler, access := access_among(settings.cluster | settings.driver))
    for pool, job in samples.items():
        with naming_pool(pool):
            await _check(queue, job)
    settings = dataclasses.replace(settings, driver=await _checked_driver(settings, queue))
    description = Description(
        name=name,
        created=time.time(),
        directory=os.getcwd(),
        command=list(command),
        scheduler=settings.scheduler,
        queue_access=access,
        job_tag=f"dask-rig-{secrets.token_hex(6)}",
        script=snapshot.script,
        resubmissions=resubmissions,
        number=earlier.description.number + 1 if earlier else 1,
    )
    run = _create(description, earlier)
    try:
        run.logs.mkdir()
        run.output.touch()
        snapshot.save(run.code)
        run.write(jobs.SETTINGS, dataclasses.asdict(settings))
        roots = [os.path.dirname(snapshot.script), *snapshot.import_roots]
        jobs.write_scripts(run, settings, queue, list(dict.fromkeys(roots)))
        run.note_submission(1, await queue.submit(jobs.driver_job(run, settings, queue, 1)))
    except BaseException as error:
        with contextlib.suppress(LaunchError):
            await queue.cancel(str(description.job_tag), wait=False)
        shutil.rmtree(run.path, ignore_errors=True)
        if earlier:
            _kept_path(earlier).rename(earlier.path)
        raise _unwritable(error) if isinstance(error, OSError) else error from None
    return run, settings


def _check_syntax(path: str, source: bytes) -> None:
    """Better now than after hours in the queue."""
    try:
        compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise OptionError(f"{path} is not valid Python: {error}") from None


async def _ended_run_named(name: str) -> Run | None:
    if not os.path.lexists(folder.root() / name):
        return None
    state = await control.state_of(run := Run(folder.root() / name))
    if state.outcome is None:
        raise OptionError(
            f"the run {name} is still {state.word}; give another --name, or end it with "
            f"`dask-rig cancel {name}`"
        )
    await control.clear_up(run)  # Its last job may still be writing to the folder.
    return run


async def _check(queue: Queue, job: Job) -> None:
    await queue.system.check_queue(job)
    if refusal := await queue.system.refusal_of(job):
        raise OptionError(f"the queue would not run such a job: {refusal}")


async def _checked_driver(settings: Settings, queue: Queue) -> dict[str, Any]:
    """With the longest of the usual walltimes that the queue takes, if the user gave none."""
    given = jobs.driver_keywords(settings, queue)
    choices = [given]
    if "walltime" not in given and "walltime" in keywords_of([queue.job_cls]):
        seconds = "" if settings.scheduler == "lsf" else ":00"
        choices = [{**given, "walltime": f"{hours}:00{seconds}"} for hours in _HOURS] + [given]
    for keywords in choices:
        try:
            job = queue.job(keywords, "true", "dask-rig-trial")
            is_large = queue.system.gpus_in(job) or (queue.system.nodes_in(job) or 1) > 1
            if is_large and "job_extra_directives" not in settings.driver:
                raise OptionError("job_extra_directives would give it the workers' GPUs or nodes")
            await _check(queue, job)
            return keywords
        except OptionError as error:
            problem = error
    raise OptionError(
        f"for the driver's job, which runs the script: {problem}. Give it settings of its own "
        "under `driver` in the cluster file, or with --driver KEYWORD=VALUE"
    )


def _kept_path(run: Run) -> Path:
    return run.path.with_name(f"{run.name}.{run.description.number}")


def _create(description: Description, earlier: Run | None) -> Run:
    """The latest run of a name always has the same paths, so that `write` can continue."""
    try:
        if earlier:
            # If another submission got here first, this fails, and cannot move the new run.
            if _kept_path(earlier).exists():
                raise FileExistsError
            earlier.path.rename(_kept_path(earlier))
        else:
            kept = (p.suffix[1:] for p in folder.root().glob(f"{description.name}.*"))
            number = 1 + max(map(int, filter(str.isdecimal, kept)), default=0)
            description = dataclasses.replace(description, number=number)
        return Run.create(description, description.name)
    except FileExistsError:
        raise OptionError(
            f"another run has just taken the name {description.name}; give another --name"
        ) from None
    except OSError as error:
        raise _unwritable(error) from None


def _unwritable(error: OSError) -> OptionError:
    return OptionError(
        f"cannot write the run's folder in {folder.root()} ({error.strerror}); set "
        f"{folder.ROOT_VARIABLE} to a folder that all nodes share"
    )
