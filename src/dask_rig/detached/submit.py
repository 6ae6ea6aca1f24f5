"""Checking a run, making its folder, and queueing its driver."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask.config
from dask_jobqueue.core import Job

from dask_rig.deploy.pool_keywords import naming_pool
from dask_rig.detached import control, jobs
from dask_rig.detached.settings import Settings
from dask_rig.errors import LaunchError, OptionError, RigWarning
from dask_rig.jobqueue.cluster import access_among
from dask_rig.jobqueue.single_job import Queue, cluster_class
from dask_rig.project.snapshot import take_snapshot
from dask_rig.runs import folder
from dask_rig.runs.folder import Run
from dask_rig.runs.records import Description
from dask_rig.scaling.pools import UNNAMED

# dask-jobqueue's own default would end most runs, so these hours are tried in its place.
_STOCK_WALLTIMES, _HOURS = ("00:30:00", "00:30"), (24, 12, 8, 4, 2, 1)
_CAN_BE_ASKED = ("slurm", "sge")


async def submit(
    name: str, command: Sequence[str], settings: Settings, resubmissions: int
) -> tuple[Run, Settings]:
    """Returns the settings as they were completed. If it raises, nothing is left in the queue."""
    folder.check_name(name)
    snapshot = take_snapshot(Path(command[0]))
    _check_syntax(command[0], snapshot.files[snapshot.script])
    earlier = await _ended_run_named(name)
    await _sample_jobs(settings.scheduler, settings.cluster)  # Its errors are the plainest.
    queue = Queue(settings.scheduler, access := access_among(settings.cluster | settings.driver))
    with warnings.catch_warnings(action="ignore", category=RigWarning):  # They have been given.
        cluster = await _checked_cluster(settings, queue)
    driver = await _checked_driver(settings, queue)
    settings = dataclasses.replace(settings, cluster=cluster, driver=driver)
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


async def _problem_with(queue: Queue, job: Job) -> str | None:
    try:
        await queue.system.check_queue(job)
    except OptionError as error:
        return str(error)
    refusal = await queue.system.refusal_of(job)
    return refusal and f"the queue would not run such a job: {refusal}"


async def _sample_jobs(scheduler: str, keywords: dict[str, Any]) -> dict[str, Job]:
    cluster = cluster_class(scheduler)(asynchronous=True, **keywords)
    try:
        return cluster.sample_jobs()
    finally:
        await cluster.close()


def _with_walltimes(scheduler: str, keywords: dict[str, Any]) -> list[dict[str, Any]]:
    """To be tried in turn. The last has the keywords as they are."""
    section = keywords.get("config_name") or scheduler
    configured = dask.config.get(f"jobqueue.{section}.walltime", None)
    if "walltime" in keywords or configured not in _STOCK_WALLTIMES:
        return [keywords]
    minutes = ":00" * configured.count(":")  # LSF's has no seconds.
    return [*({**keywords, "walltime": f"{hours}{minutes}"} for hours in _HOURS), keywords]


async def _checked_cluster(settings: Settings, queue: Queue) -> dict[str, Any]:
    """With a walltime for each pool, where the queue can be asked which it would take."""
    shared = {name: value for name, value in settings.cluster.items() if name != "pools"}
    pools = settings.cluster.get("pools", {UNNAMED: {}})
    checked: dict[str, dict[str, Any]] = {}
    for pool, own in pools.items():
        choices = _with_walltimes(settings.scheduler, shared | own)
        for keywords in choices if settings.scheduler in _CAN_BE_ASKED else choices[-1:]:
            trial = own | {name: keywords[name] for name in keywords.keys() & {"walltime"}}
            alone = shared | ({"pools": {pool: trial}} if pool else trial)
            job = (await _sample_jobs(settings.scheduler, alone))[pool]
            if (problem := await _problem_with(queue, job)) is None:
                checked[pool] = trial
                break
        else:
            with naming_pool(pool):
                raise OptionError(problem)
    return shared | checked.get(UNNAMED, {"pools": checked})


async def _checked_driver(settings: Settings, queue: Queue) -> dict[str, Any]:
    choices = _with_walltimes(settings.scheduler, jobs.driver_keywords(settings, queue))
    for keywords in choices:
        try:
            job = queue.job(keywords, "true", "dask-rig-trial")
            is_large = queue.system.gpus_in(job) or (queue.system.nodes_in(job) or 1) > 1
            if is_large and "job_extra_directives" not in settings.driver:
                raise OptionError("job_extra_directives would give it the workers' GPUs or nodes")
            if (problem := await _problem_with(queue, job)) is None:
                return keywords
        except OptionError as error:
            problem = str(error)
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
