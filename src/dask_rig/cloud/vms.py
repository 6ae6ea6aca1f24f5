"""VMs as groups of workers, and the scheduler's VM."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dask.utils import format_time
from distributed.comm.addressing import unparse_host_port
from distributed.deploy.spec import ProcessInterface

from dask_rig.cloud.delivery import Sender
from dask_rig.cloud.host import FAILED
from dask_rig.cloud.provider import Addresses, Provider, UnavailableError, VmSpec
from dask_rig.errors import LaunchError
from dask_rig.scaling.backend import Backend, GroupStatus, tail

logger = logging.getLogger("dask_rig")

_CONSOLE_SECONDS, _SURVEY_SECONDS, _DIAL_SECONDS = 25.0, 5.0, 5.0
_DESTROY_ATTEMPTS = 3
# Making or ending a VM takes a thread for a minute or so, and must not hold up questions.
_operations = ThreadPoolExecutor(64, "dask-rig-cloud")


def destroy(provider: Provider[Any], name: str, place: str | None = None) -> None:
    for attempt in range(1, _DESTROY_ATTEMPTS + 1):
        try:
            return provider.destroy(name, place)
        except Exception as error:
            if attempt == _DESTROY_ATTEMPTS:
                raise LaunchError(f"the VM {name} could not be terminated: {error}") from error
        time.sleep(2**attempt)


async def warn_of_stopped(provider: Provider[Any]) -> None:
    """They are never deleted unasked, since someone may have stopped one to keep its disk."""
    with contextlib.suppress(Exception):
        if clusters := await asyncio.to_thread(provider.clusters_with_stopped_vms):
            logger.warning(
                "earlier clusters have left stopped VMs, whose disks are charged for (%s); delete "
                "those that are yours with `dask-rig cloud terminate`",
                ", ".join(sorted(clusters)),
            )


class Vm:
    """The first of some specs that the provider can fill."""

    def __init__(self, provider: Provider[Any], specs: Iterable[VmSpec[Any]]) -> None:
        self._provider, self._specs = provider, list(specs)
        #: The one that is being tried, or was filled.
        self.spec = self._specs[0]
        self._creating: asyncio.Future[Addresses] | None = None

    @property
    def name(self) -> str:
        return self.spec.name

    def __repr__(self) -> str:
        return f"<VM {self.name}: {self.spec.type}{', spot' * self.spec.is_spot}>"

    async def create(self, is_wanted: Callable[[], bool]) -> Addresses:
        self._creating = asyncio.wrap_future(_operations.submit(self._create, is_wanted))
        return await asyncio.shield(self._creating)

    def _create(self, is_wanted: Callable[[], bool]) -> Addresses:
        refusals = []
        for spec in self._specs:
            if not is_wanted():
                break
            self.spec = spec
            try:
                return self._provider.create(spec)
            except UnavailableError as error:
                refusals.append(f"{'spot ' * spec.is_spot}{spec.type}: {error}")
                destroy(self._provider, spec.name)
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


class VmBackend(Backend):
    def __init__(
        self,
        provider: Provider[Any],
        make_vm: Callable[[str], Vm],
        send_bundle: Callable[[str, int], Awaitable[None]],
    ) -> None:
        super().__init__()
        #: Why each VM that could not be had was refused, until someone clears it.
        self.refusals: list[str] = []
        self._provider, self._make_vm, self._send_bundle = provider, make_vm, send_bundle
        self._vms: dict[str, Vm] = {}
        self._ended: dict[str, GroupStatus] = {}
        #: In the order in which their consoles will be looked at.
        self._booting: list[str] = []

    async def start(self, name: str, is_wanted: Callable[[], bool]) -> None:
        vm = self._vms[name] = self._make_vm(name)
        try:
            addresses = await vm.create(is_wanted)
            await self._send_bundle(addresses.private, vm.spec.delivery_port)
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
        found = await asyncio.to_thread(self._provider.survey, [vm.name for vm in vms.values()])
        # One at a time, since providers limit how often they are asked.
        if self._booting and (name := self._booting[0]) in vms:
            self._booting = [*self._booting[1:], name]
            if (failure := await vms[name].failure()) and name in self._vms:
                self._ended[name] = GroupStatus("ended", failure)
        statuses = {
            # One that fails says so first, on its console.
            name: seen._replace(was_taken_away=vm.spec.is_spot and seen.state == "ended")
            for name, vm in vms.items()
            if (seen := found.get(vm.name))
        }
        return {**statuses, **self._ended}

    async def explain(self, name: str) -> str:
        return tail("its console", await self._vms[name].console()) if name in self.accepted else ""

    def label(self, name: str) -> str:
        return f"the VM {self._vms[name].name}" if name in self._vms else "a VM"


class SchedulerVm(ProcessInterface):
    def __init__(
        self, provider: Provider[Any], vm: Vm, sender: Sender, protocol: str, join_timeout: float
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.name = vm.name
        self._provider, self._vm, self._sender = provider, vm, sender
        self._scheme, self._join_timeout = protocol.removesuffix("://"), join_timeout
        self._destroying: asyncio.Future[None] | None = None

    async def start(self) -> None:
        try:
            private, public = await self._vm.create(lambda: self._destroying is None)
        except Exception as error:
            raise LaunchError(f"the scheduler's VM could not be created: {error}") from error
        scheme, port = self._scheme, self._vm.spec.delivery_port
        self.address = f"{scheme}://{unparse_host_port(private, port)}"
        self.external_address = public and f"{scheme}://{unparse_host_port(public, port)}"
        if problem := await self._wait_for_scheduler(public or private, port):
            console = tail("its console", await self._vm.console())
            raise LaunchError(f"the scheduler's VM {self.name} {problem}\n{console}".rstrip())
        await super().start()  # type: ignore[no-untyped-call]

    async def _set_up(self, host: str, port: int) -> None:
        await self._sender.send(host, port)
        while True:
            with contextlib.suppress(OSError):
                connecting = asyncio.open_connection(host, port)
                (await asyncio.wait_for(connecting, _DIAL_SECONDS))[1].close()
                return
            await asyncio.sleep(0.2)

    async def _wait_for_scheduler(self, host: str, port: int) -> str | None:
        """Returns what went wrong, if anything."""
        deadline = time.monotonic() + self._join_timeout
        setting_up = asyncio.create_task(self._set_up(host, port))
        try:
            while (left := deadline - time.monotonic()) > 0 and self._destroying is None:
                await asyncio.wait([setting_up], timeout=min(left, _SURVEY_SECONDS))
                if setting_up.done():
                    return setting_up.result()
                if left > _SURVEY_SECONDS and (ending := await self._ending()):
                    return f"has ended ({ending})"
        finally:
            setting_up.cancel()
        return (
            f"did not answer at {self.external_address or self.address} within "
            f"{format_time(self._join_timeout)} (join_timeout); check that its firewall lets this "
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
