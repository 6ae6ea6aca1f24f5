"""A scheduler and its workers on this host."""

import logging
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

from dask.utils import format_bytes, parse_bytes
from distributed import Adaptive, Status
from tornado.ioloop import IOLoop

from dask_rig import monitor
from dask_rig._upstream.scheduler_records import is_serving
from dask_rig._upstream.spec_cluster import ReconcilingCluster
from dask_rig.deploy import device_conflicts
from dask_rig.deploy.base import ClusterBase
from dask_rig.deploy.preparation import prepare, warn
from dask_rig.deploy.scheduler import (
    ON_OWN_ADDRESS,
    make_scheduler,
    scheduler_error,
    scheduler_options,
)
from dask_rig.errors import LaunchError, OptionError, RigError
from dask_rig.launch import prestart
from dask_rig.launch.launcher import Launcher
from dask_rig.launch.nanny import RigNanny
from dask_rig.machine import Machine
from dask_rig.network import addresses, keys
from dask_rig.options import Options
from dask_rig.options.signatures import shows_options
from dask_rig.options.values import MAX_WORKERS
from dask_rig.pipeline import missing_resources
from dask_rig.planning import Plan, Slot
from dask_rig.planning.planner import another_like
from dask_rig.planning.records import Name, counted
from dask_rig.worker import identity

if TYPE_CHECKING:
    from dask_rig.options import keywords


@shows_options(without=("name", "dashboard_address"))
class LocalRigCluster(ClusterBase, ReconcilingCluster):
    """One worker per GPU, or CPU workers if there are no GPUs, with a scheduler.

    Parameters that are not listed below mean what they do for
    `distributed.LocalCluster`, but the dashboard listens on the scheduler's own
    address unless `dashboard_address` says otherwise. None switches it off.
    """

    _defaults: ClassVar[Mapping[str, Any]] = {}

    def __init__(
        self,
        n_workers: int | str | None = None,
        *,
        name: str | None = None,
        scheduler_port: int = 0,
        dashboard_address: str | int | None = ON_OWN_ADDRESS,
        worker_dashboard_address: str | None = None,
        services: Mapping[str, Any] | None = None,
        worker_services: Mapping[str, Any] | None = None,
        service_kwargs: Mapping[str, Any] | None = None,
        blocked_handlers: list[str] | None = None,
        scheduler_kwargs: Mapping[str, Any] | None = None,
        scheduler_sync_interval: float = 1,
        asynchronous: bool = False,
        loop: IOLoop | None = None,
        **options: "Unpack[keywords.Local]",
    ) -> None:
        given: dict[str, Any] = {
            "n_workers": n_workers,
            "dashboard_address": worker_dashboard_address,
            **options,
        }
        if worker_services:
            given["services"] = worker_services
        defaults = {
            "dashboard": worker_dashboard_address is not None,
            "silence_logs": logging.WARNING,
            **self._defaults,
        }
        try:
            self.options, self.rig_plan = prepare(given, defaults, self._check, scalable=True)
            for slot in self.rig_plan:
                addresses.refuse_unusable(slot)
            device_conflicts.warn_if_taken(self.rig_plan)
            security = keys.security_of(self.options)
            scheduler = {
                **scheduler_options(self.options, security, dashboard_address),
                "port": scheduler_port,
                "services": services,
                "service_kwargs": service_kwargs,
                "blocked_handlers": blocked_handlers,
                **(scheduler_kwargs or {}),
            }
        except BaseException:
            prestart.discard_spare()
            raise
        self._slots = self._name_slots(self.rig_plan)
        self._launcher = Launcher(
            self.options,
            security,
            self._slots,
            self.machine.usable_memory,
            lambda: bool(self.worker_spec),
        )
        self._has_launched = False
        #: Why each worker that was given up failed, by name.
        self.failures: dict[Name, RigError] = {}
        self._wanted_back: dict[Name, str | None] = {}
        specs = {slot.name: _spec(slot) for slot in self._slots}
        try:
            super().__init__(
                name=name,
                scheduler={"cls": make_scheduler, "options": scheduler},
                workers=dict(list(specs.items())[: len(self.rig_plan)]),
                worker=next(iter(specs.values())),
                loop=loop,
                asynchronous=asynchronous,
                silence_logs=self.options.silence_logs,
                security=security,
                scheduler_sync_interval=scheduler_sync_interval,
            )
        except BaseException as error:
            self.abandon_start()
            if isinstance(error, RuntimeError) and not isinstance(error, RigError):
                raise scheduler_error(error, scheduler_port) from error
            raise
        device_conflicts.add_cluster(self)

    def _check(self, machine: Machine, options: Options) -> None:
        self.machine = machine

    def _name_slots(self, plan: Plan) -> list[Slot]:
        return [*plan.slots, *plan.spare]

    @property
    def slots(self) -> list[Slot]:
        """The slots that are filled, or being filled."""
        return [spec["options"]["slot"] for spec in list(self.worker_spec.values())]

    @property
    def is_closed(self) -> bool:
        return self.status in (Status.closed, Status.failed)

    @property
    def _is_cpu_only(self) -> bool:
        return not self.options.workers and not any(slot.gpus for slot in self._slots)

    def _free_slots(self) -> Iterator[Slot]:
        """In the order to fill them. Adapting must not keep refilling a slot that failed."""
        failed = dict(self.failures)
        free = [slot for slot in self._slots if slot.name not in self.worker_spec]
        yield from (slot for slot in free if slot.name not in failed)
        if not self.is_adaptive:
            yield from (slot for slot in free if slot.name in failed)

    def scale(self, n: int = 0, memory: int | str | None = None, cores: int | None = None) -> Any:
        """Run this many workers. Leaving ones hand their results to the others first."""
        like = self._slots[0]
        if memory is not None:
            if like.memory_limit is None:
                raise OptionError("scale(memory=...) needs workers with a memory_limit")
            n = max(n, math.ceil(parse_bytes(memory) / like.memory_limit))
        if cores is not None:
            n = max(n, math.ceil(cores / like.nthreads))
        n = self._make_room_for(n)
        if not self.is_adaptive:
            self.failures.clear()
            if self.loop is not None and self.status == Status.running:
                self.loop.add_callback(monitor.forget_missing, self.scheduler, self._launcher.id)
        # A worker that the scheduler has just retired still has its nanny for a moment.
        self._wanted_back = {
            name: nanny.last_address
            for name, nanny in list(self.workers.items())
            if not self._is_serving(nanny)
        }
        return super().scale(min(n, len(self.worker_spec) + len(list(self._free_slots()))))  # type: ignore[no-untyped-call]

    scale_up = scale

    def _is_serving(self, nanny: RigNanny) -> bool:
        known = self.scheduler.workers.get(nanny.last_address)
        return known is not None and is_serving(known)

    def _make_room_for(self, wanted: object) -> int:
        if not isinstance(wanted, numbers.Integral) or wanted < 0:
            raise OptionError(f"cannot scale to {wanted!r} workers; give a whole number, 0 or more")
        n = int(wanted)
        if n and self._launcher.is_closed:
            raise LaunchError("cannot scale a cluster that is closed; start a new one")
        if n > len(self._slots) and not self._is_cpu_only:
            raise OptionError(
                f"cannot scale to {n}: this cluster has room for "
                f"{counted(len(self._slots), 'worker')}; start it with workers_per_gpu or "
                "cpu_workers to have more"
            )
        if n > MAX_WORKERS:
            raise OptionError(f"cannot scale to {n}: a host takes at most {MAX_WORKERS} workers")
        promised = n * (self._slots[0].memory_limit or 0)
        if (
            n > len(self.rig_plan)
            and promised > self.machine.usable_memory
            and not self.is_adaptive
        ):
            warn(
                f"{n} workers have memory limits that add up to {format_bytes(promised)}, more "
                "than this host has; start with n_workers at the largest size, or set memory_limit"
            )
        while len(self._slots) < n:
            self._slots.append(another_like(self._slots[0], len(self._slots)))
        return n

    def new_worker_spec(self) -> dict[Name, dict[str, Any]]:
        slot = next(self._free_slots())
        return {slot.name: _spec(slot)}

    def adapt(self, *args: Any, **kwargs: Any) -> Adaptive:
        """As for any cluster, but by default never beyond what this host has room for."""
        kwargs = {key: value for key, value in kwargs.items() if value is not None}
        room = len(self._slots)
        if self._is_cpu_only:
            fitting = max(room, self.machine.cores // self._slots[0].nthreads)
            has_maximum = any(key.startswith("maximum") for key in kwargs)
            room = MAX_WORKERS if has_maximum else max(fitting, kwargs.get("minimum", 0))
        if kwargs.get("minimum", 0) > room:
            self._make_room_for(kwargs["minimum"])
        kwargs["maximum"] = min(room, kwargs.get("maximum", room))
        return super().adapt(*args, **kwargs)

    def _raise_if_failed(self, wanted: int) -> None:
        if self.failures and len(self.worker_spec) < wanted:
            raise next(reversed(self.failures.values()))
        if self._launcher.is_closed:
            raise LaunchError("the cluster was closed while waiting for workers")

    def before_start(self) -> None:
        if self.status == Status.created:
            self._launcher.warm_up(self.slots or self._slots[:1])

    async def after_start(self) -> None:
        await missing_resources.announce_slots(self.scheduler_comm, self._slots)

    async def before_close(self) -> None:
        await self._launcher.close(reason="cluster-close")

    async def reconcile(self) -> None:
        wanted = dict(self.worker_spec)
        if self._launcher.is_closed:
            self.workers.clear()
            return
        if leaving := [self.workers.pop(name) for name in self.workers.keys() - wanted.keys()]:
            await self._launcher.retirements.leave(leaving, "scale-down", finish_tasks=False)
        missing = [slot for slot in self.slots if slot.name not in self.workers]
        if self._has_launched:
            # Not awaited, so that a slow start holds up no later scaling.
            for slot in missing:
                self._add_worker(slot)
            return
        self._has_launched = True
        try:
            await self._launcher.start([self._make_nanny(slot) for slot in missing])
        except BaseException:
            await self._launcher.close(0)
            raise

    def _make_nanny(self, slot: Slot) -> RigNanny:
        if self._launcher.is_closed:
            raise LaunchError("the cluster is closed")
        address = self.scheduler.contact_address or self.scheduler.address
        nanny = self.workers[slot.name] = self._launcher.make_nanny(slot, address)
        self._launcher.background.start(self._free_slot_after(nanny))
        return nanny

    def _add_worker(self, slot: Slot) -> None:
        """After the launch, one worker's failure leaves the others running."""

        async def start(nanny: RigNanny) -> None:
            try:
                await self._launcher.start_one(nanny)
            except RigError as error:
                if not nanny.is_dismissed:
                    give_up(error)

        def give_up(error: RigError) -> None:
            self.worker_spec.pop(slot.name, None)
            if not self._launcher.is_closed:
                self.failures[slot.name] = error
                facts = identity.slot_facts(slot, self._launcher.id, restarts=0)
                self._launcher.report(
                    "worker-given-up", str(error), logging.ERROR, worker=slot.name, slot=facts
                )

        try:
            self._launcher.background.start(start(self._make_nanny(slot)))
        except RigError as error:
            give_up(error)

    async def _free_slot_after(self, nanny: RigNanny) -> None:
        """Once a worker has been retired or given up, `scale` can fill its slot again."""
        await nanny.finished()  # type: ignore[no-untyped-call]
        name = nanny.slot.name
        if self.workers.get(name) is not nanny:
            return
        del self.workers[name]
        if nanny.failure is not None:
            self.failures[name] = nanny.failure
        elif self._wanted_back.pop(name, "") == nanny.last_address:
            self.reconcile_soon()
            return
        self.worker_spec.pop(name, None)


def _spec(slot: Slot) -> dict[str, Any]:
    """SpecCluster reads the threads and memory, to adapt by cores or by memory."""
    options = {"slot": slot, "nthreads": slot.nthreads, "memory_limit": slot.memory_limit or 1}
    return {"cls": RigNanny, "options": options}
