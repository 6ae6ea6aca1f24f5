"""Standing between distributed's TCP and TLS connections and their messages."""

from collections.abc import Awaitable, Callable
from typing import Any

from distributed import Worker
from distributed.comm.tcp import TCP
from distributed.comm.utils import from_frames, to_frames

from dask_rig._upstream import patches

#: Dask's own.
write: Callable[..., Awaitable[int]] = TCP.write
read: Callable[..., Awaitable[Any]] = TCP.read

REQUESTS_WITH_DATA = "update_data", "scatter", "shuffle_receive"
_NO_SHARDS = 2**62


def intercept(
    greeting: Callable[[], dict[str, Any]], writer: Callable[..., Any], reader: Callable[..., Any]
) -> None:
    """A peer finds the greeting in its `remote_info`, and ignores what it does not know."""
    patches.apply(
        patches.SAME_HOST_MESSAGES,
        TCP,
        handshake_info=lambda usual: lambda comm: {**usual(comm), **greeting()},
        write=lambda _: writer,
        read=lambda _: reader,
    )


def forget_sent_messages(stream: Any) -> None:
    """Dask keeps a stream's last thousand for debugging, with all the tasks that were in them."""
    if stream is not None:
        stream.recent_message_log.clear()


def has_workers() -> bool:
    return bool(Worker._instances)


def is_awaited_data(message: Any) -> bool:
    """Whether it has data, and is a request or a reply: its writer is not also reading."""
    if type(message) is not dict or "data" not in message:
        return False
    return message.get("op") in REQUESTS_WITH_DATA or message.keys() == {"status", "data"}


async def frames_of(
    comm: Any, message: Any, serializers: Any = None, on_error: str = "message"
) -> list[Any]:
    """As the connection would write them, but whole and not compressed."""
    context = {"sender": comm.local_info, "recipient": comm.remote_info, **comm.handshake_options}
    frames: list[Any] = await to_frames(
        message,
        allow_offload=comm.allow_offload,
        serializers=serializers,
        on_error=on_error,
        context={**context, "compression": None},
        frame_split_size=_NO_SHARDS,
    )
    return frames


async def message_from(comm: Any, frames: list[memoryview], deserializers: Any) -> Any:
    return await from_frames(frames, comm.deserialize, deserializers, comm.allow_offload)
