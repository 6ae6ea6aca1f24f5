"""What the cluster classes of all the queues share."""

import asyncio
import logging
import os
import secrets
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from dask_jobqueue.core import Job
from distributed import Scheduler

from dask_rig.deploy import scheduler
from dask_rig.deploy.grouped import GroupCluster, take_timing
from dask_rig.deploy.pool_keywords import Pools, keywords_by_pool, naming_pool, take_limits
from dask_rig.deploy.remote import remote_options
from dask_rig.errors import OptionError
from dask_rig.jobqueue.arguments import FOR_CLUSTER, Arguments
from dask_rig.jobqueue.backend import Jobs
from dask_rig.jobqueue.queues.base import QueueSystem
from dask_rig.jobqueue.template import NO_NAME, JobTemplate
from dask_rig.network import keys
from dask_rig.options import values
from dask_rig.runs import presence
from dask_rig.runs.environment import JOB_TAG_VARIABLE, this_job
from dask_rig.scaling.pools import UNNAMED

if TYPE_CHECKING:
    from dask_rig.options import keywords

logger = logging.getLogger("dask_rig")

_FOR_BASE_CLASS = ("name", "loop", "asynchronous", "silence_logs")
_NOT_FOR_POOLS = {*FOR_CLUSTER, "job_cls", "scheduler_cls"} - {"config_name"}
_NO_ADDRESS = "tcp://scheduler:8786"


def access_among(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those that may say which of a site's clusters or servers has the jobs."""
    names = ("job_extra_directives", "cancel_command_extra")
    return {name: keywords[name] for name in names if keywords.get(name)}


class QueueCluster(GroupCluster):
    """Submits and scales one of dask-jobqueue's job classes. See docs/batch-queues.md."""

    queue_system: QueueSystem
    job_cls: type[Job]
    group_unit = "jobs"
    waits_for_first_workers = False

    def __init__(
        self,
        n_workers: int = 0,
        job_cls: type[Job] | None = None,
        *,
        pools: Pools | None = None,
        min_jobs: int | None = None,
        max_jobs: int | None = None,
        gpus_per_job: int | None = None,
        gpu_type: str | None = None,
        nodes_per_job: int | None = None,
        node_launcher: str | None = None,
        drain_signal: Any = None,
        poll_interval: float | str | None = None,
        shared_temp_directory: str | os.PathLike[str] | None = None,
        scheduler_options: Mapping[str, Any] | None = None,
        scheduler_cls: Callable[..., Scheduler] = scheduler.make_scheduler,
        **rest: "Unpack[keywords.Queue]",
    ) -> None:
        given: dict[str, Any] = dict(rest)
        given.update(
            shared_temp_directory=shared_temp_directory, scheduler_options=scheduler_options
        )
        for_pools = {
            "n_workers": n_workers,
            "min_jobs": min_jobs,
            "max_jobs": max_jobs,
            "gpus_per_job": gpus_per_job,
            "gpu_type": gpu_type,
            "poll_interval": poll_interval,
            "nodes_per_job": nodes_per_job,
            "node_launcher": node_launcher,
            "drain_signal": drain_signal,
            **given,
        }
        take_timing(given)
        take_limits(given, self.group_unit)
        job_cls = self.job_cls = job_cls or self.job_cls
        arguments = Arguments(job_cls, given)
        options, _ = remote_options(arguments.worker_options(True), arguments.worker_defaults())
        #: How the tag of each of its jobs begins, by which they can be found in the queue.
        self.job_tag = os.environ.get(JOB_TAG_VARIABLE) or f"dask-rig-{secrets.token_hex(6)}"
        self._templates: dict[str, JobTemplate] = {}
        self._backends: list[Jobs] = []
        self._presence: presence.Presence | None = None
        kind, (within, own_job) = type(self).job_cls.config_name, this_job()
        self._as_a_run: dict[str, Any] = {
            "name": given.get("name"),
            "job_id": own_job if within == kind else None,
            "scheduler": kind,
            "queue_access": access_among(given),
        }
        self.shared_temp_directory = arguments.setting("shared_temp_directory")
        shared = keys.shared_folder(self.shared_temp_directory)
        self.handover_folder = str(shared)
        self._keys = keys.KeyFiles(
            keys.security_across_hosts(options),
            shared,
            "give a shared_temp_directory that the nodes can read",
        )
        try:
            for name, of_pool in keywords_by_pool(pools, for_pools, _NOT_FOR_POOLS).items():
                with naming_pool(name):
                    self._add_pool(name, job_cls, of_pool)
            security, own = self._keys.security, {"silence_logs": "error", **arguments.for_cluster}
            settings = scheduler.settings_among(own, arguments.setting("scheduler_options"))
            settings = scheduler.reachable_settings(settings, options, security)
            self._dashboard_address = settings["dashboard_address"]
            super().__init__(
                make_scheduler=lambda: scheduler_cls(**settings),
                security=security,
                **{name: own[name] for name in _FOR_BASE_CLASS if name in own},
            )
        except BaseException:
            self._keys.remove()
            raise

    def _add_pool(self, name: str, job_cls: type[Job], given: dict[str, Any]) -> None:
        target = self.parse_target("", {"n_workers": given.pop("n_workers")})
        timing, limits = take_timing(given), take_limits(given, self.group_unit)
        interval = values.checked("poll_interval", values.duration, given.pop("poll_interval"))
        if interval == 0:
            raise OptionError("poll_interval=0 would flood the queue; give a time, such as '60s'")
        # Its own, since one may remember what it learns of the site.
        system = type(self.queue_system)()
        template = self._templates[name] = JobTemplate(
            system, job_cls, given, self._keys, name, self.job_tag
        )
        # So that directives which cannot be written are refused before anything starts.
        self._make_job(name)
        jobs = Jobs(
            system,
            lambda group: self._make_job(name, group),
            template.walltime,
            template.nodes,
            interval,
        )
        self._backends.append(jobs)
        self.set_up_fleet(
            jobs,
            timing,
            template.options,
            template.shape,
            target,
            name=name,
            limits=limits,
            workers=template.workers,
        )

    def _make_job(self, pool: str = UNNAMED, name: str = NO_NAME) -> Job:
        try:
            address = self.scheduler.contact_address or self.scheduler.address
        except (AttributeError, ValueError):  # It has not started.
            address = _NO_ADDRESS
        return self._templates[pool].make(address, name)

    def sample_jobs(self) -> dict[str, Job]:
        """One for each pool, by its name, as it would be submitted."""
        return {name: self._make_job(name) for name in self._templates}

    def job_ids(self) -> list[str]:
        """Of those that the queue has accepted, and that have not been cancelled."""
        return [job.job_id for job in self.workers.values()]

    def job_script(self, pool: str | None = None) -> str:
        """What is submitted for each job of that pool, but for the job's name."""
        return str(self._make_job(self._only(pool, "job_script").name).job_script())

    @property
    def job_header(self) -> str | None:
        """The script's directives, for the first pool."""
        return self._make_job(next(iter(self._templates))).job_header  # type: ignore[no-any-return]

    @property
    def job_name(self) -> str:
        return str(self._make_job(next(iter(self._templates))).job_name)

    def scale(  # type: ignore[override]
        self,
        n: int | None = None,
        jobs: int | None = None,
        memory: int | str | None = None,
        cores: int | None = None,
        *,
        pool: str | None = None,
    ) -> Any:
        """Have at least this much, in that pool. Jobs that leave hand their results over first."""
        return super().scale(n, jobs=jobs, memory=memory, cores=cores, pool=pool)

    async def after_start(self) -> None:
        # A pool may not be needed for hours, so its first job would show a slip too late.
        for name, template in self._templates.items():
            if name != UNNAMED:
                with naming_pool(name):
                    await template.system.check_queue(self._make_job(name))
        if JOB_TAG_VARIABLE not in os.environ:  # Or it is part of a submitted run.
            self._presence = presence.announce(job_tag=self.job_tag, **self._as_a_run)
        if self._presence is not None:
            self.background.start(self._stay_listed(self._presence))
        await super().after_start()

    async def _stay_listed(self, listed: presence.Presence) -> None:
        """For `dask-rig list` and the other commands, of which `cancel` closes the cluster."""
        listed.publish(self.scheduler, self.security, self.dashboard_link)
        await listed.until_cancelled(self.job_ids)
        if listed.is_open:  # Or it has found the outcome that this cluster wrote as it closed.
            logger.warning("closing the cluster, for `dask-rig cancel`")
            await self.before_close()

    async def before_close(self) -> None:
        try:
            if self._presence is not None:
                await self._presence.close()
        finally:  # Whatever happens to the run's folder, no job may be left.
            await super().before_close()
            await asyncio.gather(*(jobs.close() for jobs in self._backends))
            self._keys.remove()
