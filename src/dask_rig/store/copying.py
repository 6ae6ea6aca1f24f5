"""Copies between device and host, for every library.

Values are kept in pinned chunks while the pool lasts, so their copies run at the
link's speed. The rest, and any tail too short to fill a chunk, pass through two pinned
staging chunks, one filling while the other empties.
"""

import bisect
import ctypes
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from dask_rig._upstream.distributed import host_array
from dask_rig.errors import DriverError
from dask_rig.machine.cuda_driver import call, on_device, stream_for
from dask_rig.store.adapters.base import Span, address_of
from dask_rig.store.pinned import CHUNK, GRAIN, PinnedPool
from dask_rig.store.synchronization import DefaultStreamEvent, activity


class Piece(NamedTuple):
    """Some of a span's bytes, on the host."""

    view: memoryview
    #: Set if it is pinned.
    address: int | None = None


def in_chunks(pieces: Sequence[Piece]) -> Iterator[tuple[int, Piece]]:
    """Pieces that each fit a staging chunk, with their offsets in the span."""
    offset = 0
    for piece in pieces:
        for start in range(0, piece.view.nbytes, CHUNK):
            yield offset + start, piece._replace(view=piece.view[start : start + CHUNK])
        offset += piece.view.nbytes


class ToHost(Protocol):
    def to_host(self, spans: Sequence[Span], keep_pinned: bool = True) -> list[list[Piece]]: ...


class ToDevice(Protocol):
    def to_device(self, spans: Sequence[Span], copies: Sequence[Sequence[Piece]]) -> None: ...


class Copier:
    """The link carries both directions at once, so each has its own streams and staging."""

    def __init__(self, pinned_limit: int = 0) -> None:
        self.pool = PinnedPool(pinned_limit)
        self._up, self._down = _Direction(self.pool, True), _Direction(self.pool, False)

    def to_host(
        self, spans: Sequence[Span], keep_pinned: bool = True, stored: Mapping[int, int] = {}
    ) -> list[list[Piece]]:
        """`stored` is the sizes, by address, of the value's own allocations."""
        copies: list[list[Piece]] = [[] for _ in spans]
        for device in {span.device for span in spans if span.size}:
            activity.wait(device)
            if not _lie_within(spans, stored):  # Taking the value apart has made them.
                DefaultStreamEvent(device).wait()
            with on_device(device), self._down.lock:
                moves = []
                for span, pieces in zip(spans, copies, strict=True):
                    if span.device == device:
                        pieces += self._new_pieces(span.size, keep_pinned)
                        moves += [(span.pointer + at, piece) for at, piece in in_chunks(pieces)]
                self._down.run(device, moves)
        return copies

    def to_device(
        self,
        spans: Sequence[Span],
        copies: Sequence[Sequence[Piece]],
        allocated: DefaultStreamEvent | None = None,
    ) -> None:
        """`allocated` is an event from just after the spans were allocated."""
        for device in {span.device for span in spans if span.size}:
            moves = [
                (span.pointer + offset, piece)
                for span, pieces in zip(spans, copies, strict=True)
                for offset, piece in in_chunks(pieces if span.device == device else ())
            ]
            activity.wait(device)
            (
                allocated
                if allocated and allocated.device == device
                else DefaultStreamEvent(device)
            ).wait()
            with on_device(device), self._up.lock:
                self._up.run(device, moves)

    def _new_pieces(self, left: int, keep_pinned: bool) -> Iterator[Piece]:
        while left:
            size = min(CHUNK, left - left % GRAIN)
            chunk = self.pool.take(size) if keep_pinned and size else None
            piece = Piece(chunk[1], chunk[0]) if chunk else Piece(host_array(min(CHUNK, left)))
            left -= piece.view.nbytes
            yield piece


class StoredCopier(NamedTuple):
    """A copier for one of the store's values, which need not wait for the running task."""

    copier: Copier
    stored: Mapping[int, int] = {}
    allocated: DefaultStreamEvent | None = None

    def to_host(self, spans: Sequence[Span], keep_pinned: bool = True) -> list[list[Piece]]:
        return self.copier.to_host(spans, keep_pinned, self.stored)

    def to_device(self, spans: Sequence[Span], copies: Sequence[Sequence[Piece]]) -> None:
        self.copier.to_device(spans, copies, self.allocated)


def _lie_within(spans: Sequence[Span], sizes: Mapping[int, int]) -> bool:
    starts = sorted(sizes)
    for span in (span for span in spans if span.size):
        place = bisect.bisect_right(starts, span.pointer) - 1
        if place < 0 or span.pointer + span.size > starts[place] + sizes[starts[place]]:
            return False
    return True


class _Direction:
    def __init__(self, pool: PinnedPool, to_device: bool) -> None:
        self._pool, self._to_device = pool, to_device
        self._staging: list[tuple[int, memoryview]] = []
        self.lock = threading.Lock()

    def _staging_address(self, chunk_number: int) -> int:
        while len(self._staging) <= chunk_number:
            if (chunk := self._pool.take(beyond_limit=True)) is None:
                raise DriverError("the driver gave no pinned host memory to copy through")
            self._staging.append(chunk)
        return self._staging[chunk_number][0]

    def run(self, device: int, moves: list[tuple[int, Piece]]) -> None:
        to_device = self._to_device
        stream = stream_for("loading" if to_device else "spilling", device)

        def enqueue(pointer: int, address: int, size: int) -> None:
            ends = (pointer, address) if to_device else (address, pointer)
            call("cuMemcpyAsync", *ends, size, stream)

        try:
            for pointer, piece in moves:
                if piece.address is not None:
                    enqueue(pointer, piece.address, piece.view.nbytes)
            arriving: list[tuple[memoryview, int]] = []
            for batch in self._staged([move for move in moves if move[1].address is None]):
                for _, view, address in batch if to_device else ():
                    ctypes.memmove(address, address_of(view), view.nbytes)
                call("cuStreamSynchronize", stream)
                for pointer, view, address in batch:
                    enqueue(pointer, address, view.nbytes)
                _unload(arriving)
                arriving = [] if to_device else [(view, address) for _, view, address in batch]
        finally:
            # Also after an error: the buffers must not be reused with a copy under way.
            call("cuStreamSynchronize", stream)
        _unload(arriving)

    def _staged(
        self, moves: list[tuple[int, Piece]]
    ) -> Iterator[list[tuple[int, memoryview, int]]]:
        """Batches that each fit a staging chunk, with a place in it for every piece."""
        batch: list[tuple[int, memoryview, int]] = []
        used = chunk_number = 0
        for pointer, (view, _) in moves:
            if used + view.nbytes > CHUNK:
                yield batch
                batch, used, chunk_number = [], 0, 1 - chunk_number
            batch.append((pointer, view, self._staging_address(chunk_number) + used))
            used += view.nbytes
        if batch:
            yield batch


def _unload(arrived: list[tuple[memoryview, int]]) -> None:
    for view, address in arrived:
        # Unlike slice assignment, memmove lets other threads run.
        ctypes.memmove(address_of(view), address, view.nbytes)
