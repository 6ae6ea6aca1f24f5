"""Large buffers that several processes of a host ask for are shared among them.

Making a segment costs more than a copy, so the first to ask just gets a copy. For the second, the
sender copies the buffers into a segment, which that one and all later ones map. The sender's own
value is only ever read, so a segment is compared with it before each use.
"""

import asyncio
import contextlib
import threading
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from dask_rig.store.adapters.base import address_of
from dask_rig.transfer import segments

_LEAST_BYTES, _LEAST_FRAME = 32 * 2**20, 2**20
# A segment that nobody maps any more takes memory for this long.
_REMEMBERED_SECONDS = 10.0


@dataclass
class _Sent:
    first_peer: str
    keys: frozenset[Hashable]
    expiry: asyncio.TimerHandle | None = None
    shared: segments.Region | None = None


#: By address and size, the buffers that were sent lately.
_sent: dict[tuple[int, int], _Sent] = {}
_sharing = threading.Lock()


async def regions_for(
    frames: Sequence[memoryview], keys: Iterable[Hashable], peer: str
) -> dict[int, segments.Region]:
    """By the frame's number, where the peer may map it instead of copying it."""
    regions = {n: at for n, frame in enumerate(frames) if (at := segments.region_of(frame))}
    large = {
        number: frame
        for number, frame in enumerate(frames)
        # Bytes, such as a pickle's, are copied when they are loaded.
        if frame.nbytes >= _LEAST_FRAME and not isinstance(frame.obj, bytes | bytearray)
        if number not in regions
    }
    if _size(large.values()) < _LEAST_BYTES:
        return regions
    named = frozenset(keys)
    history = {number: _remember(frame, named, peer) for number, frame in large.items()}
    repeated = {n: sent for n, sent in history.items() if sent.first_peer != peer}
    if _size(frames[number] for number in repeated) >= _LEAST_BYTES:
        with contextlib.suppress(OSError):  # The peer then copies them.
            regions |= await asyncio.to_thread(_share, frames, repeated)
    return regions


def _size(frames: Iterable[memoryview]) -> int:
    return sum(frame.nbytes for frame in frames)


def _remember(frame: memoryview, keys: frozenset[Hashable], peer: str) -> _Sent:
    sent = _sent.get(buffer := (address_of(frame), frame.nbytes))
    if sent and sent.expiry:
        sent.expiry.cancel()
    if sent is None or sent.keys.isdisjoint(keys):
        sent = _sent[buffer] = _Sent(peer, keys)
    loop = asyncio.get_running_loop()
    sent.expiry = loop.call_later(_REMEMBERED_SECONDS, _sent.pop, buffer, None)
    return sent


def _share(frames: Sequence[memoryview], repeated: dict[int, _Sent]) -> dict[int, segments.Region]:
    current = {
        n: at for n, sent in repeated.items() if (at := sent.shared) and at.equals(frames[n])
    }
    with _sharing:
        missing = [number for number in repeated if number not in current]
        # Another request may have made them meanwhile.
        fresh = {n: at for n in missing if (at := repeated[n].shared) and at.equals(frames[n])}
        if missing := [number for number in missing if number not in fresh]:
            fresh |= zip(missing, segments.share([frames[n] for n in missing]), strict=True)
        for number, region in fresh.items():
            repeated[number].shared = region
    return current | fresh
