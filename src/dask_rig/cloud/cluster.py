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
from dask_rig.deploy.pool_keywords import Pools, keywords_by_pool, naming_pool, take_limits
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
from dask_rig.scaling.pools import Pool, guessed_workers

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
_NOT_FOR_POOLS = (
    *_CLUSTER_KEYWORDS,
    *("abandon_timeout", "scheduler_options", "host", "dashboard_address"),
)
_OF_A_POOL = (
    *("n_workers", "workers_per_vm", "gpu_vendor", "spot", "on_demand_fallback", "self_delete"),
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
        pools: Pools | None = None,
        min_vms: int | None = None,
        max_vms: int | None = None,
        workers_per_vm: int | str | None = "auto",
        gpu_vendor: str | None = None,
        spot: bool = False,
        on_demand_fallback: bool = False,
        abandon_timeout: float | str | None = None,
        self_delete: bool | None = None,
        **rest: "Unpack[keywords.Cloud]",
    ) -> None:
        given: dict[str, Any] = dict(rest)
        for_scheduler = scheduler.settings_among(given, given.pop("scheduler_options", None))
        for_cluster = {name: given.pop(name) for name in _CLUSTER_KEYWORDS if name in given}
        for_pools = {
            "n_workers": n_workers,
            "min_vms": min_vms,
            "max_vms": max_vms,
            "workers_per_vm": workers_per_vm,
            "gpu_vendor": gpu_vendor,
            "spot": spot,
            "on_demand_fallback": on_demand_fallback,
            "self_delete": self_delete,
            **given,
        }
        timing = take_timing(given)
        take_limits(given, self.group_unit)
        settings, options, _ = self._read(given, workers_per_vm)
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
        self._receiver_files = delivery_keys.receiver_files
        self._vms: dict[str, vms.VmBackend] = {}
        self._specs: dict[str, VmSpecs[CloudSettings]] = {}
        worker_security, bundles = Security(**keys.as_text(security, "worker")), {}
        not_for_pools = {*_NOT_FOR_POOLS, *self.settings_class.for_whole_cluster()}
        respell = self.settings_class.for_workers
        for name, own in keywords_by_pool(pools, for_pools, not_for_pools, respell).items():
            with naming_pool(name):
                packed = pack({**self._add_pool(name, own), "security": worker_security})
                bundles[name] = bundle.for_workers(self._specs[name].settings, {"options": packed})
        provider = self._provider = self.make_provider(settings)
        specs = VmSpecs(
            provider=provider,
            settings=settings,
            cluster=self.uuid,
            receiver_files=delivery_keys.receiver_files,
            join_timeout=timing.join,
            self_delete=values.checked("self_delete", values.boolean, self_delete),
        )
        for_main = {
            "scheduler": for_scheduler,
            "security": keys.as_text(security, "scheduler"),
            "sender_keys": delivery_keys.sender,
            "abandon_timeout": self._abandon_seconds,
        }
        content = bundle.for_scheduler(settings, for_main, bundles)
        host = parse_host_port((for_scheduler.get("host") or "").rpartition("://")[2], 0)[0]
        scheduler_vm = vms.Vm(provider, specs.for_scheduler(host, for_scheduler["port"]))
        self._sender = Sender(delivery_keys.sender, content)
        super().__init__(
            make_scheduler=lambda: vms.SchedulerVm(
                provider, scheduler_vm, self._sender, for_scheduler["protocol"], timing.join
            ),
            security=security,
            **for_cluster,
        )

    def _read(
        self, given: dict[str, Any], workers_per_vm: object
    ) -> tuple[CloudSettings, Options, dict[str, Any]]:
        """The cloud's own keywords, and the workers' options, parsed and as they were written."""
        stock_names = self.settings_class.keywords()
        stock = {name: given.pop(name) for name in stock_names & given.keys()}
        given = {
            **without_launcher_class(given.pop("worker_class", None)),
            **(given.pop("worker_options", None) or {}),
            **given,
        }
        refuse_near_misses(given, {*stock_names, *_OF_A_POOL})
        if values.checked("workers_per_vm", values.worker_count, workers_per_vm) is not None:
            given["n_workers"] = workers_per_vm
        options, written = remote_options(given)
        settings = self.settings_class.read(stock)
        settings.docker_image = settings.docker_image or bundle.matching_image()
        return settings, options, written

    def _add_pool(self, name: str, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the options for its workers."""
        own = {key: given.pop(key) for key in _OF_A_POOL}
        target = self.parse_target("", own)
        timing, limits = take_timing(given), take_limits(given, self.group_unit)
        settings, options, written = self._read(given, own["workers_per_vm"])
        spot, may_fall_back, self_delete = (
            values.checked(key, values.boolean, own[key])
            for key in ("spot", "on_demand_fallback", "self_delete")
        )
        provider = self.make_provider(settings)
        specs = self._specs[name] = VmSpecs(
            provider=provider,
            settings=settings,
            cluster=self.uuid,
            receiver_files=self._receiver_files,
            join_timeout=timing.join,
            worker_ports=options.worker_port or (),
            gpu_vendor=values.checked("gpu_vendor", _vendor, own["gpu_vendor"]),
            spot=spot or settings.asks_for_spot,
            on_demand_fallback=may_fall_back,
            self_delete=self_delete,
        )
        specs.check_workers()

        def make_vm(group: str) -> vms.Vm:
            return vms.Vm(provider, specs.for_workers(group, self.scheduler.address))

        async def send_bundle(host: str, port: int) -> None:
            ask = self._scheduler_view.ask
            await ask("rig_send_bundle", host=host, port=port, pool=name, timeout=timing.join)

        backend = self._vms[name] = vms.VmBackend(provider, make_vm, send_bundle)
        workers = guessed_workers(options, specs.workers_have_gpus)
        shape = _known_shape(options)
        self.set_up_fleet(
            backend, timing, options, shape, target, name=name, limits=limits, workers=workers
        )
        return {**_worker_defaults(specs, options), **written}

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
        backend = self._vms[pool.name]
        deadline, had_one = time.monotonic() + join_timeout, False
        while not fleet.is_complete:
            fleet.raise_if_failed()
            joined = [g.ready_at is not None for g in fleet.groups.values() if not g.is_leaving]
            if any(joined) and not had_one:
                # Only now may it be known how many are wanted.
                had_one, backend.refusals = True, []
                fleet.reset_backoff()
            refusals = backend.refusals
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
