"""Runs a worker, once its process has taken on the launcher's environment.

In order: read the launcher's Dask config, set up the device, and only
then unpickle the worker's class and arguments. So user code never runs before the worker's
mask and CPUs are set. If a GPU worker has preloads, the device waits for their top levels,
which may set what CUDA reads only once.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import threading
import time
import traceback
from collections.abc import Container
from typing import Any

import click
import cloudpickle
import dask.config
from distributed import Status, Worker
from distributed.config import get_loop_factory

from dask_rig._upstream import distributed as upstream
from dask_rig._upstream import patches
from dask_rig.background import Background
from dask_rig.errors import OptionError
from dask_rig.machine.nvidia import mps_is_running
from dask_rig.process import child, shutdown, stacks
from dask_rig.process.channel import Channel
from dask_rig.process.messages import ExitCutOff, Terminated
from dask_rig.process.shared_page import SharedPage
from dask_rig.script import startup
from dask_rig.store import serialization
from dask_rig.worker import current, fault_reports, identity, metrics, speed
from dask_rig.worker.connections import ConnectionsMixin
from dask_rig.worker.context import WrongDeviceError
from dask_rig.worker.context_guard import ContextGuard
from dask_rig.worker.current import here
from dask_rig.worker.device_setup import DeviceSetup
from dask_rig.worker.fault_attribution import FaultTracker
from dask_rig.worker.logs import set_up_logs
from dask_rig.worker.messages import (
    Broken,
    Closed,
    Dismissed,
    Drain,
    Failed,
    Running,
    Setup,
    Stop,
)
from dask_rig.worker.store_mixin import StoreMixin
from dask_rig.worker.store_setup import store_argument
from dask_rig.worker.tasks import TaskGuard
from dask_rig.worker.worker_class import compose

# Threads and children that abandoned tasks are waiting for look like any others.
_BUSY_EXIT_SECONDS = 3.0
_LEAST_EXIT_SECONDS = 0.5


def main(setup: Setup, launcher: Channel, page: SharedPage) -> int:
    try:
        dask.config.config.update(pickle.loads(setup.config))
        dask.config.update(dask.config.config, dask.config.collect_env(setup.own_env))
        slot, options = here(), setup.options
        set_up_logs(slot.name, options.silence_logs, options.log_spilling)
        speed.prepare_process(slot, options, setup.launcher_pid)
        startup.prepare_worker()
        metrics.watch_gpu(slot.gpus[0] if slot.vendor == "nvidia" else None)
        serialization.set_up_worker(slot.vendor)
        device = DeviceSetup(options)
        has_preloads = setup.has_preloads or dask.config.get("distributed.worker.preload")
        # torch takes RMM's allocator only before its own first use, which a preload may make.
        must_be_first = "torch" in (options.rmm_allocator_external_lib_list or ())
        if must_be_first or not (slot.gpus and has_preloads):
            device.run()
        worker_class, arguments = pickle.loads(setup.class_and_arguments)
        startup.use_scheduler(
            arguments["scheduler_ip"], arguments["security"], options.scheduler_sni
        )
        # Not asyncio.run, whose SIGINT handler the tasks' forked children would inherit.
        loop = asyncio.Runner(loop_factory=get_loop_factory()).get_loop()
        asyncio.set_event_loop(loop)
    except BaseException as error:
        launcher.send(_describe_failure(error))
        return 1
    runner = _WorkerRunner(launcher, page, device, setup)
    if status := loop.run_until_complete(runner.run(worker_class, arguments)):
        return status
    runner.finish_background_work()
    return 0


class _WorkerRunner:
    """Runs the Dask worker, and follows the launcher's instructions."""

    def __init__(
        self, launcher: Channel, page: SharedPage, device: DeviceSetup, setup: Setup
    ) -> None:
        self._launcher, self._page, self._device, self._setup = launcher, page, device, setup
        self._options = setup.options
        self._background = Background(f"worker {here().name}")
        self._exit_deadline: float | None = None

    async def run(self, worker_class: Any, arguments: dict[str, Any]) -> int:
        self._loop = asyncio.get_running_loop()
        await self._launcher.on_loop()
        try:
            worker: Any = self._build(worker_class, arguments)
            self._worker = worker
            await _start(worker)
        except BaseException as error:
            self._launcher.send(_describe_failure(error))
            await self._launcher.flush()
            return 1
        child.on_sigterm(lambda: self._loop.call_soon_threadsafe(self._launcher.send, Terminated()))
        stacks.dump_to_file_on_signal(os.path.join(worker.local_directory, stacks.WORKER_FILE))
        self._launcher.send(Running(os.getpid(), worker.address, worker.local_directory))
        self._background.start(self._follow_launcher())
        await worker.finished()
        self._guard.stop()
        self._background.cancel()
        self._launcher.send(Closed(worker.reason_for_closing))
        return 0

    def finish_background_work(self) -> None:
        """Once the worker has closed: the threads, children and files that its tasks left."""
        seconds, is_idle = self._options.drain_timeout, not self._page.running_tasks
        if self._exit_deadline is not None:
            seconds = self._exit_deadline - time.monotonic()
        if not is_idle:
            seconds = min(seconds, _BUSY_EXIT_SECONDS)
        # The worker's own threads may be waiting for the event loop.
        threading.Thread(target=self._loop.run_forever, name="dask-rig-loop", daemon=True).start()
        shutdown.finish_within(
            max(seconds, _LEAST_EXIT_SECONDS),
            close_files=is_idle,
            on_cut_off=lambda unfinished: self._launcher.send(ExitCutOff(unfinished)),
        )

    def _build(self, worker_class: Any, arguments: dict[str, Any]) -> Worker:
        mixins = (StoreMixin,) if arguments.get("data") is None else ()
        if mixins and here().gpus:
            arguments["data"] = store_argument(here(), self._options)
        worker: Worker = compose(
            worker_class, self._page, (ConnectionsMixin, *mixins), self._device.run
        )(**arguments)
        patches.apply(
            patches.CLOSE_REQUEST, worker.stream_handlers, close=lambda _: self._close_for_scheduler
        )
        self._guard = TaskGuard(self._page, self._guard_context(worker))
        current.options = self._options
        if isinstance(worker, StoreMixin):
            worker.attach_store(self._options, self._guard)
        introduction = identity.introduction(
            here(), self._options, self._setup.launcher_id, mps_is_running()
        )
        worker.startup_information["rig"] = lambda _: {
            **introduction,
            **self._setup.past,
            "masks_by_index": _masks_by_index(),
        }
        # So that get_logs() has our lines too.
        logging.getLogger("dask_rig").addHandler(upstream.log_history(worker))
        _check_preload_arguments(worker, arguments.get("preload_argv"))
        # The launcher keeps the time, so that its workers can leave together.
        worker.lifetime = self._setup.lifetime
        metrics.count_tree_memory(worker, self._page)
        follows_fault = bool(self._setup.past["last_fault"])
        freed = speed.prepare_worker(worker, here(), self._options, self._page, follows_fault)
        metrics.add_to_heartbeats(worker, here().gpus, self._page, freed)
        self._guard.install(worker, *([freed.wake] if freed else []))
        if freed:
            self._background.start(freed.watch())
        return worker

    async def _follow_launcher(self) -> None:
        async for message in self._launcher:
            match message:
                case Drain():
                    self._leave()
                case Stop(timeout, reason, seconds) if self._worker.status != Status.closing:
                    self._exit_deadline = None if seconds is None else time.monotonic() + seconds
                    await self._worker.close(
                        nanny=False, executor_wait=False, timeout=timeout, reason=reason
                    )

    async def _close_for_scheduler(self, **how: Any) -> None:
        self._launcher.send(Dismissed())
        await self._worker.close(**how)

    def _leave(self) -> None:
        # From here on the launcher alone decides whether this slot is refilled.
        self._worker.nanny = None
        self._worker.stop_taking_tasks()

    def _guard_context(self, worker: Worker) -> ContextGuard | None:
        if self._device.context is None:
            return None
        tracker = FaultTracker(dask.config.get("distributed.scheduler.allowed-failures"))
        fault_reports.follow(worker, tracker)

        async def report(error: str, news: dict[str, int]) -> Container[str]:
            self._leave()
            try:
                return await fault_reports.share(worker, tracker, news)
            finally:
                self._launcher.send(Broken(error))

        def on_broken(error: str, news: dict[str, int]) -> Container[str]:
            # The suspects are known everywhere before any of them can run again.
            with contextlib.suppress(TimeoutError):
                reporting = asyncio.run_coroutine_threadsafe(report(error, news), self._loop)
                return reporting.result(2 * fault_reports.SHARING_SECONDS)
            return ()

        return ContextGuard(self._device.context, tracker, on_broken)


async def _start(worker: Worker) -> None:
    try:
        await worker
        return
    except RuntimeError as wrapper:  # distributed wraps whatever stops a server from starting.
        error = wrapper.__cause__ or wrapper
    raise error


def _masks_by_index() -> bool:
    """Whether the planner chose indices, and this worker has not had to give them up."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", "").isdigit()


def _check_preload_arguments(worker: Worker, argv: Any) -> None:
    """distributed would log a mistyped flag, or ignore it, and carry on."""
    setups = [(getattr(p.module, "dask_setup", None), p.argv) for p in worker.preloads]
    commands = [(setup, own) for setup, own in setups if isinstance(setup, click.Command)]
    if argv and not commands:
        # Without the values, which may be secrets.
        flags = [word.partition("=")[0] for word in argv if word.startswith("-")]
        raise OptionError(f"neither dask-rig nor a preload takes the arguments {flags or 'given'}")
    for command, own in commands:
        command.make_context("dask_setup", list(own), allow_extra_args=False)


def _describe_failure(error: BaseException) -> Failed:
    trace = "".join(traceback.format_exception(error))
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = None
    text = error.format_message() if isinstance(error, click.ClickException) else str(error)
    return Failed(
        f"{type(error).__name__}: {text}", trace, pickled, isinstance(error, WrongDeviceError)
    )
