"""Copies between device and host by the array library itself, where there is no CUDA driver.

The pieces are those that `copying` makes, so a value may leave one vendor's GPU and
arrive on another's.
"""

import functools
from collections.abc import Sequence

from dask_rig._upstream.distributed import host_array
from dask_rig.store.adapters.base import Adapter, Span
from dask_rig.store.copying import Piece, in_chunks
from dask_rig.store.pinned import CHUNK
from dask_rig.store.synchronization import captures


def to_host(adapters: Sequence[Adapter], spans: Sequence[Span]) -> list[list[Piece]]:
    _synchronize(adapters, spans)
    copies: list[list[Piece]] = []
    for adapter, span in zip(adapters, spans, strict=True):
        copies.append([])
        for part in _chunks(span):
            copies[-1].append(Piece(host_array(part.size)))
            adapter.copy_to_host(part, copies[-1][-1].view)
    return copies


def to_device(
    adapters: Sequence[Adapter], spans: Sequence[Span], copies: Sequence[Sequence[Piece]]
) -> None:
    # Before, since a caching allocator may have recycled memory that a stream still uses.
    _synchronize(adapters, spans)
    for adapter, span, pieces in zip(adapters, spans, copies, strict=True):
        for offset, piece in in_chunks(pieces):
            part = span._replace(pointer=span.pointer + offset, size=piece.view.nbytes)
            adapter.copy_to_device(piece.view, part)
    _synchronize(adapters, spans)


def _chunks(span: Span) -> list[Span]:
    return [
        span._replace(pointer=span.pointer + start, size=min(CHUNK, span.size - start))
        for start in range(0, span.size, CHUNK)
    ]


def _synchronize(adapters: Sequence[Adapter], spans: Sequence[Span]) -> None:
    for adapter, device in {(a, s.device) for a, s in zip(adapters, spans, strict=True) if s.size}:
        captures.run_between(functools.partial(adapter.synchronize, device))
