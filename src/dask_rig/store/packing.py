"""A value that holds device memory, as host bytes, and back.

The value is pickled with its device parts left out, so those may be anywhere in it.
Their spans are merged where they overlap: views of one buffer are saved once, and
come back as views.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle

from dask_rig.store import library_copying
from dask_rig.store.adapters.base import Adapter, Placed, Span
from dask_rig.store.copying import Copier, Piece
from dask_rig.store.finding import device_adapter, register_adapter
from dask_rig.store.pinned import copies_through_driver, ensure_context

# The widest element of any library. Merged views keep their alignment to this.
_ALIGNMENT = 16

Allocate = Callable[[Adapter, int, int], Span]


class _Segment(NamedTuple):
    adapter: Adapter
    size: int
    padding: int
    device: int


class _Part(NamedTuple):
    adapter: Adapter
    description: Any
    #: For each span: its segment's number, and its offset and size there.
    places: list[tuple[int, int, int]]


class Blueprint(NamedTuple):
    skeleton: bytes
    parts: list[_Part]
    segments: list[_Segment]


@dataclass(frozen=True, eq=False)
class Packed:
    blueprint: Blueprint
    #: The skeleton's own big buffers, such as those of NumPy arrays.
    buffers: list[memoryview]
    #: Each segment's bytes.
    copies: list[list[Piece]]

    def __sizeof__(self) -> int:
        pieces = sum(piece.cost for pieces in self.copies for piece in pieces)
        return len(self.blueprint.skeleton) + sum(b.nbytes for b in self.buffers) + pieces

    @property
    def device_size(self) -> int:
        return sum(segment.size for segment in self.blueprint.segments)


class _SkeletonPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        self.buffers: list[pickle.PickleBuffer] = []
        self.found: dict[int, tuple[int, Adapter, Any]] = {}
        super().__init__(file, protocol=5, buffer_callback=self.buffers.append)

    def persistent_id(self, obj: Any) -> int | None:
        if adapter := device_adapter(obj):
            return self.found.setdefault(id(obj), (len(self.found), adapter, obj))[0]
        return None


def pack(value: Any, copier: Copier, keep_pinned: bool = True) -> Packed:
    file = io.BytesIO()
    pickler = _SkeletonPickler(file)
    pickler.dump(value)
    taken = [(adapter, *adapter.take_apart(obj)) for _, adapter, obj in pickler.found.values()]
    # The pickler is in a reference cycle, which would keep the device memory.
    pickler.found.clear()
    pickler.clear_memo()
    parts = [_Part(adapter, what, [(0, 0, 0)] * len(spans)) for adapter, what, spans in taken]
    sources, segments = _merge([spans for _, _, spans in taken], parts)
    blueprint = Blueprint(file.getvalue(), parts, segments)
    buffers = [buffer.raw() for buffer in pickler.buffers]
    pickler.buffers.clear()
    if copies_through_driver():
        return Packed(blueprint, buffers, copier.to_host(sources, keep_pinned))
    adapters = [segment.adapter for segment in segments]
    return Packed(blueprint, buffers, library_copying.to_host(adapters, sources))


def _merge(spans: list[Sequence[Span]], parts: list[_Part]) -> tuple[list[Span], list[_Segment]]:
    """The runs of memory to copy. Fills in the parts' places."""
    sources: list[Span] = []
    segments: list[_Segment] = []
    order = sorted(
        (id(part.adapter), span.device, not span.size, span.pointer, number, position)
        for number, part in enumerate(parts)
        for position, span in enumerate(spans[number])
    )
    for *_, number, position in order:
        span, adapter = spans[number][position], parts[number].adapter
        last = sources[-1] if segments and segments[-1].adapter is adapter else Span(0, 0)
        offset = span.pointer - last.pointer
        if span.size and span.device == last.device and 0 <= offset < last.size:
            size = max(last.size, offset + span.size)
            sources[-1] = last._replace(size=size)
            segments[-1] = _Segment(adapter, size, last.pointer % _ALIGNMENT, span.device)
        else:
            offset = 0
            sources.append(span)
            segments.append(_Segment(adapter, span.size, 0, span.device))
        parts[number].places[position] = (len(segments) - 1, offset, span.size)
    return sources, segments


def unpack(packed: Packed, copier: Copier, allocate: Allocate) -> Any:
    """The value, on the device."""
    ensure_context()
    segments = packed.blueprint.segments
    for adapter in {segment.adapter for segment in segments}:
        register_adapter(adapter)  # It may have come from another process.
    buffers = [allocate(s.adapter, s.padding + s.size, s.device) for s in segments]
    targets = [
        buffer._replace(pointer=buffer.pointer + segment.padding, size=segment.size)
        for buffer, segment in zip(buffers, segments, strict=True)
    ]
    if copies_through_driver():
        copier.to_device(targets, packed.copies)
    else:
        library_copying.to_device([s.adapter for s in segments], targets, packed.copies)
    return _rebuild(packed, [buffer.owner for buffer in buffers], on_host=False)


def unpack_on_host(packed: Packed) -> Any:
    """The value, with each adapter's host stand-ins for its device parts."""
    buffers = [
        bytearray().join([bytes(segment.padding), *(piece.view for piece in pieces)])
        for segment, pieces in zip(packed.blueprint.segments, packed.copies, strict=True)
    ]
    return _rebuild(packed, buffers, on_host=True)


class _SkeletonUnpickler(pickle.Unpickler):
    values: list[Any]

    def persistent_load(self, pid: int) -> Any:
        return self.values[pid]


def _rebuild(packed: Packed, buffers: list[Any], on_host: bool) -> Any:
    skeleton, parts, segments = packed.blueprint
    unpickler = _SkeletonUnpickler(io.BytesIO(skeleton), buffers=packed.buffers)
    unpickler.values = [
        (adapter.on_host if on_host else adapter.put_together)(
            description,
            [Placed(buffers[n], segments[n].padding + offset, size) for n, offset, size in places],
        )
        for adapter, description, places in parts
    ]
    try:
        return unpickler.load()
    finally:
        unpickler.values = []
