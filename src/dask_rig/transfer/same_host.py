"""Large messages between two processes of one host, read straight from the sender's memory.

The connection carries only an offer that says where the frames lie, and the answer. This is
below Dask's requests, so it serves fetches, shuffles, scatters and gathers alike. If the
kernel refuses, the message goes over the connection, and so do that pair's later ones.
"""

import asyncio
import contextlib
import errno
import logging
import os
from collections.abc import Sequence
from typing import Any

from distributed.utils import ensure_memoryview

from dask_rig._upstream import connections as upstream
from dask_rig._upstream.distributed import host_array, safe_sizeof
from dask_rig.store.adapters.base import address_of
from dask_rig.transfer import broadcasts, peer_memory, segments, traffic

logger = logging.getLogger("dask_rig")

# Below this, the answer's round trip costs more than the socket's copies.
_LEAST_BYTES = 2**20
# A copy of less would not hold the event loop up for longer than a thread's start.
_IN_A_THREAD_BYTES = 8 * 2**20
# The number is the version of the offer's format.
_GREETING, _OFFER = "dask-rig-neighbour-1", "dask-rig-offer"

#: Processes that could not read this one, by the name that each gave itself.
_unable: set[str] = set()
_names: dict[int, str] = {}
#: By their offer's token, frames that a reader in this very process may take as they are.
_uncopied: dict[bytes, list[memoryview]] = {}


def install() -> None:
    """For the connections that this process makes from now on."""
    if peer_memory.neighbourhood() is not None:
        upstream.intercept(_greeting, _write, _read)


def only_count() -> None:
    """In place of `install`. With no greeting it gets no offers, but `status` has its bytes."""
    upstream.intercept(dict, upstream.write, _read)


def _is_same_host(comm: Any) -> bool:
    ours, theirs = comm.local_info.get(_GREETING), comm.remote_info.get(_GREETING)
    return bool(ours and theirs and ours[0] == theirs[0] and theirs[2] not in _unable)


def _greeting() -> dict[str, Any]:
    name = _names.setdefault(pid := os.getpid(), os.urandom(8).hex())
    return {_GREETING: (peer_memory.neighbourhood(), pid, name)}


async def _write(comm: Any, message: Any, *how: Any, **details: Any) -> int:
    if _is_same_host(comm) and _data_size(message) >= _LEAST_BYTES:
        frames = list(
            map(ensure_memoryview, await upstream.frames_of(comm, message, *how, **details))
        )
        # Only a worker's values are asked for by key.
        keys = message["data"] if "op" not in message and upstream.has_workers() else ()
        peer = comm.remote_info[_GREETING][2]
        regions = await broadcasts.regions_for(frames, keys if type(keys) is dict else (), peer)
        if await _offer(comm, frames, regions):
            return sum(frame.nbytes for frame in frames)
    return await upstream.write(comm, message, *how, **details)


def _data_size(message: Any) -> int:
    return int(safe_sizeof(message["data"])) if upstream.is_awaited_data(message) else 0


async def _offer(comm: Any, frames: list[memoryview], regions: dict[int, segments.Region]) -> bool:
    """The peer reads the token last. If it is still there, so were the frames."""
    token = bytearray(name := os.urandom(16))
    # Then it is between a client and a scheduler, which only passes data on.
    if comm.remote_info[_GREETING][1] == os.getpid() and not upstream.has_workers():
        _uncopied[name] = frames
    offer = {
        "token": name,
        "addresses": [address_of(frame) for frame in (*frames, memoryview(token))],
        "sizes": [frame.nbytes for frame in frames],
        "places": [tuple(regions[n].place) if n in regions else None for n in range(len(frames))],
    }
    try:
        await upstream.write(comm, {_OFFER: offer})
        refusal = await upstream.read(comm)
    finally:
        token[:] = bytes(len(token))
        _uncopied.pop(name, None)
    if refusal:
        logger.info("data for a process of this host goes over the network: %s", refusal)
        _unable.add(comm.remote_info[_GREETING][2])
    return not refusal


async def _read(comm: Any, deserializers: Any = None) -> Any:
    message = await upstream.read(comm, deserializers)
    if type(message) is not dict:
        return message
    if (offer := message.get(_OFFER)) is None:
        traffic.received["network"] += _data_size(message)
        return message
    pid = comm.remote_info[_GREETING][1]
    try:
        try:
            if frames := _uncopied.get(offer["token"], []):
                mapped = 0
            elif sum(offer["sizes"]) < _IN_A_THREAD_BYTES:
                frames, mapped = _take(pid, **offer)
            else:
                frames, mapped = await asyncio.to_thread(_take, pid, **offer)
        except OSError as error:
            # If the sender has died, the connection says so, and Dask asks elsewhere.
            await upstream.write(comm, str(error))
            return await _read(comm, deserializers)
        await upstream.write(comm, "")
    except BaseException:
        comm.abort()
        raise
    traffic.received.update(same_host=sum(offer["sizes"]) - mapped, shared_memory=mapped)
    return await upstream.message_from(comm, frames, deserializers)


def _take(
    pid: int, token: bytes, addresses: Sequence[int], sizes: Sequence[int], places: Sequence[Any]
) -> tuple[list[memoryview], int]:
    """The frames, and how many of their bytes were mapped rather than copied."""
    opened: dict[int, segments.Segment] = {}
    mapped: dict[int, memoryview] = {}
    for number, place in [(n, segments.Place(*at)) for n, at in enumerate(places) if at]:
        with contextlib.suppress(OSError):
            if place.inode not in opened:
                opened[place.inode] = segments.Segment.of_peer(pid, place)
            mapped[number] = opened[place.inode].map(place.offset, sizes[number])
    copied = {n: host_array(size) for n, size in enumerate([*sizes, len(token)]) if n not in mapped}
    peer_memory.read(pid, [addresses[number] for number in copied], list(copied.values()))
    if copied.pop(len(sizes)) != token:
        raise OSError(errno.ESTALE, "the sender has withdrawn its message")
    frames = copied | mapped
    return [frames[n] for n in range(len(sizes))], sum(view.nbytes for view in mapped.values())
