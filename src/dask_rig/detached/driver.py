"""One attempt at a submitted run, in the driver's job.

Each driver first queues a successor, which starts only when the driver's job has ended. A driver
that ends in good order cancels it. Otherwise the successor cancels the jobs that were left, and
then either records the outcome or runs the script again.
"""

import asyncio
import contextlib
import dataclasses
import logging
import os
import signal
import socket
import sys
import time

from dask_rig import running
from dask_rig.detached import control, endings, gang_notices, jobs
from dask_rig.detached.lifetime import Lifetime
from dask_rig.detached.settings import Settings
from dask_rig.errors import LaunchError, RigError
from dask_rig.jobqueue.cluster import QueueCluster
from dask_rig.jobqueue.script import warnings_for
from dask_rig.jobqueue.single_job import cluster_class
from dask_rig.options import values
from dask_rig.runs.folder import Run
from dask_rig.runs.presence import Presence

logger = logging.getLogger("dask_rig")

_POLL_SECONDS = 60.0
# Of a pool none of whose jobs has ever worked.
_MOST_FAILURES = 3
_SUBMISSION_TRIES = 3


class Driver:
    def __init__(self, run: Run, number: int) -> None:
        self._run, self._number, self._queue = run, number, control.queue_of(run)
        self._tag = str(run.description.job_tag)
        self._settings = Settings(**(run.read(jobs.SETTINGS) or {}))
        given = self._settings.cluster.get("poll_interval")
        self._interval = values.checked("poll_interval", values.duration, given) or _POLL_SECONDS
        self._job = jobs.driver_job(run, self._settings, self._queue, number)
        self._successor: str | None = None

    def main(self) -> int:
        """Returns the job's exit status."""
        run, number = self._run, self._number
        if len(attempts := run.attempts()) >= number:
            # The queue has started this job again by itself. Its successor decides what follows.
            if attempts[number - 1].cause is None:
                run.save_attempt(dataclasses.replace(attempts[number - 1], cause="pre-empted"))
            return 0
        own_id, status = asyncio.run(self._own_id()), 0
        if asyncio.run(self._take_over(own_id)):
            status = self._attempt(own_id)
        if run.outcome():
            asyncio.run(self._cancel_others(own_id))
            run.remove_keys()
        elif self._successor is not None:
            asyncio.run(self._queue.postpone(self._successor, 0))
        return status

    async def _own_id(self) -> str | None:
        """Whoever submitted this job may not have written that down yet."""
        if submission := self._run.submission(self._number):
            return submission.job_id
        with contextlib.suppress(LaunchError):
            for job_id in await self._queue.tagged(self._job.tag):
                self._run.note_submission(self._number, job_id)
                return job_id
        return None

    async def _cancel_others(self, own_id: str | None) -> None:
        await self._queue.cancel(self._tag, but=[own_id], wait=False)

    async def _take_over(self, own_id: str | None) -> bool:
        """Whether the script is to be run."""
        run = self._run
        while run.outcome() is None and self._number > 1:
            earlier = run.attempts()[self._number - 2]
            try:
                ended = await control.how_it_ended(run, earlier)
                if ended is not None:
                    await self._cancel_others(own_id)
            except LaunchError as error:
                logger.warning("cannot ask the queue about job %s: %s", earlier.job_id, error)
                ended = None
            if ended is None:  # At most until that job's walltime, or this one's.
                await asyncio.sleep(min(self._interval, 10))
            elif endings.goes_on(run.description, earlier, ended[0]):
                run.save_attempt(dataclasses.replace(earlier, cause=ended[0]))
                logger.info("%s; running the script again", endings.what_happened(earlier, *ended))
                break
            else:
                logger.error("%s", control.conclude_after(run, earlier, *ended).reason)
        return run.outcome() is None

    def _attempt(self, own_id: str | None) -> int:
        run = self._run
        warnings = warnings_for(self._queue.system, self._job, None)
        lifetime = Lifetime([signal.Signals[f"SIG{name}"] for name in warnings])
        presence = lifetime.presence = Presence(run, self._number, own_id)
        logger.info("%s starts in job %s on %s", run.name, own_id, socket.gethostname())
        try:
            self._successor = self._submit_successor(own_id)
            seen = lifetime.own_status()
            if left := (seen and seen.seconds_left) or self._queue.system.walltime_of(self._job):
                presence.update(deadline=time.time() + left)
            return self._run_script(lifetime, presence)
        except SystemExit as stop:  # A warning came before the script had started.
            lifetime.is_closing = True
            self._record_interruption(lifetime, presence)
            return stop.code if isinstance(stop.code, int) else 1
        except Exception as error:
            lifetime.is_closing = True
            reason = str(error) if isinstance(error, RigError) else repr(error)
            logger.error("%s", reason, exc_info=not isinstance(error, RigError))
            run.conclude("failed", reason)
            return 1
        finally:
            presence.remove_keys()

    def _submit_successor(self, own_id: str | None) -> str:
        number = self._number + 1
        job = jobs.driver_job(self._run, self._settings, self._queue, number, after=own_id)
        for tried in range(1, _SUBMISSION_TRIES + 1):
            try:
                self._run.note_submission(number, job_id := asyncio.run(self._queue.submit(job)))
                return job_id
            except LaunchError as error:
                problem = str(error).partition("; start the cluster")[0]
                time.sleep(tried * min(self._interval, 5) * (tried < _SUBMISSION_TRIES))
        raise LaunchError(
            f"the driver's job cannot submit jobs from {socket.gethostname()} ({problem}). If this "
            "site forbids that on compute nodes, ask for all the nodes in one job, and run "
            "`srun dask-rig run SCRIPT` or `mpirun dask-rig run SCRIPT` in it; or give the "
            "driver a queue whose nodes may submit"
        )

    def _run_script(self, lifetime: Lifetime, presence: Presence) -> int:
        run, description = self._run, self._run.description
        script = run.code / str(description.script)
        sys.path.insert(0, str(script.parent))
        os.environ.setdefault("PYTHONUNBUFFERED", "1")  # For `logs --follow`.
        keywords = jobs.cluster_keywords(run, self._settings, self._queue)
        logging.getLogger("distributed.deploy").setLevel(logging.WARNING)
        with cluster_class(self._settings.scheduler)(**keywords) as cluster:
            has_jobs = bool(cluster.plan or cluster.failing_pools())
            cluster.adapt(interval="1s", wait_count=round(self._settings.keep_idle))
            lifetime.follow(cluster, cluster.job_ids)
            cluster.sync(self._start_watching, cluster, lifetime, presence)
            if has_jobs:
                logger.info("the script starts when a first worker has joined")
            # Until the walltime at most, or until the jobs are seen to fail.
            while has_jobs and not cluster.scheduler.running:
                time.sleep(0.1)
            arguments = tuple(description.command[1:])
            status = running.run_as_client(cluster, str(script), arguments, lifetime.note)
            output = run.end_of_output()
            lifetime.note_end_of_script(status)
            # Before the cluster closes, so that a kill in the meantime cannot repeat the script.
            if lifetime.signal is not None:
                self._record_interruption(lifetime, presence)
            elif status:
                run.conclude("failed", endings.failure_of(status, output), exit_status=status)
            else:
                run.conclude("finished", exit_status=0)
        return status

    def _record_interruption(self, lifetime: Lifetime, presence: Presence) -> None:
        """Even if the script exits with 0 on its warning, it has not finished."""
        cause = lifetime.record_cause()
        if cause and not endings.goes_on(self._run.description, presence.attempt, cause):
            logger.error("%s", control.conclude_after(self._run, presence.attempt, cause).reason)

    async def _start_watching(
        self, cluster: QueueCluster, lifetime: Lifetime, presence: Presence
    ) -> None:
        start = cluster.background.start
        start(self._hold_successor_back())
        start(self._fail_if_no_job_works(cluster, lifetime))
        start(gang_notices.at_pre_emption())
        start(gang_notices.before_walltime(lifetime, presence))

    async def _hold_successor_back(self) -> None:
        while self._successor is not None:
            await self._queue.postpone(self._successor, 3 * self._interval + 10)
            await asyncio.sleep(self._interval)

    async def _fail_if_no_job_works(self, cluster: QueueCluster, lifetime: Lifetime) -> None:
        """Or the script would wait all night for workers."""
        while True:
            for pool, (count, error) in cluster.failing_pools().items():
                if count >= _MOST_FAILURES:
                    whose = f" of the pool {pool}" if pool else ""
                    self._run.conclude("failed", f"no job{whose} could start its workers: {error}")
                    return lifetime.stop()
            await asyncio.sleep(1)
