"""What the cluster classes of all the clouds share."""

import asyncio
import contextlib
import json
import logging
import os
import threading
import time
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

from dask.utils import format_time
from distributed import Scheduler

from dask_rig._upstream import cloudprovider
from dask_rig._upstream.distributed import Server
from dask_rig.cloud import machines, shipping
from dask_rig.cloud.orders import Orders, Terms, take_types
from dask_rig.cloud.provider import Provider
from dask_rig.deploy import scheduler
from dask_rig.deploy.base import POLL_SECONDS
from dask_rig.deploy.grouped import GroupCluster, take_timing
from dask_rig.deploy.remote import (
    imagined_machine,
    keywords_of,
    refuse_near_misses,
    remote_options,
    wants_gpus,
    without_launcher_class,
)
from dask_rig.errors import LaunchError, OptionError, UnknownOptionError, nearest
from dask_rig.network import keys
from dask_rig.options import Options, values
from dask_rig.planning import plan
from dask_rig.scaling.policy import GroupSize

if TYPE_CHECKING:
    from dask_rig.options import keywords

logger = logging.getLogger("dask_rig")

_PORT = 8786
_ABANDON_TIMEOUT = "30m"
_BEAT_SECONDS = 10.0
# dask-cloudprovider or SpecCluster has these too, with another meaning.
_OURS = {"workers", "worker", "scheduler", "security", "protocol", "worker_class", "worker_options"}

_open: "weakref.WeakSet[CloudCluster]" = weakref.WeakSet()


class CloudCluster(GroupCluster):
    """Goes in front of one of dask-cloudprovider's classes, which reads its keywords and config."""

    #: Its part of dask-cloudprovider's config.
    config_section: ClassVar[str]
    #: The keywords that can name the workers' type of VM.
    type_keywords: ClassVar[tuple[str, ...]]
    group_unit = "vms"
    may_outlive_our_connection = True
    # It has a wait of its own, which allows for VMs that cannot be had.
    waits_for_first_workers = False
    # dask-cloudprovider's own.
    worker_options: dict[str, Any]
    scheduler_class: Any
    scheduler_options: dict[str, Any]
    scheduler_comm: Any
    uuid: str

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
        settings = scheduler.settings_among(given, given.pop("scheduler_options", None))
        stock_names = keywords_of(type(self).__mro__) - _OURS
        stock = {name: given.pop(name) for name in stock_names & given.keys()}
        given = {
            **without_launcher_class(given.pop("worker_class", None)),
            **(given.pop("worker_options", None) or {}),
            **given,
        }
        refuse_near_misses(given, stock_names)
        if values.checked("workers_per_vm", values.worker_count, workers_per_vm) is not None:
            given["n_workers"] = workers_per_vm
        options, self._written = remote_options(given)
        stock["env_vars"] = values.checked("env_vars", values.mapping, stock.get("env_vars") or {})
        stock["docker_image"] = (
            stock.get("docker_image")
            or cloudprovider.chosen_in_config(f"{self.config_section}.docker_image")
            or shipping.matching_image()
        )
        if abandon_timeout is None:
            abandon_timeout = _ABANDON_TIMEOUT if stock.get("shutdown_on_close", True) else "never"
        self._abandon_seconds = values.checked("abandon_timeout", _time_or_never, abandon_timeout)
        self._terms = Terms(
            types=take_types(stock, self.type_keywords),
            vendor=values.checked("gpu_vendor", values.one_of("nvidia", "amd", "none"), gpu_vendor),
            spot=values.checked("spot", values.boolean, spot),
            fall_back=values.checked("on_demand_fallback", values.boolean, on_demand_fallback),
            self_delete=values.checked("self_delete", values.boolean, self_delete),
            patience=timing.join,
        )

        self._security = keys.security_across_hosts(options)
        settings = scheduler.reachable_settings(
            {"port": _PORT, **settings}, options, self._security
        )
        del settings["security"]
        _refuse_bad_settings(settings)
        self._dashboard_address = settings["dashboard_address"]
        self._scheduler_settings = settings
        self._machines = machines.Machines(self._make_vm, lambda: self._orders.provider)
        self.set_up_fleet(self._machines, timing, options, _known_shape(options), target)
        _open.add(self)
        with self.starting():
            # Given keys, dask-cloudprovider would write them into this program's Dask config.
            super().__init__(  # type: ignore[no-untyped-call,call-arg]
                security=False, protocol=settings["protocol"], **self.adjusted(stock)
            )

    def adjusted(self, stock: dict[str, Any]) -> dict[str, Any]:
        """The keywords for dask-cloudprovider's class."""
        return stock

    def make_provider(self) -> Provider:
        """Called once dask-cloudprovider's class has read its settings."""
        raise NotImplementedError

    def before_start(self) -> None:
        super().before_start()
        if self.scheduler is not None:
            return
        self.security, provider = self._security, self.make_provider()
        self._orders = orders = Orders(provider, self, self._terms)
        written = dict(self._written)
        if orders.workers_have_gpus:
            # Rather an error than CPU workers on a GPU that is being paid for.
            written.setdefault("gpus", "all")
            _refuse_impossible_with_gpus(self.rig_options)
        else:
            _refuse_impossible_without_gpus(self.rig_options)
        if orders.is_spot and provider.spot_drain:
            written.setdefault("drain_timeout", provider.spot_drain)
        self._parcel = shipping.make_parcel(written)
        # So that they are refused, if they are to be, before anything is paid for.
        orders.for_workers(self.name, "tls://255.255.255.255:65535")
        vm = machines.Vm(
            provider, orders.for_scheduler(self._scheduler_settings, self._abandon_seconds)
        )
        self.scheduler_class = lambda **_: machines.SchedulerVm(
            provider, vm, self._scheduler_settings, self._terms.patience
        )

    async def after_start(self) -> None:
        try:
            sending = self.scheduler_comm.rig_install(parcel=self._parcel)
            await asyncio.wait_for(sending, self._terms.patience)
        except Exception as error:
            reason = str(error) or "there was no answer"
            raise LaunchError(
                f"dask-rig could not be put on the scheduler's VM: {reason}"
            ) from error
        if self._abandon_seconds:
            self.background.start(self._keep_claim(min(_BEAT_SECONDS, self._abandon_seconds / 5)))
        await super().after_start()
        self._fleet.life.on("wait")
        await self._wait_for_first_vms()
        self._fleet.life.on("waited")

    async def _keep_claim(self, seconds: float) -> None:
        while self._closing is None:
            await asyncio.sleep(seconds)
            with contextlib.suppress(OSError):
                await self._scheduler_view.ask("rig_owner_is_alive")

    async def _wait_for_first_vms(self) -> None:
        """Until each has joined or been refused, and one at least has joined."""
        fleet, patience = self._fleet, self._terms.patience
        deadline, had_one = time.monotonic() + patience, False
        while not fleet.is_complete:
            self._raise_if_hopeless(fleet.wanted)
            joined = [g.ready_at is not None for g in fleet.groups.values() if not g.is_leaving]
            if any(joined) and not had_one:
                # Only now may it be known how many are wanted.
                had_one, self._machines.refusals = True, []
                fleet.try_afresh()
            refusals = self._machines.refusals
            if refusals and joined and all(joined) and len(joined) + len(refusals) >= fleet.wanted:
                text = "starting with %d of %d VMs, and still asking for the rest (%s)"
                logger.warning(text, len(joined), fleet.wanted, refusals[-1])
                return
            if not fleet.groups and time.monotonic() > deadline:
                why = refusals[-1] if refusals else "each was taken back"
                raise LaunchError(
                    f"no VM was to be had within {format_time(patience)} ({why}); list "
                    "more types of VM, try another zone, or for spot give on_demand_fallback=True"
                )
            await asyncio.sleep(POLL_SECONDS)

    def _make_vm(self, name: str) -> machines.Vm:
        orders = self._orders.for_workers(name, self.scheduler.address)
        return machines.Vm(self._orders.provider, orders)


def _time_or_never(value: Any) -> float | None:
    return None if value == "never" else values.duration(value)


def _known_shape(options: Options) -> GroupSize | None:
    """Otherwise the first VM to join shows it."""
    count = len(options.workers or ()) or options.n_workers or 0
    return GroupSize(count + options.cpu_workers, 0, 0) if count > 0 else None


def _refuse_impossible_with_gpus(options: Options) -> None:
    """Only where the options say nothing that depends on the VM's own GPUs."""
    count = options.n_workers or 1
    is_choosy = options.workers or options.CUDA_VISIBLE_DEVICES or wants_gpus(options)
    if count > 0 and not is_choosy:
        plan(imagined_machine(2**10, 2**50, count), options)


def _refuse_impossible_without_gpus(options: Options) -> None:
    if wants_gpus(options):
        raise OptionError(
            "those options need GPUs, and the workers' type of VM is not known to have any; choose "
            "a GPU type, or say whose GPUs it has with gpu_vendor"
        )
    cores = 1 - min(0, options.n_workers or 0)
    plan(imagined_machine(cores, 2**50, 0), options)


def _refuse_bad_settings(settings: Mapping[str, Any]) -> None:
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


def _close_at_exit() -> None:
    for cluster in list(_open):
        if getattr(cluster, "shutdown_on_close", False) and not cluster.asynchronous:
            with contextlib.suppress(Exception):
                cluster.close()


# A forked child runs the hook too, and has no loop to close its parent's clusters on.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
# By the time of `atexit`, thread pools refuse work, and the providers' calls need them.
threading._register_atexit(_close_at_exit)  # type: ignore[attr-defined]
