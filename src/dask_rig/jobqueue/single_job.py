"""Jobs that each run one command, and that are found by their tags from any host."""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from dask_jobqueue.core import Job

from dask_rig import jobqueue
from dask_rig._upstream import jobqueue as upstream
from dask_rig.errors import LaunchError
from dask_rig.jobqueue import commands
from dask_rig.jobqueue.arguments import Arguments
from dask_rig.jobqueue.cluster import QueueCluster
from dask_rig.scaling.backend import GroupStatus

_CANCEL_SECONDS, _LONGEST_REST_SECONDS = 90.0, 5.0


def cluster_class(scheduler: str) -> type[QueueCluster]:
    """By the name of its section in dask-jobqueue's config."""
    classes: Iterator[type[QueueCluster]] = (getattr(jobqueue, name) for name in jobqueue.__all__)
    return next(cls for cls in classes if cls.job_cls.config_name == scheduler)


class Queue:
    def __init__(self, scheduler: str, access: Mapping[str, Any]) -> None:
        """`access` has those keywords of a job that say which cluster or server to ask."""
        cls = cluster_class(scheduler)
        self.system, self.job_cls = type(cls.queue_system)(), cls.job_cls
        disk = {"disk": "1GB"} if scheduler == "htcondor" else {}
        self._any_job = self._plain({"cores": 1, "memory": "1GB", **disk, **access})

    def _plain(self, keywords: Mapping[str, Any]) -> Job:
        arguments = Arguments(self.job_cls, keywords)
        arguments.check_size()
        arguments.for_job.update(self.system.changes_to(arguments.setting))

        class SingleJob(upstream.calling_through(commands.call_for_job), self.job_cls):  # type: ignore[misc,name-defined]
            @contextlib.contextmanager
            def job_file(self) -> Iterator[str]:
                with tempfile.NamedTemporaryFile("w", prefix=self.tag, suffix=".sh") as file:
                    print(self.job_script(), end="", file=file, flush=True)
                    yield file.name

        return arguments.plain_job(SingleJob)

    def job(
        self, keywords: Mapping[str, Any], command: str, tag: str, after: str | None = None
    ) -> Job:
        """On one node. It does not start before the job `after` has ended, however that ends."""
        job = self._plain({**keywords, "job_script_prologue": []})
        job.tag = tag
        self.system.ask_for_nodes(job, 1)
        self.system.add_tag(job)
        if self.system.no_rerun:
            self.system.add_directive(job, self.system.no_rerun)
        if after is not None:
            self.system.start_after(job, after)
        self.system.finish_script(job, command)
        return job

    async def submit(self, job: Job) -> str:
        """Returns its id. The queue may have taken it even if the command failed."""
        try:
            await job.start()
        except commands.NotRunError:
            raise
        except (LaunchError, ValueError) as error:
            with contextlib.suppress(LaunchError):
                job.job_id = next(iter(await self.tagged(job.tag)), None)
            if job.job_id is None:
                raise LaunchError(str(error)) from None
        return str(job.job_id)

    async def survey(self, ids: Sequence[str]) -> dict[str, GroupStatus]:
        return await self.system.survey(self._any_job, ids)

    async def postpone(self, job_id: str, seconds: float) -> None:
        with contextlib.suppress(LaunchError):
            await self.system.postpone(self._any_job, job_id, seconds)

    async def logs_of(self, job_id: str) -> list[str]:
        self._any_job.job_id = job_id
        return list(map(str, await self.system.logs_of(self._any_job)))

    async def tagged(self, tag: str) -> list[str]:
        """The ids of those that have not ended, and whose tags begin so."""
        listed = await self.system.own_jobs(self._any_job)
        return [job_id for job_id, text in listed.items() if tag in text]

    async def cancel(self, tag: str, but: Collection[str | None] = (), wait: bool = True) -> None:
        """Those whose tags begin so. Waiting also catches any that a dying job still submits."""
        deadline, rest = time.monotonic() + _CANCEL_SECONDS, 0.1
        cancelled = set[str]()
        while left := [job for job in await self.tagged(tag) if job not in but]:
            if fresh := [job for job in left if job not in cancelled]:
                # It fails for a job that has just ended, so the next listing decides.
                answer = await commands.run([*self.system.cancel_command(self._any_job), *fresh])
                cancelled.update(() if answer.status else fresh)
            if cancelled.issuperset(left) and (not wait or time.monotonic() > deadline):
                return
            if time.monotonic() > deadline:
                raise LaunchError(f"could not cancel the jobs {', '.join(left)}; do so yourself")
            await asyncio.sleep(rest := min(2 * rest, _LONGEST_REST_SECONDS))
