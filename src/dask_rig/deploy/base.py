"""What every cluster class has: waiting for workers, its page and link, and closing."""

import asyncio
import functools
import time
from typing import Any

from dask.utils import parse_timedelta
from distributed import Security
from distributed.exceptions import WorkerStartTimeoutError

from dask_rig import monitor
from dask_rig._upstream.spec_cluster import HookedCluster
from dask_rig.background import Background
from dask_rig.deploy.scheduler import link_to_dashboard, with_http_prefix
from dask_rig.errors import OptionError

POLL_SECONDS = 0.02


class ClusterBase(HookedCluster):
    scheduler: Any
    security: Security
    #: Where the dashboard listens, if that may not be the scheduler's own address.
    _dashboard_address: Any = None

    @functools.cached_property
    def background(self) -> Background:
        """Cancelled when the cluster closes."""
        return Background("the cluster")

    def after_close(self) -> None:
        self.background.cancel()

    @property
    def dashboard_link(self) -> str:
        link = link_to_dashboard(super().dashboard_link, self._dashboard_address)
        return with_http_prefix(link, self.scheduler_info)

    def as_html(self) -> str:
        return monitor.cluster_html(self)

    def wait_for_workers(self, n_workers: int, timeout: float | str | None = None) -> Any:
        """Raises the reason if workers cannot start, rather than waiting for them."""
        if not isinstance(n_workers, int) or n_workers < 1:
            raise OptionError(f"n_workers must be a positive integer, not {n_workers!r}")
        return self.sync(self._wait_for_running, n_workers, parse_timedelta(timeout))  # type: ignore[no-untyped-call]

    async def _wait_for_running(self, wanted: int, timeout: float | None) -> None:
        started = time.monotonic()
        while (running := await self._count_running(wanted)) < wanted:
            self._raise_if_failed(wanted)
            if timeout and time.monotonic() - started > timeout:
                raise WorkerStartTimeoutError(running, wanted, timeout)
            await asyncio.sleep(POLL_SECONDS)

    async def _count_running(self, wanted: int) -> int:
        if (running := len(self.scheduler.running)) >= wanted:
            # So that `scheduler_info` and `workers` show them too.
            self.scheduler_info.update(self.scheduler.identity(n_workers=-1))
        return running

    def _raise_if_failed(self, wanted: int) -> None:
        """If that many workers will never come."""
