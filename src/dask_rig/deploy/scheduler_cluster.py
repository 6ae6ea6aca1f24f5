"""A cluster that starts and closes a scheduler, and leaves the workers to its subclass."""

import asyncio
import atexit
import contextlib
import os
import weakref
from collections.abc import Callable, Generator
from typing import Any, Self

from distributed import Scheduler, Security, Status, rpc
from distributed.deploy.spec import ProcessInterface
from distributed.utils import silence_logging_cmgr
from tornado.ioloop import IOLoop

from dask_rig._upstream.worker_protocol import release_all_keys
from dask_rig.deploy.base import ClusterBase
from dask_rig.errors import LaunchError, RigError

_open: "weakref.WeakSet[SchedulerCluster]" = weakref.WeakSet()


class SchedulerCluster(ClusterBase):
    """`make_scheduler` is called on the loop. The other parameters are SpecCluster's."""

    def __init__(
        self,
        *,
        make_scheduler: Callable[[], Scheduler | ProcessInterface],
        security: Security,
        name: str | None = None,
        loop: IOLoop | None = None,
        asynchronous: bool = False,
        silence_logs: int | str | bool = False,
        shutdown_on_close: bool = True,
        scheduler_sync_interval: float | str = 1,
    ) -> None:
        self._make_scheduler, self.scheduler, self.security = make_scheduler, None, security
        self.shutdown_on_close = shutdown_on_close
        self._start_lock, self._close_lock = asyncio.Lock(), asyncio.Lock()
        self._silencing = contextlib.ExitStack()
        super().__init__(
            asynchronous=asynchronous,
            loop=IOLoop.current() if loop is None and asynchronous else loop,
            name=name,
            scheduler_sync_interval=scheduler_sync_interval,
        )
        for root in ("distributed", "bokeh") if silence_logs else ():
            self._silencing.enter_context(silence_logging_cmgr(silence_logs, root))
        _open.add(self)
        if not self.called_from_running_loop:
            self._loop_runner.start()
            try:
                self.sync(self._start)  # type: ignore[no-untyped-call]
            except BaseException:
                self.close()
                raise

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()

    async def _start(self) -> Self:
        async with self._start_lock:
            if self.status == Status.created:
                self.status = Status.starting
                try:
                    self.before_start()
                    await self._start_scheduler()
                    await self.after_start()
                    await self.read_http_prefix()
                except BaseException:
                    await self._close()
                    raise
        return self

    async def _start_scheduler(self) -> None:
        try:
            self.scheduler = self._make_scheduler()
            await self.scheduler
            address = getattr(self.scheduler, "external_address", None) or self.scheduler.address
            arguments = self.security.get_connection_args("client")
            self.scheduler_comm = rpc(address, connection_args=arguments)
            await super()._start()  # type: ignore[no-untyped-call]
        except RigError:
            raise
        except Exception as error:
            raise LaunchError(f"Cluster failed to start: {error}") from error

    def close(self, timeout: float | None = None) -> Any:
        closing = super().close(timeout)
        if not self.asynchronous:
            self._loop_runner.stop()
        return closing

    async def _close(self) -> None:
        async with self._close_lock:
            if self.status == Status.closed:
                return
            # A client that loses its scheduler redials, unless its cluster is closing.
            self.status = Status.closing
            try:
                if isinstance(self.scheduler, Scheduler):
                    # Or each worker that leaves would be said to lose what it holds.
                    release_all_keys(self.scheduler)
                await self.before_close()
                if self.scheduler is not None and self.scheduler.status != Status.closed:
                    await self.scheduler.close()
            finally:
                with self._silencing:
                    await super()._close()  # type: ignore[no-untyped-call]
                self.after_close()


@atexit.register
def close_at_exit(kind: type[SchedulerCluster] = SchedulerCluster) -> None:
    """With no time limit but each step's own, since a slow queue outlasts Dask's 10 s."""
    for cluster in list(_open):
        if isinstance(cluster, kind) and cluster.shutdown_on_close:
            with contextlib.suppress(Exception):
                if cluster.loop.asyncio_loop.is_running():  # type: ignore[union-attr]
                    cluster.close()


# A forked child runs the hook too, and has no loop to close its parent's clusters on.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
