"""All the workers of one host, for a scheduler that runs elsewhere."""

import asyncio
import contextlib
import dataclasses
import functools
import secrets
from collections.abc import Callable, Coroutine, Generator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

from dask_rig._upstream import spec_command
from dask_rig.deploy import device_conflicts
from dask_rig.deploy.preparation import prepare
from dask_rig.deploy.transports import Transports
from dask_rig.errors import LaunchError, OptionError, RigError
from dask_rig.launch import nanny_preloads, prestart
from dask_rig.launch.reports import report_failure
from dask_rig.machine import Machine
from dask_rig.options import Options
from dask_rig.options.signatures import shows_options

# distributed is imported late, so that the template can import it at the same time.
if TYPE_CHECKING:
    from distributed.utils import LoopRunner

    from dask_rig.launch.launcher import Launcher
    from dask_rig.launch.nanny import RigNanny
    from dask_rig.options import keywords


@shows_options()
class RigWorker:
    """One worker per GPU, or CPU workers if there are no GPUs.

    `scheduler` is an address or a cluster object.
    Made inside a running event loop, it starts when awaited and its
    methods return awaitables. Made anywhere else, entered with `with`, or given
    `asynchronous=False`, it starts at once and its methods block.
    """

    _defaults: ClassVar[Mapping[str, Any]] = {}
    #: What to plan for, if not what this process finds.
    _granted: Machine | None = None
    #: Whether to tell the scheduler why the workers could not start.
    _reports_failure: ClassVar[bool] = True

    def __init__(
        self,
        scheduler: Any = None,
        *,
        asynchronous: bool | None = None,
        **options: "Unpack[keywords.Host]",
    ) -> None:
        self.nannies: list[RigNanny] = []
        self._was_abandoned = False
        self._runner: LoopRunner | None = None
        self._starting: asyncio.Future[None] | None = None
        self._report_failure = functools.partial(report_failure, scheduler, options)
        try:
            self._prepare(scheduler, dict(options))
        except BaseException as error:
            prestart.discard_spare()
            if self._reports_failure and isinstance(error, RigError):
                self._report_failure(error)
            raise
        if asynchronous is False or (asynchronous is None and not _in_running_loop()):
            self._start_on_own_loop()
        elif _in_running_loop() and self.scheduler_address is not None:
            self._make_nannies(self.scheduler_address)

    def _prepare(self, scheduler: Any, given: dict[str, Any]) -> None:
        address = getattr(scheduler, "scheduler_address", scheduler)
        if address is not scheduler and given.get("security") is None and not given.get("tls_cert"):
            given = {**given, "security": scheduler.security}
        self._given = given
        self._early_preloads = None if address else nanny_preloads.load_early(given)
        self._transports = Transports(given, self._defaults)
        self._plan(self._transports.suited_to(self._transports.scheduler(address)))
        options = self.options
        if options.security is True:
            raise OptionError("security=True makes keys that no scheduler trusts; pass its own")
        if options.multiprocessing_method == "forkserver":
            prestart.start_spare(self.rig_plan[0].env)
        from dask_rig.network import addresses, keys

        for slot in self.rig_plan:
            addresses.refuse_unusable(slot)
        self.security = keys.security_of(options)
        address = addresses.named_scheduler(address, options)
        self.scheduler_address: str | None = address and addresses.full_scheduler_address(
            address, self.security, options
        )
        self._launcher = self._new_launcher()
        device_conflicts.add_workers(self)

    def _new_launcher(self) -> "Launcher":
        from dask_rig.launch.launcher import Launcher

        launcher = Launcher(self.options, self.security, self.slots, self.machine.usable_memory)
        launcher.early_preloads = self._early_preloads
        return launcher

    def _plan(self, changes: Mapping[str, Any]) -> None:
        self.options, self.rig_plan = prepare(
            {**self._given, **changes}, self._defaults, self._check, machine=self._granted
        )
        # Names must differ across hosts, and across launches on one host.
        prefix = f"{self.machine.hostname.partition('.')[0]}-{secrets.token_hex(3)}"
        self.slots = [
            dataclasses.replace(slot, name=f"{prefix}-{slot.name}")
            if slot.options.name is None
            else slot
            for slot in self.rig_plan
        ]

    @property
    def is_closed(self) -> bool:
        return self._launcher.is_closed

    def _check(self, machine: Machine, options: Options) -> None:
        self.machine = machine

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self.slots)} workers for {self.scheduler_address}>"

    def _make_nannies(self, address: str) -> None:
        self.nannies = [self._launcher.make_nanny(slot, address) for slot in self.slots]

    async def _launch(self) -> None:
        from dask_rig.network import addresses

        has_answered = False
        try:
            self._launcher.warm_up(self.slots)
            if self.scheduler_address is None:
                assert self.options.scheduler_file is not None
                address = await addresses.wait_for_scheduler_file(
                    self.options.scheduler_file, self.options
                )
                if self._transports.asked and not self._transports.suited_to(address):
                    self._plan({})
                    self._launcher.options = self.options
                    self._launcher.warm_up(self.slots)
                self.scheduler_address = addresses.full_scheduler_address(
                    address, self.security, self.options
                )
            await addresses.wait_for_scheduler(self.scheduler_address, self.security, self.options)
            has_answered = True
            if not self.nannies:
                self._make_nannies(self.scheduler_address)
            await self._launcher.start(self.nannies)
        except BaseException as error:
            await self._launcher.close(0)
            if self._reports_failure and isinstance(error, RigError) and has_answered:
                await asyncio.to_thread(self._report_failure, error)
            raise

    async def _start(self) -> Self:
        if self._starting is None:
            if self._launcher.is_closed:
                raise LaunchError("these workers were closed; make new ones")
            spec_command.listen_for_sigterm()
            self._starting = asyncio.ensure_future(self._launch())
        try:
            await self._starting
        except asyncio.CancelledError:
            if self._was_abandoned:
                raise LaunchError("the workers were closed before they had started") from None
            raise
        return self

    async def _abandon_start(self) -> None:
        if self._starting is not None and not self._starting.done():
            self._was_abandoned = True
            self._starting.cancel()
            await asyncio.wait([self._starting])

    async def _finished(self) -> None:
        if self._starting is not None:
            await asyncio.wait([self._starting])
        await asyncio.gather(*(nanny.finished() for nanny in self.nannies))  # type: ignore[no-untyped-call]
        await self._launcher.close()
        if failures := [nanny.failure for nanny in self.nannies if nanny.failure]:
            raise failures[-1]

    async def _drain(self) -> None:
        await self._abandon_start()
        await self._launcher.retirements.leave(self.nannies, "drain", finish_tasks=True)
        await self._launcher.close()

    async def _close(self, timeout: float) -> None:
        if timeout and spec_command.was_terminated() and not self.is_closed:
            await self._drain()
        await self._abandon_start()
        await self._launcher.close(timeout)

    def finished(self) -> Any:
        """Wait until every worker has ended. Raises the last error, if one was given up."""
        return self._call(self._finished)

    def drain(self) -> Any:
        """Hand results to the cluster's other workers, within `drain_timeout`, then close."""
        return self._call(self._drain)

    def close(self, timeout: float = 5) -> Any:
        """Stop the workers and all that they started. After `timeout` they are killed."""
        return self._call(self._close, timeout)

    def __await__(self) -> Generator[Any, None, Self]:
        if self._runner is None:
            yield from self._start().__await__()
        return self

    async def __aenter__(self) -> Self:
        return await self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        if self._runner is None:
            if self._starting is not None:
                raise TypeError("these workers run on your event loop; use `async with`")
            # A notebook has a running loop, but `with` asks for blocking behaviour.
            self.nannies, self._launcher = [], self._new_launcher()
            self._start_on_own_loop()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _start_on_own_loop(self) -> None:
        from distributed.utils import LoopRunner

        self._runner = LoopRunner()
        self._runner.start()
        try:
            self._call(self._start)
        except BaseException:
            with contextlib.suppress(Exception):
                self.close(0)
            raise

    def _call(self, method: Callable[..., Coroutine[Any, Any, Any]], *args: Any) -> Any:
        from distributed.utils import NoOpAwaitable

        if self._runner is None:
            return method(*args)
        if self._runner.is_started():
            try:
                self._runner.run_sync(method, *args)
            finally:
                if self._launcher.has_finished:
                    self._runner.stop()
        return NoOpAwaitable()


def _in_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
