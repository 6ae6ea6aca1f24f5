"""Sending a new VM its bundle, over TLS. `host.receive_bundle` is the other end.

Many can read a VM's user data, so the key that is there lets its holder receive and nothing else.
"""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import NamedTuple, Self

from distributed import Security

from dask_rig.cloud.host import LENGTH_BYTES, RECEIPT
from dask_rig.network import certificates

_CONNECT_SECONDS, _SEND_SECONDS = 15.0, 120.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0


class DeliveryKeys(NamedTuple):
    #: Arguments for a Security.
    sender: dict[str, str]
    #: By the name that `host` looks for.
    receiver_files: dict[str, str]

    @classmethod
    def issue(cls) -> Self:
        """Each end has its own authority, so that a receiver cannot pass for a sender."""
        sender, receiver = certificates.issue(["client"]), certificates.issue(["worker"])
        files = {
            "sender-authority.pem": sender["tls_ca_file"],
            "receiver.pem": receiver["tls_worker_cert"] + receiver["tls_worker_key"],
        }
        return cls({**sender, "tls_ca_file": receiver["tls_ca_file"]}, files)


class Sender:
    def __init__(self, keys: Mapping[str, str], bundle: bytes) -> None:
        self._context = Security(**keys).get_connection_args("client")["ssl_context"]
        self._message = len(bundle).to_bytes(LENGTH_BYTES, "big") + bundle

    async def send(self, host: str, port: int) -> None:
        """Tries until the VM has booted and has it. The caller sets the time limit."""
        pause = _FIRST_PAUSE
        while True:
            with contextlib.suppress(OSError, EOFError):
                return await self._send_once(host, port)
            await asyncio.sleep(pause)
            pause = min(_LONGEST_PAUSE, pause * 2)

    async def _send_once(self, host: str, port: int) -> None:
        async with asyncio.timeout(_CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(host, port, ssl=self._context)
        try:
            async with asyncio.timeout(_SEND_SECONDS):
                writer.write(self._message)
                await reader.readexactly(len(RECEIPT))
        finally:
            writer.transport.abort()
