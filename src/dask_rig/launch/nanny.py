"""The nanny: it keeps one slot filled, and answers the scheduler for it."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import pickle
import random
import time
from collections.abc import Hashable, Mapping
from typing import Any, Literal, Protocol

from dask.utils import parse_timedelta
from distributed import Nanny, Security, Status, rpc

from dask_rig._upstream import worker_protocol as protocol
from dask_rig._upstream.gpu_metrics import servers_without_gpu_metrics
from dask_rig.background import Background
from dask_rig.errors import LaunchError, RigError
from dask_rig.launch import losses, worker_spec
from dask_rig.launch.exits import WorkerExit
from dask_rig.launch.slot_states import SlotLife, SlotState
from dask_rig.launch.worker_process import WorkerProcess
from dask_rig.machine import vendors
from dask_rig.planning import Slot
from dask_rig.process import stacks
from dask_rig.process.messages import ExitCutOff, Terminated
from dask_rig.process.templates import Template, TemplatePool
from dask_rig.worker import identity
from dask_rig.worker.messages import Broken, Closed, Running

logger = logging.getLogger("dask_rig")

DEVICE_MEMORY_SECONDS = 20.0
# A scheduler that takes no connection for this long has gone. A busy one still takes them.
_REDIAL_SECONDS = 3.0


class Retiring(Protocol):
    """What a nanny needs of `Retirements`."""

    def schedule(self, nanny: "RigNanny", due: float, reason: str, restart: bool) -> None: ...
    def evacuate(self, nanny: "RigNanny") -> None: ...
    def forget(self, nanny: "RigNanny") -> None: ...


class Supervisor(Protocol):
    """What nannies, and their retirement, need of the `Launcher` that owns them."""

    id: str
    is_closed: bool
    security: Security
    templates: TemplatePool
    background: Background

    @property
    def retirements(self) -> Retiring: ...
    @property
    def expects_workers(self) -> bool: ...
    def template_for(
        self, slot: Slot, environ: Mapping[str, str], plugins: tuple[Hashable, ...]
    ) -> Template: ...
    def report(self, action: str, text: str, level: int = ..., **details: object) -> None: ...
    def send_event(self, topic: str, event: Mapping[str, object]) -> None: ...
    def tell_all_workers(self, operation: str) -> None: ...
    def note_scheduler_gone(self) -> None: ...


class RigNanny(Nanny):
    """Without `nanny` in its options it serves nothing, and never restarts its worker."""

    process: WorkerProcess | None  # type: ignore[assignment]

    def __init__(self, *args: Any, slot: Slot, launcher: Supervisor, **kwargs: Any) -> None:
        with servers_without_gpu_metrics():
            super().__init__(*args, **kwargs)
        self.slot = slot
        self.config = worker_spec.config_snapshot(slot)
        #: Why this slot was given up, if it was.
        self.failure: RigError | None = None
        #: The address of the latest worker that got as far as running.
        self.last_address: str | None = None
        self._life = SlotLife(slot.options.restart_limit, restarts=slot.options.nanny)
        self._background = Background(f"the nanny of worker {slot.name}")
        self._launcher = launcher
        self._restarting_plugins: tuple[Hashable, ...] = ()
        self._mask_by_uuid = False
        self._closed_because: str | None = None
        self._runs = 0
        self._last_fault: str | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._changed, self._settling = asyncio.Event(), asyncio.Lock()
        self.handlers["rig_dump_stacks"] = self._dump_stacks
        # The keeper watches memory, and nobody reads a nanny's own metrics. With many
        # nannies on the scheduler's loop, these timers would slow it down.
        for name in ("memory_monitor", "monitor", "tick", "ticks"):
            self.periodic_callbacks.pop(name, None)

    @property
    def is_finished(self) -> bool:
        return self.status in (Status.closed, Status.failed)

    @property
    def is_dismissed(self) -> bool:
        return self._life.state is SlotState.DISMISSED

    @property
    def will_refill(self) -> bool:
        return self.slot.options.nanny and not self._life.is_over and not self.is_finished

    def _on(self, event: str) -> None:
        self._life.on(event)
        self._announce_change()

    def close_gracefully(self, reason: str = "nanny-close-gracefully") -> None:
        # What follows a lost connection depends on what the scheduler says of it.
        if reason not in protocol.CUT_OFF_REASONS:
            self._on("leave")
            super().close_gracefully(reason)

    def forbid_restart(self, reason: str) -> None:
        self._on("dismiss")
        if self.status in (Status.init, Status.running):
            self.close_gracefully(reason)

    async def abort(self) -> None:
        """Kill the worker now, and for good."""
        self.forbid_restart("nanny-abort")
        if self.process is not None:
            await self.process.kill(0)

    async def close_once_settled(self, reason: str) -> None:
        """Gives it a moment to report what its last worker took with it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REDIAL_SECONDS), self._settling:
                pass
        await self.close(reason=reason)

    async def start_unsafe(self) -> "RigNanny":
        if self.slot.options.nanny:
            await super().start_unsafe()  # type: ignore[no-untyped-call]
        else:
            await self.rpc.start()
            await self.instantiate()
        return self

    async def instantiate(self) -> Status:
        """Returns once a worker is running."""
        if self._supervisor is None and not self._life.is_over:
            self._supervisor = self._background.start(self._supervise())
            self._supervisor.add_done_callback(lambda _: self._announce_change())
        while self._supervisor is not None and not self._supervisor.done():
            if self.process is not None and self.process.is_running:
                return Status.running
            await self._changed.wait()
        if self.failure is not None:
            raise self.failure
        return Status.stopped

    async def kill(self, timeout: float = 5, reason: str = "nanny-kill") -> None:
        """Returns once the worker's tree is gone, and the scheduler knows."""
        if (process := self.process) is None or self._supervisor is None:
            return
        await process.kill(timeout, reason)
        while self.process is process and self._life.is_occupied and not self._supervisor.done():
            await self._changed.wait()

    async def close(self, timeout: float = 5, reason: str = "nanny-close") -> Literal["OK"]:  # type: ignore[override]
        self._on("leave")
        if self.status == Status.closing:
            await self.finished()  # type: ignore[no-untyped-call]
        if self.is_finished:
            # A start that was overtaken by the first close may have begun listening since.
            for listener in self.listeners:
                listener.stop()
            return "OK"
        try:
            return await super().close(timeout, reason)
        finally:
            self._launcher.templates.release(self.slot.name)
            self._background.cancel()

    async def plugin_add(self, plugin: Any, name: str | None = None) -> Any:
        plugin = pickle.loads(plugin) if isinstance(plugin, bytes) else plugin
        if getattr(plugin, "restart", False):
            # It may install or upload code that the template holds.
            self._restarting_plugins += (name,)
        return await super().plugin_add(plugin, name)

    async def _dump_stacks(self) -> str:
        """Of a worker that does not answer."""
        if (process := self.process) is None or not (process.pid and process.worker_dir):
            return "Its process has ended."
        path = os.path.join(process.worker_dir, stacks.WORKER_FILE)
        return await asyncio.to_thread(stacks.dump_from_file, process.pid, path, False)

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _supervise(self) -> None:
        try:
            while not self._life.is_over:
                ended = await self._live_once()
                if ended.wrong_device and not self._mask_by_uuid:
                    # CUDA renumbers its devices when one is lost; UUIDs stay true.
                    self._mask_by_uuid = True
                    self._on("cleared")
                    continue
                if ended.start_error and self.last_address is None:
                    self.failure = ended.start_error
                    return
                async with self._settling:
                    ended = await self._settle_with_scheduler(ended)
                if (delay := await self._decide(ended)) is None:
                    break
                await asyncio.sleep(delay)
                await self._wait_for_device_memory(ended)
        except Exception as error:
            is_bug = not isinstance(error, RigError | OSError)
            if is_bug:
                logger.exception("the nanny of worker %s failed", self.name)
            text = repr(error) if is_bug else str(error)
            self.failure = error if isinstance(error, RigError) else LaunchError(text)
            if self.last_address is None:
                return
            text = f"giving up on worker {self.name}: {text}"
            self._report_end("worker-given-up", text, logging.ERROR)
        if self.status != Status.closing:
            await self.close(reason="nanny-has-no-worker")

    async def _live_once(self) -> WorkerExit:
        lifetime = self._draw_lifetime()
        past = {"restarts": self._runs, "last_fault": self._last_fault}
        spec = worker_spec.spec_for(
            self, self.slot, lifetime, self._mask_by_uuid, self._launcher.id, past
        )
        template = self._launcher.template_for(self.slot, spec.environ, self._restarting_plugins)

        retirements = self._launcher.retirements

        def on_message(process: WorkerProcess, message: object) -> None:
            match message:
                case Running():
                    self.last_address = process.worker_address
                    self._runs += 1
                    self._on("running")
                    if lifetime:
                        restart = worker_spec.lifetime_setting(self.slot, "restart", self.config)
                        due = process.forked_at + lifetime
                        retirements.schedule(self, due, "its lifetime is over", restart)
                case Terminated():
                    self._last_fault = "ended on SIGTERM"
                    retirements.schedule(self, time.monotonic(), "it got SIGTERM", True)
                case Broken():
                    retirements.evacuate(self)
                case Closed(reason):
                    self._closed_because = reason
                case ExitCutOff(unfinished):
                    text = (
                        f"worker {self.name} was ended while it still waited for {unfinished}, so "
                        "that work may be incomplete; wait for it in the task, or raise "
                        "drain_timeout"
                    )
                    self._launcher.report(
                        "worker-exit-cut-off", text, logging.ERROR, worker=self.name
                    )

        self.process = WorkerProcess(on_message)
        self._on("start")
        try:
            return await self.process.live(spec, template)
        finally:
            self._on("ended")
            retirements.forget(self)

    def _draw_lifetime(self) -> float | None:
        duration, stagger = (
            parse_timedelta(worker_spec.lifetime_setting(self.slot, name, self.config)) or 0
            for name in ("duration", "stagger")
        )
        # Not the global generator, which belongs to the user's program.
        shift = random.Random().uniform(-stagger, stagger)
        return max(0.001, duration + shift) if duration else None

    async def _settle_with_scheduler(self, ended: WorkerExit) -> WorkerExit:
        """Free the worker's name at once, report what went with it, and learn why it left."""
        address = self.process and self.process.worker_address
        reason, self._closed_because = self._closed_because, None
        # A drain unregisters the worker, whose next heartbeat may then be turned away.
        was_asked_to_leave = self.process is not None and self.process.was_asked_to_leave
        was_cut_off = reason in protocol.CUT_OFF_REASONS and not was_asked_to_leave
        if reason == protocol.SCHEDULER_CLOSED:
            self._on("leave")
        elif address and not self._launcher.is_closed:
            # The scheduler may be out of reach for a while, unless it has hung up.
            timeout = _REDIAL_SECONDS if was_cut_off or self._life.is_over else None
            try:
                async with rpc(
                    self.scheduler_addr, connection_args=self.connection_args, timeout=timeout
                ) as scheduler:
                    removal = await losses.account_for(scheduler, address, self.name)
            except OSError as error:
                if timeout is None:
                    raise LaunchError(f"the scheduler at {self.scheduler_addr} is gone") from error
                removal = None
            if was_cut_off and removal is not None and not removal["expected"]:
                fault = ended.fault or "lost its connection to the scheduler"
                ended = dataclasses.replace(ended, fault=fault)
            elif was_cut_off:
                if removal is None and not self._life.is_over:
                    self._launcher.note_scheduler_gone()
                self._on("leave")
        self._on("cleared")
        return ended

    async def _decide(self, ended: WorkerExit) -> float | None:
        """Say what happened and what follows. Returns the delay, or None for no restart."""
        if ended.fault is None or self.status in (Status.closing, Status.closed):
            return self._life.judge(ended).delay
        self._last_fault = ended.fault
        if ended.over_limit:
            details = {"worker": self.worker_address, "rss": ended.over_limit}
            self._launcher.send_event("worker-restart-memory", details)
            if ended.was_keeping_freed and self.slot.options.keep_freed_memory is None:
                # A reused block is resident even where a task never touches it, so the task
                # may fit on its next worker only with fresh pages.
                options = dataclasses.replace(self.slot.options, keep_freed_memory=False)
                self.slot = dataclasses.replace(self.slot, options=options)
                self._launcher.tell_all_workers("rig_pause_keeping")
        is_lost = await asyncio.to_thread(any, map(vendors.is_lost, self.slot.gpus[:1]))
        delay, action, sequel = self._life.judge(
            ended, self.slot.gpus[0].label if is_lost else None
        )
        text = f"worker {self.name} {ended.fault}; {sequel}"
        if delay is None:
            self.failure = LaunchError(text)
        level = logging.ERROR if delay is None else logging.WARNING
        self._report_end(str(action), text, level)
        return delay

    def _report_end(self, action: str, text: str, level: int) -> None:
        facts = identity.slot_facts(self.slot, self._launcher.id, max(0, self._runs - 1))
        self._launcher.report(action, text, level, worker=self.name, slot=facts)

    async def _wait_for_device_memory(self, ended: WorkerExit) -> None:
        def holders() -> set[int]:
            using = map(vendors.processes_using, self.slot.gpus)
            return {pid for pids in using for pid in pids & ended.pids}

        deadline = time.monotonic() + DEVICE_MEMORY_SECONDS
        while self.slot.gpus and (pids := await asyncio.to_thread(holders)):
            if time.monotonic() > deadline:
                self._launcher.report(
                    "device-memory-held",
                    f"the GPU of worker {self.name} still holds memory for the dead process "
                    f"{min(pids)} after {DEVICE_MEMORY_SECONDS:g} s; starting it anyway",
                    worker=self.name,
                )
                return
            await asyncio.sleep(0.1)
