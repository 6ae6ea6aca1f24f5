"""A TLS handshake that fails after its listener has stopped.

Dask's warning about the failure asks the listener for its address, which then raises. It happens
when two ends close together, as a handover store and a scheduler do while a cluster shrinks.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from distributed.comm.tcp import TLSListener

from dask_rig._upstream import patches


def ignore_late_handshakes() -> None:
    def wrap(usual: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def prepare_stream(listener: TLSListener, stream: Any, address: str) -> Any:
            try:
                return await usual(listener, stream, address)
            except ValueError:
                if listener.tcp_server is not None:
                    raise
                return None

        return prepare_stream

    patches.apply(patches.LATE_HANDSHAKES, TLSListener, _prepare_stream=wrap)
