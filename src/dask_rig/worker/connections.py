"""What every worker does so that one bad message costs one task, and it can leave in good order."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed import Status, Worker
from distributed.comm.core import Comm

from dask_rig import __version__, extension
from dask_rig._upstream import departed_peers, listeners, patches, queuing
from dask_rig._upstream import distributed as upstream
from dask_rig._upstream import worker_protocol as protocol
from dask_rig._upstream.distributed import Event
from dask_rig.worker.logs import ignore_interrupted_messages

_POLL_SECONDS = 0.02


class ConnectionsMixin(Worker if TYPE_CHECKING else object):  # type: ignore[misc]
    """Goes in front of the user's worker class, and of our other mixins."""

    status: Status
    #: The first that was given.
    reason_for_closing = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        patches.raise_earlier_error()
        super().__init__(*args, **kwargs)
        self.handlers["rig_leave"] = self._finish_running_tasks
        queuing.return_tasks_on_request(self)
        departed_peers.dial_briefly(self.rpc)
        listeners.ignore_late_handshakes()
        protocol.read_despite_a_full_disk(self.data)

    async def get_startup_information(self) -> dict[str, Any]:
        """Called once the scheduler has been reached, and before this worker joins it."""
        # A request that was refused for its version leaves an extension with no parts.
        if (found := await extension.installed(self.scheduler)) and found["parts"]:
            ours = f"worker {self.name}", __version__
            extension.check_versions(ours, ("the scheduler", found["version"]))
        return {**await super().get_startup_information(), extension.VERSION_KEY: __version__}

    async def close(self, *args: Any, reason: str = "worker-close", **kwargs: Any) -> Any:
        self.reason_for_closing = self.reason_for_closing or reason
        ignore_interrupted_messages()
        if self.status in (Status.closing, Status.closed):
            # Dask would wait too, but log a traceback if the end of the worker cancels the caller.
            return await self.finished()
        return await super().close(*args, reason=reason, **kwargs)

    def stop_taking_tasks(self) -> None:
        ignore_interrupted_messages()
        if self.status in (Status.running, Status.paused):
            self.status = Status.closing_gracefully

    async def _finish_running_tasks(self, patience: float) -> None:
        self.stop_taking_tasks()
        deadline = time.monotonic() + patience
        while upstream.has_tasks_under_way(self) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        # Let the last result's report reach the scheduler first.
        await asyncio.sleep(_POLL_SECONDS)

    async def handle_scheduler(self, comm: Comm) -> None:
        read: Callable[..., Awaitable[Any]] = comm.read

        async def read_leniently(*args: Any, **kwargs: Any) -> Any:
            with protocol.unpickling_errors_as_tasks(self._explain_unpickling):
                return await read(*args, **kwargs)

        patches.apply(patches.UNPICKLING_ERRORS, comm, read=lambda _: read_leniently)
        await super().handle_scheduler(comm)

    def _explain_unpickling(self, error: BaseException) -> None:
        error.add_note(
            f"Worker {self.name} could not unpickle this task. It needs the same packages and "
            "modules as the client; client.upload_file sends one of your own."
        )

    def update_data(self, data: dict[Key, Any], stimulus_id: str | None = None) -> Any:
        reply = super().update_data(data, stimulus_id)
        protocol.end_flights(self, data)
        return reply

    async def get_data(
        self, comm: Comm, keys: Collection[Key], who: str | None = None, serializers: Any = None
    ) -> Any:
        try:
            return await super().get_data(comm, keys, who, serializers)
        except AssertionError:
            # A peer that cannot unpickle a reply does not acknowledge it, so its next request
            # has been read instead. Hanging up makes it ask again.
            comm.abort()
            return Status.dont_reply

    async def gather_dep(
        self, worker: str, to_gather: Collection[Key], total_nbytes: int, *, stimulus_id: str
    ) -> Event:
        """A value that cannot travel fails the tasks that need it here, and no others."""
        event: Event = await super().gather_dep(
            worker, to_gather, total_nbytes, stimulus_id=stimulus_id
        )
        error = protocol.failed_fetch_error(event)
        if error is None or self.status in (Status.closing, Status.closed):
            return event
        protocol.drop_idle_connections(self, worker)  # One still waits to be acknowledged.
        whole = upstream.received_event(worker, total_nbytes)
        keys = list(to_gather)
        if len(keys) == 1:
            error.add_note(f"The input {keys[0]} could not be sent from {worker} to {self.name}.")
            protocol.fail_tasks_that_need(self, keys[0], error)
            return whole
        for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :]):
            if wanted := [key for key in half if upstream.task_of(self, key)]:
                part = await self.gather_dep(worker, wanted, 0, stimulus_id=stimulus_id)
                whole.data.update(upstream.received_data(part) or {})
        return whole
