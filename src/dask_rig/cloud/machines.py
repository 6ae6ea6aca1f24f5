"""VMs as groups of workers, and the scheduler's VM."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from dask.utils import format_time
from distributed.comm.addressing import unparse_host_port
from distributed.deploy.spec import ProcessInterface

from dask_rig.cloud.host import FAILED
from dask_rig.cloud.provider import Addresses, Order, Provider, UnavailableError
from dask_rig.errors import LaunchError
from dask_rig.scaling.backend import Backend, GroupStatus, tail

logger = logging.getLogger("dask_rig")

_CONSOLE_SECONDS, _SURVEY_SECONDS, _DIAL_SECONDS = 25.0, 5.0, 5.0
_DESTROY_ATTEMPTS = 3
# Making or ending a VM takes a thread for a minute or so, and must not hold up questions.
_operations = ThreadPoolExecutor(64, "dask-rig-cloud")


def destroy(provider: Provider, name: str, place: str | None = None) -> None:
    for attempt in range(1, _DESTROY_ATTEMPTS + 1):
        try:
            return provider.destroy(name, place)
        except Exception as error:
            if attempt == _DESTROY_ATTEMPTS:
                raise LaunchError(f"the VM {name} could not be terminated: {error}") from error
        time.sleep(2**attempt)


class Vm:
    """The first of some orders that the provider can fill."""

    def __init__(self, provider: Provider, orders: Iterable[Order]) -> None:
        self._provider, self._orders = provider, list(orders)
        #: The one that is being tried, or was filled.
        self.order = self._orders[0]
        self._creating: asyncio.Future[Addresses] | None = None

    @property
    def name(self) -> str:
        return self.order.name

    def __repr__(self) -> str:
        return f"<VM {self.name}: {self.order.type}{', spot' * self.order.is_spot}>"

    def __await__(self) -> Generator[Any, None, Self]:
        """SpecCluster awaits each of its `workers`, which here have been made already."""
        return asyncio.sleep(0, self).__await__()

    async def create(self, is_wanted: Callable[[], bool]) -> Addresses:
        self._creating = asyncio.wrap_future(_operations.submit(self._create, is_wanted))
        return await asyncio.shield(self._creating)

    def _create(self, is_wanted: Callable[[], bool]) -> Addresses:
        refusals = []
        for order in self._orders:
            if not is_wanted():
                break
            self.order = order
            try:
                return self._provider.create(order)
            except UnavailableError as error:
                refusals.append(f"{'spot ' * order.is_spot}{order.type}: {error}")
                destroy(self._provider, order.name)
        raise UnavailableError("; ".join(refusals))

    async def destroy(self) -> None:
        if self._creating is not None:
            # Or the provider might make it after it had been told to end it.
            await asyncio.wait([self._creating])
            await asyncio.wrap_future(_operations.submit(destroy, self._provider, self.name))

    async def console(self) -> str:
        with contextlib.suppress(Exception):  # It may have none yet, or none that we may read.
            reading = asyncio.to_thread(self._provider.console, self.name)
            return await asyncio.wait_for(reading, _CONSOLE_SECONDS)
        return ""

    async def failure(self) -> str | None:
        """One that has failed stays up for a while, so that its console can be read."""
        _, has_failed, rest = (await self.console()).partition(FAILED)
        return rest.partition("\n")[0].strip(": \r") if has_failed else None


class Machines(Backend):
    def __init__(self, make_vm: Callable[[str], Vm], provider: Callable[[], Provider]) -> None:
        super().__init__()
        #: Why each VM that could not be had was refused, until someone clears it.
        self.refusals: list[str] = []
        self._make_vm, self._provider = make_vm, provider
        self._vms: dict[str, Vm] = {}
        self._ended: dict[str, GroupStatus] = {}
        #: In the order in which their consoles will be looked at.
        self._booting: list[str] = []

    async def start(self, name: str, is_wanted: Callable[[], bool]) -> None:
        vm = self._vms[name] = self._make_vm(name)
        try:
            await vm.create(is_wanted)
            self._booting.append(name)
        except UnavailableError as error:
            # As for one that is taken back: it is no fault, and a later one may be had.
            self._ended[name] = GroupStatus(
                "ended", f"none to be had: {error}", was_taken_away=True
            )
            self.refusals = [*self.refusals[-999:], str(error)]
        self.accepted[name] = vm

    def note_ready(self, name: str) -> None:
        self._booting = [other for other in self._booting if other != name]

    async def stop(self, names: Collection[str]) -> None:
        async def end(name: str) -> None:
            self.note_ready(name)
            await self._vms[name].destroy()
            self._vms.pop(name, None)
            self._ended.pop(name, None)

        endings = (end(name) for name in names if name in self._vms)
        if errors := list(filter(None, await asyncio.gather(*endings, return_exceptions=True))):
            raise LaunchError("; ".join([*map(str, errors), "`dask-rig cloud list` shows them"]))

    async def survey(self, names: Collection[str]) -> Mapping[str, GroupStatus]:
        vms = {n: self._vms[n] for n in names if n in self._vms and n not in self._ended}
        found = await asyncio.to_thread(self._provider().survey, [vm.name for vm in vms.values()])
        # One at a time, since providers limit how often they are asked.
        if self._booting and (name := self._booting[0]) in vms:
            self._booting = [*self._booting[1:], name]
            if (failure := await vms[name].failure()) and name in self._vms:
                self._ended[name] = GroupStatus("ended", failure)
        statuses = {
            # One that fails says so first, on its console.
            name: seen._replace(was_taken_away=vm.order.is_spot and seen.state == "ended")
            for name, vm in vms.items()
            if (seen := found.get(vm.name))
        }
        return {**statuses, **self._ended}

    async def explain(self, name: str) -> str:
        return tail("its console", await self._vms[name].console()) if name in self.accepted else ""

    def label(self, name: str) -> str:
        return f"the VM {self._vms[name].name}" if name in self._vms else "a VM"


class SchedulerVm(ProcessInterface):
    def __init__(self, provider: Provider, vm: Vm, settings: Mapping[str, Any], patience: float):
        super().__init__()  # type: ignore[no-untyped-call]
        self.name = vm.name
        self._provider, self._vm, self._settings, self._patience = provider, vm, settings, patience
        self._destroying: asyncio.Future[None] | None = None

    async def start(self) -> None:
        try:
            private, public = await self._vm.create(lambda: self._destroying is None)
        except Exception as error:
            raise LaunchError(f"the scheduler's VM could not be created: {error}") from error
        scheme, port = self._settings["protocol"].removesuffix("://"), self._settings["port"]
        self.address = f"{scheme}://{unparse_host_port(private, port)}"
        self.external_address = public and f"{scheme}://{unparse_host_port(public, port)}"
        if trouble := await self._wait_for_port(public or private, port):
            console = tail("its console", await self._vm.console())
            raise LaunchError(f"the scheduler's VM {self.name} {trouble}\n{console}".rstrip())
        await super().start()  # type: ignore[no-untyped-call]

    async def _wait_for_port(self, host: str, port: int) -> str | None:
        started = surveyed = time.monotonic()
        while time.monotonic() - started < self._patience and self._destroying is None:
            with contextlib.suppress(OSError):
                connecting = asyncio.open_connection(host, port)
                (await asyncio.wait_for(connecting, _DIAL_SECONDS))[1].close()
                return None
            if time.monotonic() - surveyed > _SURVEY_SECONDS:
                if ending := await self._ending():
                    return f"has ended ({ending})"
                surveyed = time.monotonic()
            await asyncio.sleep(0.2)
        return (
            f"did not answer at {self.external_address or self.address} within "
            f"{format_time(self._patience)} (join_timeout); check that its firewall lets this "
            "host in"
        )

    async def _ending(self) -> str | None:
        with contextlib.suppress(Exception):
            seen = (await asyncio.to_thread(self._provider.survey, [self.name]))[self.name]
            if seen.state == "ended":
                return seen.note
        return await self._vm.failure()

    async def close(self) -> None:
        await super().close()  # type: ignore[no-untyped-call]
        self._destroying = self._destroying or asyncio.ensure_future(self._destroy())
        await asyncio.shield(self._destroying)

    async def _destroy(self) -> None:
        try:
            await self._vm.destroy()
        except LaunchError as error:  # Raised, it would cut short the ending of the workers' VMs.
            logger.error("%s; end it with `dask-rig cloud terminate`", error)
