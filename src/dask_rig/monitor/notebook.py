"""A cluster's view in a notebook."""

import asyncio
import contextlib
from typing import Any

from distributed import Scheduler

from dask_rig.monitor import pages
from dask_rig.monitor.routes import status_in
from dask_rig.monitor.status import Status, status_of

_ASKING_SECONDS = 2.0


def cluster_html(cluster: Any) -> str:
    """For the `_repr_html_` of any Dask cluster object, wherever its scheduler runs."""
    is_running = cluster.status.name == "running"
    status = _status(cluster) if is_running else status_of("", {})
    link = cluster.dashboard_link if is_running else ""
    return pages.render(
        "rig-notebook.html",
        status,
        kind=type(cluster).__name__,
        name=cluster.name,
        state=cluster.status.name,
        address=status["scheduler"],
        link=link,
    )


def _status(cluster: Any) -> Status:
    if isinstance(scheduler := getattr(cluster, "scheduler", None), Scheduler):
        return status_in(scheduler)
    if cluster.asynchronous:
        # On the cluster's own loop, as when its widget redraws: the next view has the answer.
        cluster.loop.add_callback(_refresh, cluster)
    else:
        cluster.sync(_refresh, cluster)
    return status_of(cluster.scheduler_address, dict(cluster.scheduler_info["workers"]))


async def _refresh(cluster: Any) -> None:
    """Dask keeps a cluster's list of workers current, but not their figures."""
    with contextlib.suppress(OSError, RuntimeError):
        async with asyncio.timeout(_ASKING_SECONDS):
            fresh = (await cluster.scheduler_comm.identity(n_workers=-1))["workers"]
        known = cluster.scheduler_info["workers"]
        known.update({address: fresh[address] for address in fresh.keys() & known.keys()})
