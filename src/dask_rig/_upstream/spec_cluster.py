"""The private methods of `Cluster` and `SpecCluster` that dask-rig's cluster classes override."""

import asyncio
import contextlib
import datetime
from collections.abc import Callable
from typing import Any

from distributed import Adaptive, Scheduler, SpecCluster, Status
from distributed.deploy.cluster import Cluster

from dask_rig._upstream import patches
from dask_rig._upstream.scheduler_records import HTTP_PREFIX_KEY
from dask_rig._upstream.worker_protocol import release_all_keys
from dask_rig.errors import RigError


class HookedCluster(Cluster):
    """What a subclass needs of a Cluster, under public names."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        patches.raise_earlier_error()
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]

    def before_start(self) -> None:
        """Called on the cluster's loop before the scheduler is made."""

    async def after_start(self) -> None:
        """Called once the scheduler is up. If it raises, the cluster closes."""

    async def before_close(self) -> None:
        """Called while the scheduler is still up."""

    def after_close(self) -> None:
        """Called however the closing went."""

    def as_html(self) -> str:
        raise NotImplementedError

    def _repr_html_(self, cluster_status: Any = None) -> str:
        return self.as_html()

    async def read_http_prefix(self) -> None:
        assert self.scheduler_comm is not None
        # Dask's `identity` leaves it out, and a dashboard's link needs it.
        asking = self.scheduler_comm.get_metadata(keys=[HTTP_PREFIX_KEY], default="/")
        self.scheduler_info[HTTP_PREFIX_KEY] = await asking

    def adopt_adaptive(self, make: Callable[[], Adaptive]) -> Adaptive:
        """Unlike `adapt`, this keeps no settings from the call before."""
        if self._adaptive is not None:
            self._adaptive.stop()
        self._adaptive = adaptive = make()
        return adaptive

    async def wait_for_loss_of_scheduler(self) -> None:
        assert self._watch_worker_status_task is not None
        await asyncio.wait([self._watch_worker_status_task])

    def keep_log_line(self, text: str) -> None:
        """For `get_logs`."""
        self._cluster_manager_logs.append((datetime.datetime.now(), text))

    @property
    def is_adaptive(self) -> bool:
        return self._adaptive is not None and self._adaptive.state in ("starting", "running")


class ReconcilingCluster(HookedCluster, SpecCluster):
    """A SpecCluster that leaves starting and stopping workers to its subclass.

    SpecCluster's own way never retires a worker before closing it (it passes names
    for addresses), and its lost-worker timer goes by name, so it closes a later
    worker of that name if it fires during a restart.
    """

    async def reconcile(self) -> None:
        """Make `workers` match `worker_spec`. Calls never overlap."""

    async def _start(self) -> None:
        patches.apply(patches.CLUSTER_RECONCILING)
        is_first = self.status == Status.created
        self.before_start()
        try:
            await super()._start()  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            if isinstance(error.__cause__, RigError):
                raise error.__cause__ from error.__cause__.__cause__
            raise
        try:
            if is_first:
                await self.after_start()
                await self.read_http_prefix()
        except BaseException:
            await self._close()
            raise

    async def _correct_state_internal(self) -> None:
        async with self._lock:
            self._correct_state_waiting = None
            await self.reconcile()

    def _update_worker_status(self, op: str, msg: Any) -> None:
        Cluster._update_worker_status(self, op, msg)

    async def _close(self) -> None:
        while self.status == Status.closing:
            await asyncio.sleep(0.01)
        try:
            if isinstance(self.scheduler, Scheduler):
                # Or each worker that leaves would be said to lose what it holds.
                release_all_keys(self.scheduler)
            # A client that loses its scheduler redials, unless its cluster is closing.
            before, self.status = self.status, Status.closing
            try:
                await self.before_close()
            finally:
                self.status = before
            if getattr(self.scheduler, "status", None) in (Status.closing, Status.closed):
                # After client.shutdown(), SpecCluster would dial it until its time ran out.
                self.shutdown_scheduler = False
            await super()._close()  # type: ignore[no-untyped-call]
        finally:
            self.after_close()

    def reconcile_soon(self) -> None:
        assert self.loop is not None
        self.loop.add_callback(self._correct_state)

    def abandon_start(self) -> None:
        """Release what a constructor that raised has left running."""
        if not hasattr(self, "_loop_runner"):
            self.status = Status.closed
            return
        with contextlib.suppress(Exception):
            self.sync(self.before_close)  # type: ignore[no-untyped-call]
            self.close(timeout=10)
        self._loop_runner.stop()
