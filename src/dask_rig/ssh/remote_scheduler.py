"""The scheduler on the first host, and how this program reaches it."""

import asyncio
import contextlib
import json
from collections.abc import Mapping
from typing import Any

from dask.utils import format_time
from distributed import Security
from distributed.comm.addressing import get_address_host_port, unparse_host_port

from dask_rig.deploy.scheduler import LOOPBACK
from dask_rig.errors import LaunchError
from dask_rig.network.addresses import reach_scheduler
from dask_rig.process import ssh_session
from dask_rig.ssh.connections import Connector
from dask_rig.ssh.hosts import Host
from dask_rig.ssh.session import Session

_START_SECONDS, _DIAL_SECONDS, _FORWARD_SECONDS = 300.0, 3.0, 20.0


class RemoteScheduler(Session):
    #: Where its dashboard is on this host's loopback.
    forwarded_port: int | None = None

    def __init__(
        self,
        connector: Connector,
        host: Host,
        settings: Mapping[str, Any],
        security: Security,
        tunnel: bool | None,
    ) -> None:
        """With `tunnel` None, there is one if the scheduler's port cannot be reached."""
        super().__init__(connector, host, settings)
        self._security, self._tunnel = security, tunnel
        self._answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def _on_line(self, line: str) -> None:
        _, is_answer, answer = line.partition(ssh_session.ANSWER)
        if is_answer and not self._answer.done():
            self._answer.set_result(answer)
        else:
            super()._on_line(line)

    async def start(self) -> None:
        await super().start()
        either: list[asyncio.Future[Any]] = [self._answer, self._tasks[0]]
        await asyncio.wait(either, timeout=_START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not self._answer.done():
            how = self.ending or f"no word after {format_time(_START_SECONDS)}"
            text = f"the scheduler on {self.host.label} did not start ({how})\n{self.explain()}"
            raise LaunchError(text.rstrip())
        self.echo()
        answer = json.loads(self._answer.result())
        self.address = answer["address"]
        self.external_address = await self._address_from_here(answer)
        if answer["private_dashboard"]:
            with contextlib.suppress(OSError):
                self.forwarded_port = await self._forward(LOOPBACK, answer["private_dashboard"])

    async def _address_from_here(self, answer: Mapping[str, Any]) -> str:
        scheme = answer["address"].partition("://")[0]
        host, port = get_address_host_port(answer["address"])
        # There is none through a jump host, and then its address means nothing here.
        peer = (self.connection.get_extra_info("peername") or [""])[0]
        # Behind NAT we know it by another address than its own.
        host = peer if peer and answer["is_on_ssh_address"] else host
        direct = f"{scheme}://{unparse_host_port(host, port)}"
        if self._tunnel is False or scheme.startswith("ucx"):
            return direct
        if not self._tunnel and peer and await self._answers(direct, _DIAL_SECONDS):
            return direct
        inside = get_address_host_port(answer.get("listening", self.address))
        tunnelled = f"{scheme}://{LOOPBACK}:{await self._forward(*inside)}"
        if not await self._answers(tunnelled, _FORWARD_SECONDS):
            raise LaunchError(
                f"the scheduler on {self.host.label} did not answer through SSH; allow forwarding "
                "in that host's sshd, or open the scheduler's port and give tunnel=False"
            )
        return tunnelled

    async def _answers(self, address: str, seconds: float) -> bool:
        with contextlib.suppress(LaunchError):
            arguments = self._security.get_connection_args("client")
            await (await reach_scheduler(address, arguments, seconds, "")).close()
            return True
        return False

    async def _forward(self, host: str, port: int) -> int:
        return int((await self.connection.forward_local_port(LOOPBACK, 0, host, port)).get_port())
