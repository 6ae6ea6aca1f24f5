"""A cluster's view in a notebook."""

import asyncio
import time
import weakref
from typing import Any

from distributed import Scheduler

from dask_rig.monitor import pages, wording
from dask_rig.monitor.observer import status_in
from dask_rig.monitor.status import Status, status_of
from dask_rig.monitor.status_client import StatusClient

_ASKING_SECONDS = 2.0
_OLD_SECONDS = 10.0


class _Remote:
    """The last that was heard from a cluster's scheduler in another process."""

    def __init__(self, address: str, scheduler: Any) -> None:
        self._client = StatusClient(
            address, lambda op, **keywords: getattr(scheduler, op)(**keywords)
        )
        self.status: Status | None = None
        self._heard_at = 0.0
        self._is_answering = True

    async def refresh(self) -> None:
        try:
            async with asyncio.timeout(_ASKING_SECONDS):
                self.status = await self._client.status()
        except (OSError, RuntimeError):
            self._is_answering = False
        else:
            self._is_answering, self._heard_at = True, time.time()

    @property
    def warning(self) -> str:
        cause = "" if self._is_answering else "The scheduler does not answer. "
        if self.status is None:
            return f"{cause}These figures are from when each worker joined; display it again."
        age = time.time() - self._heard_at
        is_old = cause or age > _OLD_SECONDS
        return f"{cause}These figures are {wording.span(age)} old." if is_old else ""


_remotes: "weakref.WeakKeyDictionary[Any, _Remote]" = weakref.WeakKeyDictionary()


def cluster_html(cluster: Any) -> str:
    """For the `_repr_html_` of any Dask cluster object, wherever its scheduler runs."""
    is_running = cluster.status.name == "running"
    status, warning = _status(cluster) if is_running else (status_of("", {}, time.time()), "")
    return pages.render(
        "rig-notebook.html",
        status,
        kind=type(cluster).__name__,
        name=cluster.name,
        state=cluster.status.name,
        address=status["scheduler"],
        link=cluster.dashboard_link if is_running else "",
        as_of=wording.moment(status["time"], status["time"]),
        warning=warning,
    )


def _status(cluster: Any) -> tuple[Status, str]:
    """With a warning, if it is not fresh."""
    if isinstance(scheduler := getattr(cluster, "scheduler", None), Scheduler):
        return status_in(scheduler), ""
    if cluster not in _remotes:
        _remotes[cluster] = _Remote(cluster.scheduler_address, cluster.scheduler_comm)
    remote = _remotes[cluster]
    if cluster.asynchronous:
        # On the cluster's own loop, as when its widget redraws: the next view has the answer.
        cluster.loop.add_callback(remote.refresh)
    else:
        cluster.sync(remote.refresh)
    return remote.status or _as_they_joined(cluster), remote.warning


def _as_they_joined(cluster: Any) -> Status:
    """Dask keeps a cluster's list of workers current, but not their figures."""
    now, known = time.time(), dict(cluster.scheduler_info["workers"])
    workers = {address: {**worker, "last_seen": now} for address, worker in known.items()}
    return status_of(cluster.scheduler_address, workers, now)
