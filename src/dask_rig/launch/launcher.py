"""The launcher: all the nannies of one cluster or RigWorker, and what they share."""

import asyncio
import contextlib
import logging
import os
import socket
import uuid
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import Any

import dask.config
import psutil
from distributed import Nanny, Security, rpc
from distributed.versions import get_versions

from dask_rig._upstream.distributed import SchedulerRpc
from dask_rig.background import Background
from dask_rig.errors import LaunchError, RigError
from dask_rig.launch import prestart, worker_spec
from dask_rig.launch.draining_part import install_from_launcher
from dask_rig.launch.losses import EVENT_TOPIC
from dask_rig.launch.nanny import RigNanny
from dask_rig.launch.nanny_preloads import EarlyPreloads
from dask_rig.launch.retirement import Retirements
from dask_rig.launch.spare_memory import spare_memory
from dask_rig.launch.transport import prepare_transport
from dask_rig.network import addresses, keys
from dask_rig.options import Options
from dask_rig.options.config import with_names_as_typed
from dask_rig.planning import Slot
from dask_rig.process import descriptors, pid_file
from dask_rig.process.templates import Template, TemplatePool, TemplateSpec
from dask_rig.script import lookup
from dask_rig.worker.messages import SPARE_MEMORY_KEY

_EVENT_SECONDS, _LAST_EVENTS_SECONDS = 10.0, 0.3
_STOCK_NANNY = ("distributed.Nanny", "dask.distributed.Nanny", "distributed.nanny.Nanny")

logger = logging.getLogger("dask_rig")


class Launcher:
    """All methods but the constructor run on one event loop."""

    def __init__(
        self,
        options: Options,
        security: Security,
        slots: Sequence[Slot],
        host_memory: int,
        wants_workers: Callable[[], bool] = bool,
    ) -> None:
        """`slots` are all that it may fill, and `wants_workers` says whether any is yet to be."""
        self.id = uuid.uuid4().hex
        self.options = options
        self.templates = TemplatePool(prestart.start_template, options.pid_file, self.report)
        self.retirements = Retirements(self, options.drain_timeout)
        self.security, self._wants_workers = security, wants_workers
        self.early_preloads: EarlyPreloads | None = None
        self._slots, self._memory = slots, min(host_memory, psutil.virtual_memory().available)
        self._crowding = 1.0
        self._scheduler_address: str | None = None
        # Fixed now, so that a later import here does not cost a restart a new template.
        self._imported_here = prestart.imported_here()
        self._nannies: set[RigNanny] = set()
        self.background = Background("the launcher")
        self._events = Background("sending an event")
        self.is_closed = self.has_finished = self._has_lost_scheduler = False
        self._has_prepared_scheduler = False

    def warm_up(self, slots: Sequence[Slot]) -> None:
        """Set the templates importing while the caller waits for its scheduler."""
        descriptors.allow_for(len(slots))
        pid_file.write(self.options.pid_file)
        self._crowding = len(slots) / len(os.sched_getaffinity(0))
        for slot in slots:
            self.template_for(slot, worker_spec.full_environ(worker_spec.nanny_environ(slot)))
        prepare_transport(self.options)
        # Slow the first time, when the scheduler would call it with a worker waiting.
        get_versions()

    def template_for(
        self, slot: Slot, environ: Mapping[str, str], plugins: tuple[Hashable, ...] = ()
    ) -> Template:
        modules = {*self._imported_here, *prestart.shareable(slot.options.pre_import or ())}
        if slot.options.dashboard:
            modules.add("distributed.dashboard.worker")
        spec = TemplateSpec(
            read_once=prestart.read_once(environ),
            modules=tuple(sorted({"distributed", *modules})),
            imports=self.options.multiprocessing_method == "forkserver",
            plugins=plugins,
        )
        return self.templates.acquire(slot.name, spec)

    def make_nanny(self, slot: Slot, scheduler_address: str) -> RigNanny:
        self._scheduler_address = scheduler_address
        options = slot.options
        nanny_class, worker_class = _classes(options.worker_class)
        extras = {
            "data": options.data,
            "http_prefix": options.dashboard_prefix,
            "scheduler_sni": options.scheduler_sni,
            "lifetime_restart": options.lifetime_restart,
        }
        # A worker serves its metrics and logs over plain HTTP, which would undo TLS.
        private_http = "127.0.0.1:0" if self.security.require_encryption else None
        early = self.early_preloads
        loaded = early.loaded if early and early.suit(options) else None
        try:
            nanny = nanny_class(
                scheduler_address,
                slot=slot,
                launcher=self,
                name=slot.name,
                nthreads=slot.nthreads,
                memory_limit=slot.memory_limit,
                resources=_resources(slot),
                env=worker_spec.nanny_environ(slot),
                local_directory=options.local_directory,
                worker_class=worker_class,
                preload=options.preload and list(options.preload),
                preload_argv=options.preload_argv,
                preload_nanny=options.preload_nanny if options.nanny and not loaded else (),
                preload_nanny_argv=() if loaded else options.preload_nanny_argv,
                security=self.security,
                dashboard=options.dashboard,
                dashboard_address=options.dashboard_address or private_http,
                **addresses.listening_arguments(slot, scheduler_address),
                **{key: value for key, value in extras.items() if value is not None},
                **(options.worker_kwargs or {}),
            )
        except Exception as error:
            raise _launch_error(slot, error) from error
        if loaded:
            nanny.preloads, self.early_preloads = loaded, None
            for preload in loaded:
                preload.dask_object = nanny
        _lengthen_tick_interval(nanny.config, self._crowding)
        spare = spare_memory(slot, self._slots, self._memory, nanny.config)
        dask.config.set({SPARE_MEMORY_KEY: spare}, config=nanny.config)
        nanny.connection_args.update(keys.connection_args(self.security, options))
        self._nannies = {nanny, *(n for n in self._nannies if not n.is_finished)}
        descriptors.allow_for(len(self._nannies))
        return nanny

    async def start(self, nannies: Sequence[RigNanny]) -> None:
        """All or nothing: the first worker that cannot start closes the others."""
        try:
            for nanny in nannies[:1]:
                await install_from_launcher(nanny.scheduler_addr, nanny.connection_args, False)
            await asyncio.gather(*map(self.start_one, nannies))
        except BaseException:
            await asyncio.gather(*(nanny.close(0, "launch-failed") for nanny in nannies))
            raise

    async def start_one(self, nanny: RigNanny) -> None:
        try:
            await nanny
        except Exception as error:
            if self.is_closed or nanny.is_dismissed:
                raise LaunchError(f"worker {nanny.name} was closed before it had started") from None
            failure = nanny.failure or _launch_error(nanny.slot, error.__cause__ or error)
            raise failure from failure.__cause__
        if not self._has_prepared_scheduler:
            self._has_prepared_scheduler = True
            await lookup.prepare(nanny.scheduler)

    async def close(self, timeout: float = 5, reason: str = "launcher-close") -> None:
        """Returns when every process that it started is gone."""
        self.is_closed = True
        self.background.cancel()
        nannies = list(self._nannies)
        if timeout == 0:
            # A close that is already under way would otherwise take its time.
            await asyncio.gather(*(nanny.abort() for nanny in nannies))
        await asyncio.gather(*(nanny.close(timeout, reason) for nanny in nannies))
        await asyncio.gather(self.templates.close(), self.retirements.close())
        pid_file.remove(self.options.pid_file, os.getpid())
        await asyncio.gather(
            *(own.wait(_LAST_EVENTS_SECONDS) for own in (self._events, self.background))
        )
        self._events.cancel()
        self.has_finished = True

    @property
    def expects_workers(self) -> bool:
        """Whether any of its slots will have a worker once those that are leaving have gone."""
        return self._wants_workers() or any(nanny.will_refill for nanny in self._nannies)

    def note_scheduler_gone(self) -> None:
        if not self._has_lost_scheduler and not self.is_closed:
            logger.warning("lost the scheduler at %s; the workers stop", self._scheduler_address)
        self._has_lost_scheduler = True

    def report(
        self, action: str, text: str, level: int = logging.WARNING, **details: object
    ) -> None:
        """One log line and one scheduler event."""
        logger.log(level, "%s", text)
        event = {"action": action, "message": text, "host": socket.gethostname(), **details}
        self.send_event(EVENT_TOPIC, event)

    def send_event(self, topic: str, event: Mapping[str, object]) -> None:
        self._send(lambda scheduler: scheduler.log_event(topic=topic, msg=dict(event)))

    def tell_all_workers(self, operation: str) -> None:
        """The cluster's that are dask-rig's, on any host."""

        async def broadcast(scheduler: SchedulerRpc) -> None:
            workers = (await scheduler.identity(n_workers=-1))["workers"]
            ours = [address for address, worker in workers.items() if "rig" in worker]
            await scheduler.broadcast(msg={"op": operation}, workers=ours, on_error="ignore")

        self._send(broadcast)

    def _send(self, request: Callable[[SchedulerRpc], Awaitable[None]]) -> None:
        async def send(address: str) -> None:
            arguments = keys.connection_args(self.security, self.options)
            with contextlib.suppress(OSError):
                async with (
                    asyncio.timeout(_EVENT_SECONDS),
                    rpc(address, connection_args=arguments) as scheduler,
                ):
                    await request(scheduler)

        if self._scheduler_address is not None:
            self._events.start(send(self._scheduler_address))


def _classes(given: type | str | None) -> tuple[type[RigNanny], type | str | None]:
    """LocalCluster's `worker_class` may name a Nanny; such a class goes in front of ours."""
    if given is Nanny or given in _STOCK_NANNY:
        return RigNanny, None
    if isinstance(given, type) and issubclass(given, Nanny):
        return type(given.__name__, (given, RigNanny), {}), None
    return RigNanny, given


def _lengthen_tick_interval(config: dict[str, Any], workers_per_core: float) -> None:
    """Dozens of workers to a core would fill it just by timing their own event loops."""
    tick = config["distributed"]["admin"]["tick"]
    if workers_per_core > 4 and tick["interval"] == "20ms":
        tick["interval"] = f"{min(500, round(20 * workers_per_core))}ms"


def _resources(slot: Slot) -> dict[str, float]:
    configured = (
        {} if slot.options.resources else with_names_as_typed("distributed.worker.resources")
    )
    return {**slot.resources, **configured}


def _launch_error(slot: Slot, cause: BaseException) -> RigError:
    error = LaunchError(f"worker {slot.name} failed to start: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
