"""A worker's part: while the scheduler's connection lasts, it is held and runs its ranks."""

import asyncio
import codecs
import contextlib
import dataclasses
import functools
import os
import socket
import time
import uuid
from typing import Any

import cloudpickle
import dask.config
import psutil
from distributed import Status, Worker
from distributed.comm.core import Comm

from dask_rig._upstream import distributed as upstream
from dask_rig.background import Background
from dask_rig.gang import rank_main
from dask_rig.gang.messages import Exit, Master, Notice, RankSetup, Result, ShowStack, Stack, StopAt
from dask_rig.machine import amd_masks, nvidia
from dask_rig.process import child, stacks
from dask_rig.process.channel import Channel
from dask_rig.process.inheritance import Inheritance
from dask_rig.process.messages import Ended, Keep, Kill, Limit, Linger, Start, Started
from dask_rig.process.shared_page import new_page_file
from dask_rig.process.trees import describe_exit
from dask_rig.store import Store
from dask_rig.worker import current
from dask_rig.worker.current import here

# A rank is ended at this much of its worker's limit, before the worker would be.
_MEMORY_FRACTION = 0.9
_EXIT_SECONDS = 1.5
# For the programs that a successful rank leaves running. Most are helpers that end with it.
LINGER_SECONDS = 5.0
# A rank that takes longer to give its stack has a thread that holds the GIL.
_ANSWER_SECONDS = 0.7
_ORDERS = {kind.__name__: kind for kind in (Master, Notice, StopAt, ShowStack)}
_SHARERS_CAPS = ("CUPY_GPU_MEMORY_LIMIT", "XLA_CLIENT_MEM_FRACTION")


def install_agent(dask_worker: Worker) -> None:
    async def serve(comm: Comm) -> Status:
        try:
            with contextlib.suppress(OSError):
                await _serve(dask_worker, comm)
        finally:
            await comm.close()
        return Status.dont_reply

    dask_worker.handlers["rig_gang"] = serve


async def _serve(worker: Worker, comm: Comm) -> None:
    ranks: list[_RankProcess] = []
    has_succeeded = False
    with upstream.withholding(worker, "GPU") as is_free:
        instruction = asyncio.ensure_future(comm.read())
        try:
            while not is_free() and not instruction.done():
                await asyncio.sleep(0.02)
            if isinstance(worker.data, Store) and not instruction.done():
                await asyncio.to_thread(worker.data.tiers.spill_from_device)
            await comm.write({"op": "held"})
            message = await instruction
            while message["op"] != "stop":
                if message["op"] == "start":
                    _show_in_heartbeats(worker, message)
                    count = len(message["ranks"])
                    for order in message["ranks"]:
                        ranks.append(_RankProcess(worker, comm, order, message["call"], count))
                        await ranks[-1].start()
                else:
                    for process in ranks:
                        process.tell(_ORDERS[message["kind"]](*message["fields"]))
                message = await comm.read()
            has_succeeded = message["has_succeeded"]
        finally:
            instruction.cancel()
            worker.metrics["rig_gang"] = lambda _: None
            await asyncio.gather(*(process.stop(has_succeeded) for process in ranks))


def _show_in_heartbeats(worker: Worker, start: dict[str, Any]) -> None:
    gang = {**start["gang"], "ranks": [order["rank"] for order in start["ranks"]]}
    began = time.monotonic()
    worker.metrics["rig_gang"] = lambda _: {**gang, "seconds": time.monotonic() - began}


def _has_stale_indices(mask: str) -> bool:
    """CUDA renumbers the devices after one that is lost, which the planner may not have seen."""
    if not mask[:1].isdigit():
        return False
    earlier = range(max(map(int, mask.split(","))))
    return any(nvidia.is_lost(dataclasses.replace(here().gpus[0], index=n)) for n in earlier)


class _RankProcess:
    def __init__(
        self, worker: Worker, comm: Comm, order: dict[str, Any], call: bytes, count: int
    ) -> None:
        self._worker, self._comm, self._order, self._call = worker, comm, order, call
        self._count = count
        self._has_reported = False
        self._background = Background("following a rank")
        self._following: asyncio.Future[None] | None = None
        self._pid: int | None = None
        self._has_answered = asyncio.Event()
        self._stacks_file = os.path.join(worker.local_directory, f"rank-{uuid.uuid4().hex}.stacks")

    async def start(self) -> None:
        environ = await asyncio.to_thread(self._environ)
        pairs = [socket.socketpair() for _ in ("keeper", "rank", "stdout", "stderr")]
        theirs = [pair[1].fileno() for pair in pairs]
        page_file = new_page_file(uuid.uuid4().hex)
        try:
            child.ask_keeper_to_fork([*theirs[:2], page_file, *theirs[2:]])
        finally:
            os.close(page_file)
            for _, far_end in pairs:
                far_end.close()
        self._keeper, self._channel = [await Channel(pair[0]).on_loop() for pair in pairs[:2]]
        title = f"{here().name}, rank {self._order['rank']}"
        self._keeper.send(Keep(title, environ, "rank"))
        self._keeper.send(Limit(self._memory_limit()))
        assert current.options is not None
        setup = RankSetup(
            config=cloudpickle.dumps(dask.config.config),
            call=self._call,
            is_script=self._order["is_script"],
            layout=self._order["layout"],
            plans=self._order["plans"],
            is_sharing=self._order["is_sharing"],
            host=self._worker.ip,
            scheduler=(self._worker.scheduler.address, self._worker.security),
            stacks_file=self._stacks_file,
            drain_timeout=current.options.drain_timeout,
        )
        main = cloudpickle.dumps(functools.partial(rank_main.main, setup))
        self._channel.send(Start(Inheritance.of_this_process(environ, here().cpus), main))
        self._following = self._background.start(self._follow(pairs[2][0], pairs[3][0]))

    def tell(self, order: tuple[object, ...]) -> None:
        self._channel.send(order)
        if isinstance(order, ShowStack):
            self._has_answered.clear()
            self._background.start(self._dump_unless_answered())

    async def _dump_unless_answered(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_answered.wait(), _ANSWER_SECONDS)
        if self._pid is not None and not self._has_answered.is_set():
            text = await asyncio.to_thread(stacks.dump_from_file, self._pid, self._stacks_file)
            await self._send("stack", text=text)

    def _environ(self) -> dict[str, str]:
        slot, ip = here(), self._worker.ip
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address == ip for entry in addresses):
                # They would go by the host's name, which may not be Dask's network.
                # To NCCL a bare name is a prefix, so eth1 would also mean eth10.
                defaults.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=f"={name}")
        has_whole_gpu = slot.sharers > 1 and not self._order["is_sharing"]
        dropped = list(_SHARERS_CAPS if has_whole_gpu else ())
        if slot.vendor == "amd":
            dropped += amd_masks.UPPER_LAYERS  # They would hide part of the rank's longer list.
        inherited = {name: value for name, value in os.environ.items() if name not in dropped}
        error_file = os.path.join(self._worker.local_directory, f"rank-{self._order['rank']}.json")
        own = {**self._order["environ"], "TORCHELASTIC_ERROR_FILE": error_file}
        if _has_stale_indices(own.get("CUDA_VISIBLE_DEVICES", "")):
            own["CUDA_VISIBLE_DEVICES"] = self._order["uuid_mask"]
        return {**defaults, **inherited, **own}

    def _memory_limit(self) -> int | None:
        if not (limit := self._worker.memory_manager.memory_limit):
            return None
        # The tree's figure may still include the ranks that have just ended.
        used = min(self._worker.monitor.get_process_memory(), psutil.Process().memory_info().rss)
        left = limit * _MEMORY_FRACTION - used
        return max(1, int(left / self._count))

    async def stop(self, has_succeeded: bool) -> None:
        """One that has its result may exit in good order first."""
        if self._following is None:
            return
        if self._has_reported:
            linger = LINGER_SECONDS if has_succeeded else 0
            self._keeper.send(Linger(linger))
            self._channel.send(Exit())
            await asyncio.wait([self._following], timeout=_EXIT_SECONDS + linger)
        self._has_reported = True
        self._keeper.send(Kill())
        await asyncio.wait([self._following], timeout=_EXIT_SECONDS)
        self._background.cancel()
        self._keeper.close()
        self._channel.close()
        with contextlib.suppress(OSError):
            os.unlink(self._stacks_file)

    async def _send(self, op: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):
            await self._comm.write({**fields, "op": op, "rank": self._order["rank"]})

    async def _follow(self, stdout: socket.socket, stderr: socket.socket) -> None:
        relays = asyncio.gather(
            self._relay_messages(),
            self._relay_output("stdout", stdout),
            self._relay_output("stderr", stderr),
        )
        try:
            report = Ended(None)
            async for message in self._keeper:
                if isinstance(message, Started):
                    self._pid = message.child
                elif isinstance(message, Ended):
                    report, self._pid = message, None
                    break
            # Its last messages come first, but a death must not wait behind a flood of them.
            await asyncio.wait([relays], timeout=0.1)
            if report.outlasted:
                await self._send("outlasted", names=report.outlasted)
            if not self._has_reported:
                code = -9 if report.code is None else report.code
                what = describe_exit(code)
                if report.over_limit:
                    what = "was killed for outgrowing its worker's memory_limit; raise that"
                await self._send("died", what=what, exit_code=code)
            await asyncio.wait([relays], timeout=_EXIT_SECONDS)
        finally:
            relays.cancel()
            await asyncio.gather(relays, return_exceptions=True)

    async def _relay_messages(self) -> None:
        async for message in self._channel:
            self._has_reported |= isinstance(message, Result)
            if isinstance(message, Stack):
                self._has_answered.set()
            await self._send(type(message).__name__.lower(), **message._asdict())

    async def _relay_output(self, stream: str, source: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=source)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                await self._send("output", stream=stream, text=decoder.decode(data))
