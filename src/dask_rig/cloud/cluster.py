"""What the cluster classes of all the clouds share."""

import abc
import asyncio
import contextlib
import json
import logging
import threading
import time
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, Unpack

from dask.utils import format_time
from distributed import Scheduler, Security
from distributed.comm.addressing import parse_host_port

from dask_rig._upstream.distributed import Server
from dask_rig.cloud import bundle, vms
from dask_rig.cloud.delivery import DeliveryKeys, Sender
from dask_rig.cloud.provider import CloudSettings, Provider
from dask_rig.cloud.vm_specs import VmSpecs
from dask_rig.deploy import scheduler
from dask_rig.deploy.base import POLL_SECONDS
from dask_rig.deploy.grouped import GroupCluster, take_timing
from dask_rig.deploy.remote import (
    hypothetical_machine,
    keywords_of,
    refuse_near_misses,
    remote_options,
    wants_gpus,
    without_launcher_class,
)
from dask_rig.deploy.scheduler_cluster import close_at_exit
from dask_rig.errors import LaunchError, OptionError, UnknownOptionError, nearest
from dask_rig.network import keys
from dask_rig.options import Options, values
from dask_rig.options.command_line import pack
from dask_rig.planning import plan
from dask_rig.scaling.policy import GroupSize
from dask_rig.scaling.pools import Pool

if TYPE_CHECKING:
    from dask_rig.options import keywords

logger = logging.getLogger("dask_rig")

_PORT = 8786
_ABANDON_TIMEOUT = "30m"
_BEAT_SECONDS = 10.0
_vendor = values.one_of("nvidia", "amd", "none")
_CLUSTER_KEYWORDS = (
    *("name", "asynchronous", "loop", "silence_logs"),
    *("scheduler_sync_interval", "shutdown_on_close"),
)


class CloudCluster(GroupCluster, Generic[CloudSettings], abc.ABC):
    """A scheduler on one VM, and workers on others. See docs/cloud.md."""

    settings_class: type[CloudSettings]
    group_unit = "vms"
    may_outlive_our_connection = True

    def __init__(
        self,
        *,
        n_workers: int = 0,
        workers_per_vm: int | str | None = "auto",
        gpu_vendor: str | None = None,
        spot: bool = False,
        on_demand_fallback: bool = False,
        abandon_timeout: float | str | None = None,
        self_delete: bool | None = None,
        **rest: "Unpack[keywords.Cloud]",
    ) -> None:
        given: dict[str, Any] = dict(rest)
        target, timing = self.parse_target("", {"n_workers": n_workers}), take_timing(given)
        for_scheduler = scheduler.settings_among(given, given.pop("scheduler_options", None))
        for_cluster = {name: given.pop(name) for name in _CLUSTER_KEYWORDS if name in given}
        stock_names = self.settings_class.keywords()
        stock = {name: given.pop(name) for name in stock_names & given.keys()}
        given = {
            **without_launcher_class(given.pop("worker_class", None)),
            **(given.pop("worker_options", None) or {}),
            **given,
        }
        refuse_near_misses(given, stock_names)
        if values.checked("workers_per_vm", values.worker_count, workers_per_vm) is not None:
            given["n_workers"] = workers_per_vm
        options, written = remote_options(given)
        settings = self.settings_class.read(stock)
        settings.docker_image = settings.docker_image or bundle.matching_image()
        if abandon_timeout is None:
            is_kept = not for_cluster.get("shutdown_on_close", True)
            abandon_timeout = "never" if is_kept else _ABANDON_TIMEOUT
        self._abandon_seconds = values.checked("abandon_timeout", _time_or_never, abandon_timeout)
        security = keys.security_across_hosts(options)
        for_scheduler = _scheduler_settings(for_scheduler, options, security)
        self._dashboard_address = for_scheduler["dashboard_address"]

        #: In the tag of each of its VMs.
        self.uuid = uuid.uuid4().hex[:8]
        self._join_timeout, delivery_keys = timing.join, DeliveryKeys.issue()
        provider = self._provider = self.make_provider(settings)
        specs = self._specs = VmSpecs(
            provider=provider,
            settings=settings,
            cluster=self.uuid,
            receiver_files=delivery_keys.receiver_files,
            join_timeout=timing.join,
            worker_ports=options.worker_port or (),
            gpu_vendor=values.checked("gpu_vendor", _vendor, gpu_vendor),
            spot=values.checked("spot", values.boolean, spot) or settings.asks_for_spot,
            on_demand_fallback=values.checked(
                "on_demand_fallback", values.boolean, on_demand_fallback
            ),
            self_delete=values.checked("self_delete", values.boolean, self_delete),
        )
        written = {**_worker_defaults(specs, options), **written}
        packed = pack({**written, "security": Security(**keys.as_text(security, "worker"))})
        for_main = {
            "scheduler": for_scheduler,
            "security": keys.as_text(security, "scheduler"),
            "sender_keys": delivery_keys.sender,
            "join_timeout": timing.join,
            "abandon_timeout": self._abandon_seconds,
        }
        content = bundle.for_scheduler(settings, for_main, {"options": packed})
        host = parse_host_port((for_scheduler.get("host") or "").rpartition("://")[2], 0)[0]
        scheduler_vm = vms.Vm(provider, specs.for_scheduler(host, for_scheduler["port"]))
        self._sender = Sender(delivery_keys.sender, content)
        self._vms = vms.VmBackend(provider, self._make_vm, self._send_bundle)
        self.set_up_fleet(self._vms, timing, options, _known_shape(options), target)
        super().__init__(
            make_scheduler=lambda: vms.SchedulerVm(
                provider, scheduler_vm, self._sender, for_scheduler["protocol"], timing.join
            ),
            security=security,
            **for_cluster,
        )

    @abc.abstractmethod
    def make_provider(self, settings: CloudSettings) -> Provider[CloudSettings]: ...

    async def after_start(self) -> None:
        if self._abandon_seconds:
            self.background.start(self._keep_alive(min(_BEAT_SECONDS, self._abandon_seconds / 5)))
        self.background.start(vms.warn_of_stopped(self._provider))
        await super().after_start()

    async def _keep_alive(self, seconds: float) -> None:
        while self._closing is None:
            await asyncio.sleep(seconds)
            with contextlib.suppress(OSError):
                await self._scheduler_view.ask("rig_keep_alive")

    async def _wait_for_first_groups(self, pool: Pool) -> None:
        """Until each has joined or been refused, and one at least has joined."""
        fleet, join_timeout = pool.fleet, self._join_timeout
        deadline, had_one = time.monotonic() + join_timeout, False
        while not fleet.is_complete:
            fleet.raise_if_failed()
            joined = [g.ready_at is not None for g in fleet.groups.values() if not g.is_leaving]
            if any(joined) and not had_one:
                # Only now may it be known how many are wanted.
                had_one, self._vms.refusals = True, []
                fleet.reset_backoff()
            refusals = self._vms.refusals
            if refusals and joined and all(joined) and len(joined) + len(refusals) >= fleet.wanted:
                text = "starting with %d of %d VMs, and still asking for the rest (%s)"
                logger.warning(text, len(joined), fleet.wanted, refusals[-1])
                return
            if not fleet.groups and time.monotonic() > deadline:
                why = refusals[-1] if refusals else "each was taken back"
                raise LaunchError(
                    f"no VM was to be had within {format_time(join_timeout)} ({why}); list "
                    "more types of VM, try another zone, or for spot give on_demand_fallback=True"
                )
            await asyncio.sleep(POLL_SECONDS)

    def _make_vm(self, name: str) -> vms.Vm:
        return vms.Vm(self._provider, self._specs.for_workers(name, self.scheduler.address))

    async def _send_bundle(self, host: str, port: int) -> None:
        await self._scheduler_view.ask("rig_send_bundle", host=host, port=port)


def _time_or_never(value: object) -> float | None:
    return None if value == "never" else values.duration(value)


def _known_shape(options: Options) -> GroupSize | None:
    """Otherwise the first VM to join shows it."""
    count = len(options.workers or ()) or options.n_workers or 0
    return GroupSize(count + options.cpu_workers, 0, 0) if count > 0 else None


def _worker_defaults(specs: VmSpecs[Any], options: Options) -> dict[str, Any]:
    """What follows from the workers' type of VM. Raises if the options cannot work on it."""
    drain = specs.spot and specs.provider.spot_drain
    defaults = {"drain_timeout": drain} if drain else {}
    if not specs.workers_have_gpus:
        _refuse_impossible_without_gpus(options)
        return defaults
    _refuse_impossible_with_gpus(options)
    # Rather an error than CPU workers on a GPU that is being paid for.
    return {**defaults, "gpus": "all"}


def _refuse_impossible_with_gpus(options: Options) -> None:
    """Only where the options say nothing that depends on the VM's own GPUs."""
    count = options.n_workers or 1
    chooses_gpus = options.workers or options.CUDA_VISIBLE_DEVICES or wants_gpus(options)
    if count > 0 and not chooses_gpus:
        plan(hypothetical_machine(2**10, 2**50, count), options)


def _refuse_impossible_without_gpus(options: Options) -> None:
    if wants_gpus(options):
        raise OptionError(
            "those options need GPUs, and the workers' type of VM is not known to have any; choose "
            "a GPU type, or say whose GPUs it has with gpu_vendor"
        )
    cores = 1 - min(0, options.n_workers or 0)
    plan(hypothetical_machine(cores, 2**50, 0), options)


def _scheduler_settings(
    given: Mapping[str, Any], options: Options, security: Security
) -> dict[str, Any]:
    settings = scheduler.reachable_settings({"port": _PORT, **given}, options, security)
    del settings["security"]
    valid = keywords_of([Scheduler, Server])
    for name in settings.keys() - valid:
        raise UnknownOptionError(
            f"unknown scheduler option {name!r}; did you mean {nearest(name, valid)!r}?"
        )
    if not settings["port"]:
        raise OptionError("a scheduler on a VM needs a port that is known beforehand; give one")
    try:
        json.dumps(settings)
    except TypeError as error:
        raise OptionError(f"scheduler_options can hold only what JSON can: {error}") from None
    return settings


# By the time of `atexit`, thread pools refuse work, and the providers' calls need them.
threading._register_atexit(close_at_exit, CloudCluster)  # type: ignore[attr-defined]
