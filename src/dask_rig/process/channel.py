"""Records between a process and those that it started, each pickled after its length.

They travel only on socket pairs that the launcher made, which no other process can reach.
"""

import contextlib
import pickle
import socket
import struct
from typing import Any, Self

_LENGTH = struct.Struct("!Q")


class Channel:
    """It blocks, until `on_loop` hands it to an event loop. None is read once the peer has gone."""

    def __init__(self, peer: socket.socket) -> None:
        self._peer = peer
        self._writer: Any = None

    async def on_loop(self) -> Self:
        import asyncio

        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._peer)
        return self

    def fileno(self) -> int:
        return self._peer.fileno()

    def send(self, message: tuple[object, ...]) -> None:
        """Does nothing if the peer has gone: reading is what finds that out."""
        body = pickle.dumps(message)
        if self._writer is None:
            with contextlib.suppress(OSError):
                self._peer.sendall(_LENGTH.pack(len(body)) + body)
        elif not self._writer.is_closing():
            self._writer.write(_LENGTH.pack(len(body)) + body)

    def receive(self) -> Any:
        def exactly(size: int) -> bytearray:
            data = bytearray()
            while len(data) < size:
                if not (chunk := self._peer.recv(size - len(data))):
                    raise EOFError
                data += chunk
            return data

        with contextlib.suppress(EOFError, OSError):
            return pickle.loads(exactly(*_LENGTH.unpack(exactly(_LENGTH.size))))
        return None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            (size,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (EOFError, OSError):
            raise StopAsyncIteration from None

    async def flush(self) -> None:
        self._writer.transport.set_write_buffer_limits(0)
        with contextlib.suppress(OSError):
            await self._writer.drain()

    def close(self) -> None:
        if self._writer is None:
            self._peer.close()
        else:
            self._writer.transport.abort()
