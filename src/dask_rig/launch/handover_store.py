"""A handover store: it holds the results of workers that have left, until others have come.

The scheduler forgets a value the moment that no worker has it, so the store registers as a worker.
It runs no tasks and unpickles nothing, and so can live in a launcher or beside a scheduler.
"""

import asyncio
import contextlib
import logging
import secrets
import tempfile
import time
from collections.abc import Awaitable, Collection, Mapping, Sequence
from typing import Any

import dask.config
from dask.typing import Key
from distributed import Security, rpc
from distributed.comm.core import Comm, connect, listen

from dask_rig._upstream import worker_protocol as protocol
from dask_rig.background import Background
from dask_rig.launch.drain import Handover, unregister
from dask_rig.launch.handover_file import HandoverFile
from dask_rig.launch.roles import HANDOVER_STORE

logger = logging.getLogger("dask_rig")

_FIRST_POLL, _LONGEST_POLL, _LONGEST_RETRY = 0.05, 1.0, 600.0
_BUSY_SECONDS = 0.15
# Or the first replacement to join would get what all of them had.
_JOINING_SECONDS = 2.0


def default_folder(given: str | None) -> str:
    return given or dask.config.get("temporary-directory", None) or tempfile.gettempdir()


class HandoverStore:
    address: str

    def __init__(
        self, scheduler_address: str, connection_args: dict[str, Any], folder: str
    ) -> None:
        self._scheduler_address, self._connection_args = scheduler_address, connection_args
        self._folder = folder
        self._file = HandoverFile(folder)
        self._writing = asyncio.Lock()
        self._background = Background("a handover store")
        self._comms: set[Comm] = set()
        self._listener: Any = None
        self._scheduler = rpc(scheduler_address, connection_args=connection_args)
        self.closed = asyncio.Event()

    async def open(self, sources: Sequence[str], host: str, security: Security, role: str) -> None:
        """`host` has its protocol. It stays until `sources` have gone and it holds nothing."""
        try:
            arguments = security.get_listen_args(role)
            self._listener = await listen(host, self._serve, deserialize=False, **arguments)
            self.address = self._listener.contact_address
            workers = (await self._scheduler.identity(n_workers=-1))["workers"]
            if not workers:
                raise OSError("the workers have already gone")
            self._like = next(iter(workers.values()))["metrics"]
            stream = await self._connect(self._scheduler_address)
            name = f"parked-{secrets.token_hex(3)}"
            await stream.write(
                protocol.registration(
                    self.address, name, self._folder, self._metrics, HANDOVER_STORE
                )
            )
            await stream.read()
        except BaseException:
            await self.close()
            raise
        for work in (self._follow(stream), self._beat(), self._redistribute(sources)):
            self._background.start(self._close_after(work))

    async def close(self) -> None:
        self._background.cancel()
        self.closed.set()
        if self._listener is not None:
            self._listener.stop()
        for comm in list(self._comms):
            comm.abort()
        await self._scheduler.close_rpc()
        async with self._writing:
            self._file.close()

    @property
    def _metrics(self) -> dict[str, Any]:
        return protocol.idle_metrics(self._like, self._file.size)

    async def _connect(self, address: str) -> Comm:
        comm: Comm = await connect(address, deserialize=False, **self._connection_args)
        self._comms.add(comm)
        return comm

    async def _close_after(self, work: Awaitable[None]) -> None:
        try:
            with contextlib.suppress(OSError):  # The scheduler has gone.
                await work
        finally:
            if not self.closed.is_set():
                await self.close()

    # Towards the scheduler

    async def _follow(self, stream: Comm) -> None:
        """A request to drop a spare copy is ignored: the other may be on a worker that leaves."""
        while True:
            for message in await stream.read():
                if message["op"] in ("close", "close-stream"):
                    return
                for key in message["keys"] if message["op"] == "free-keys" else ():
                    self._file.values.pop(key, None)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_LONGEST_POLL)
            await self._scheduler.heartbeat_worker(address=self.address, metrics=self._metrics)

    async def _redistribute(self, sources: Collection[str]) -> None:
        with contextlib.closing(Handover(self._scheduler, [self.address])) as handover:
            await self._empty(handover, sources)
        await unregister(self._scheduler, self.address)

    async def _empty(self, handover: Handover, sources: Collection[str]) -> None:
        pause, retry, first_joined = _FIRST_POLL, _LONGEST_POLL, None
        await handover.look_at_workers()
        while True:
            is_filling = any(source in handover.workers for source in sources)
            if is_filling:
                await handover.look_at_workers()
            elif not await handover.find_unsafe():
                if not handover.has_left_some_behind:
                    return
                # A client can still fetch them, and other workers may do better.
                await asyncio.sleep(retry := min(_LONGEST_RETRY, 2 * retry))
                handover.forget_failures()
            elif handover.receivers:
                first_joined = first_joined or time.monotonic()
                is_late = time.monotonic() > first_joined + _JOINING_SECONDS
                if is_late or len(handover.receivers) >= len(sources):
                    await handover.copy()
                    pause = 0.0
                    continue
            await asyncio.sleep(pause := min(_LONGEST_POLL, max(_FIRST_POLL, 1.1 * pause)))

    # Towards workers and clients

    async def _serve(self, comm: Comm) -> None:
        self._comms.add(comm)
        try:
            with contextlib.suppress(OSError):
                while not self.closed.is_set():
                    await self._answer(comm, await comm.read())
        finally:
            self._comms.discard(comm)
            comm.abort()

    async def _answer(self, comm: Comm, message: Mapping[str, Any]) -> None:
        reply: Any
        match operation := message["op"]:
            case "get_data":
                values = await asyncio.to_thread(self._file.get, message["keys"])
                return await protocol.answer_with_frames(comm, values)
            case "gather":
                await self._take(message["who_has"])
                reply = {
                    "keys": [key for key in message["who_has"] if key not in self._file.values]
                }
            case "keys":
                reply = list(self._file.values)
            case "close" | "rig_leave":
                reply = "OK"
            case _ if operation in protocol.EMPTY_REPLIES:
                reply = protocol.EMPTY_REPLIES[operation]
            case _ if operation in protocol.SHUFFLE_REQUESTS:
                # A shuffle takes a refusal as its own failure, but starts again if a worker goes.
                await self.closed.wait()
                return None
            case _:
                text = f"{self.address} only holds data until workers have come; try again then"
                reply = protocol.refusal(text)
        if message.get("reply", True):
            await comm.write(reply)
        return None

    async def _take(self, who_has: Mapping[Key, Sequence[str]]) -> None:
        for source in {found[0] for found in who_has.values()}:
            keys = [key for key, found in who_has.items() if found[0] == source]
            try:
                comm = await self._connect(source)
                try:
                    while (values := await protocol.ask_for_frames(comm, keys)) is None:
                        await asyncio.sleep(_BUSY_SECONDS)
                finally:
                    self._comms.discard(comm)
                    comm.abort()
            except Exception as error:  # The reply names the keys, and their loss is reported.
                logger.debug("could not take results from %s: %r", source, error)
                continue
            async with self._writing:
                await asyncio.to_thread(self._file.put, values)
