"""Connecting to a host, directly or through jump hosts."""

import asyncio
from collections.abc import Sequence

import asyncssh

from dask_rig.errors import LaunchError
from dask_rig.ssh.hosts import Host

_DEFAULT_OPTIONS = {"connect_timeout": 30, "keepalive_interval": 15, "keepalive_count_max": 4}


class Connector:
    """All hosts share one connection to each jump host, which may limit how many it takes."""

    def __init__(self, jump_hosts: Sequence[Host]) -> None:
        self._jump_hosts = jump_hosts
        self._jumps: list[asyncssh.SSHClientConnection] = []
        self._jumping = asyncio.Lock()

    async def connect(self, host: Host) -> asyncssh.SSHClientConnection:
        async with self._jumping:
            if any(jump.is_closed() for jump in self._jumps):
                self.close()
            for jump_host in self._jump_hosts[len(self._jumps) :]:
                self._jumps.append(await self._through_jumps(jump_host))
        return await self._through_jumps(host)

    async def _through_jumps(self, host: Host) -> asyncssh.SSHClientConnection:
        tunnel = {"tunnel": self._jumps[-1]} if self._jumps else {}
        try:
            options = {**_DEFAULT_OPTIONS, **tunnel, **host.connect_options}
            return await asyncssh.connect(host.name, **options)
        except (OSError, asyncssh.Error, TypeError, ValueError) as error:
            raise LaunchError(
                f"SSH to {host.label} failed: {str(error) or 'it did not answer'}; check that "
                "`ssh` reaches it without asking anything, or give connect_options"
            ) from error

    def close(self) -> None:
        while self._jumps:
            self._jumps.pop().close()
