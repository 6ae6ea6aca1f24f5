"""A value that holds device memory, as host bytes, and back.

The value is pickled with its device memory left out, so that may be anywhere in it.
Spans are merged where they overlap: views of one buffer are saved once, and come back
as views.
"""

import dataclasses
import functools
import importlib
import io
import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from dask_rig.machine import cuda_driver
from dask_rig.store import library_copying, traversal
from dask_rig.store.adapters.base import Adapter, Placed, Span, has_views, restore_attributes
from dask_rig.store.adapters.registry import device_adapter, register_adapter
from dask_rig.store.copying import Piece, ToDevice, ToHost
from dask_rig.store.placeholder import Placeholder
from dask_rig.store.synchronization import activity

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
    #: For each span: its segment's number, and its offset and size there.
    places: list[tuple[int, int, int]]


class Structure(NamedTuple):
    """Unpickling this runs no code of the user's, or of a library."""

    skeleton: bytes
    parts: list[_Part]
    segments: list[_Segment]
    #: The device memory of the parts that have no spans, and carry their own bytes.
    carried: int


@dataclass(frozen=True, eq=False)
class Packed(Placeholder):
    structure: Structure
    #: The skeleton's own big buffers, such as those of NumPy arrays.
    buffers: list[memoryview]
    #: Each segment's bytes.
    copies: list[list[Piece]]
    #: In the process that packed it: a weak reference to each part's original.
    sources: Sequence[Callable[[], Any]] = ()

    def __sizeof__(self) -> int:
        views = [*self.buffers, *(piece.view for pieces in self.copies for piece in pieces)]
        return len(self.structure.skeleton) + sum(view.nbytes for view in views)

    @property
    def device_size(self) -> int:
        return self.structure.carried + sum(segment.size for segment in self.structure.segments)

    def packed_form(self) -> "Packed":
        return self


@dataclass(eq=False)
class HostPart:
    """The host equivalent of a device part, and what it takes to make it a device part again."""

    value: Any
    description: Any
    state: Any = None


class _Rebuilder(NamedTuple):
    """A skeleton calls these methods, which pickle knows by their names alone."""

    structure: Structure
    #: Each segment's new memory.
    memory: list[Any]
    on_host: bool
    #: By the part's number, originals that are still alive, and so need no rebuilding.
    reused: Mapping[int, Any]
    first_part: int = 0
    #: If given, it is filled with each part that is made, by its number.
    made: dict[int, HostPart] | None = None

    def part(self, number: int, description: Any) -> Any:
        if (original := self.reused.get(self.first_part + number)) is not None:
            return original
        adapter, places = self.structure.parts[self.first_part + number]
        segments = self.structure.segments
        placed = [Placed(self.memory[n], segments[n].padding + at, size) for n, at, size in places]
        value = (adapter.on_host if self.on_host else adapter.put_together)(description, placed)
        if self.made is not None:
            self.made[self.first_part + number] = HostPart(value, description)
        return value

    def set_state(self, value: Any, numbered: tuple[int, Any]) -> None:
        number, state = numbered
        if self.made is not None:
            self.made[self.first_part + number].state = state
        has_place = not self.on_host or hasattr(value, "__dict__")  # A NumPy array has none.
        if has_place and self.first_part + number not in self.reused:
            self.structure.parts[self.first_part + number].adapter.set_state(value, state)

    def load(self, skeleton: bytes, buffers: Sequence[Any], first_part: int = 0) -> Any:
        unpickler = _SkeletonUnpickler(io.BytesIO(skeleton), buffers=buffers)
        unpickler.rebuilder = self._replace(first_part=self.first_part + first_part)
        return unpickler.load()


class _SkeletonUnpickler(pickle.Unpickler):
    rebuilder: _Rebuilder

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name.startswith("_Rebuilder."):
            return getattr(self.rebuilder, name.partition(".")[2])
        return super().find_class(module, name)


def _gone() -> None:
    return None


def _for_wrapper(obj: Any) -> Any:
    """Pickle would ask it for __setstate__ while it is empty, and it would recurse for ever."""
    if hasattr(type(obj), "__setstate__"):
        return NotImplemented
    reduced = obj.__reduce_ex__(5)
    if isinstance(reduced, str) or len(reduced) != 5:
        return reduced
    return *reduced, functools.partial(restore_attributes, library_class=object)


def _reduced(number: int, description: Any, state: Any) -> Any:
    making = _Rebuilder.part, (number, description)
    return making if state is None else (*making, (number, state), None, None, _Rebuilder.set_state)


class _SkeletonPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        self.buffers: list[pickle.PickleBuffer] = []
        self.parts: list[_Part] = []
        self.sources: list[Callable[[], Any]] = []
        #: By the part's number, for those that are still on the device.
        self.spans: dict[int, Sequence[Span]] = {}
        #: Of the parts that were packed already.
        self.segments: list[_Segment] = []
        self.copies: list[list[Piece]] = []
        self.carried = 0
        super().__init__(file, protocol=5, buffer_callback=self.buffers.append)

    def reducer_override(self, obj: Any) -> Any:
        if adapter := device_adapter(obj):
            return self._take_apart(adapter, obj)
        if issubclass(type(obj), Placeholder) and type(form := obj.packed_form()) is Packed:
            return self._take_in(form)
        cls: Any = type(obj)
        is_default = cls not in self.dispatch_table and cls.__reduce_ex__ is object.__reduce_ex__
        if is_default and hasattr(cls, "__getattr__") and not issubclass(cls, type | ModuleType):
            return _for_wrapper(obj)
        return super().reducer_override(obj)

    def _take_apart(self, adapter: Adapter, value: Any) -> Any:
        """The description is pickled, so each rebuilding gets its own to change."""
        number = len(self.parts)
        description, self.spans[number] = adapter.take_apart(value)
        self.parts.append(_Part(adapter, [(0, 0, 0)] * len(self.spans[number])))
        self.sources.append(weakref.ref(value) if type(value).__weakrefoffset__ else _gone)
        if not self.spans[number]:
            self.carried += sum(span.size for span in adapter.allocations(value))
        return _reduced(number, description, adapter.state_of(value))

    def _take_in(self, packed: Packed) -> Any:
        skeleton, parts, segments, carried = packed.structure
        first_part, first_segment = len(self.parts), len(self.segments)
        for adapter, places in parts:
            moved = [(first_segment + n, offset, size) for n, offset, size in places]
            self.parts.append(_Part(adapter, moved))
        self.sources += [_gone] * len(parts)
        self.segments += segments
        self.copies += packed.copies
        self.carried += carried
        buffers = list(map(pickle.PickleBuffer, packed.buffers))
        return _Rebuilder.load, (skeleton, buffers, first_part)


@cuda_driver.relaxed_capture_mode()
def pack(value: Any, copier: ToHost, keep_pinned: bool = True) -> Packed:
    file = io.BytesIO()
    pickler = _SkeletonPickler(file)
    reset = has_views.set(functools.cache(functools.partial(traversal.shares_memory, value)))
    try:
        pickler.dump(value)
        sources, segments = _merge(pickler.spans, pickler.parts, len(pickler.segments))
        if not sources:
            copies = []
        elif cuda_driver.is_in_use():
            copies = copier.to_host(sources, keep_pinned)
        else:
            copies = library_copying.to_host([segment.adapter for segment in segments], sources)
        return Packed(
            Structure(file.getvalue(), pickler.parts, pickler.segments + segments, pickler.carried),
            [buffer.raw() for buffer in pickler.buffers],
            pickler.copies + copies,
            pickler.sources,
        )
    finally:
        has_views.reset(reset)
        # The pickler is in a reference cycle, which would keep the device memory.
        pickler.clear_memo()
        pickler.buffers.clear()
        pickler.spans, pickler.copies = {}, []


def _merge(
    spans: dict[int, Sequence[Span]], parts: list[_Part], first_segment: int
) -> tuple[list[Span], list[_Segment]]:
    """The runs of memory to copy. Fills in the parts' places."""
    sources: list[Span] = []
    segments: list[_Segment] = []
    order = sorted(
        (id(parts[number].adapter), span.device, not span.size, span.pointer, number, position)
        for number, own in spans.items()
        for position, span in enumerate(own)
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
        parts[number].places[position] = (first_segment + len(segments) - 1, offset, span.size)
    return sources, segments


def _reusable(parts: list[_Part], survivors: Sequence[Callable[[], Any]]) -> dict[int, Any]:
    """Views of one segment are all reused or all rebuilt, so that they stay views."""
    alive = {n: value for n, source in enumerate(survivors) if (value := source()) is not None}
    rebuilt = {at[0] for n, part in enumerate(parts) if n not in alive for at in part.places}
    return {n: alive[n] for n in alive if rebuilt.isdisjoint(at[0] for at in parts[n].places)}


@cuda_driver.relaxed_capture_mode()
def unpack(
    packed: Packed,
    copier: ToDevice,
    allocate: Allocate,
    survivors: Sequence[Callable[[], Any]] = (),
) -> Any:
    """The value, on the device."""
    cuda_driver.ensure_context()
    _, parts, segments, _ = packed.structure
    for adapter in {part.adapter for part in parts}:
        register_adapter(adapter)  # It may have come from another process.
        # From the top: two threads that enter a package by different modules can deadlock.
        importlib.import_module(adapter.package or __name__)
    reused = _reusable(parts, survivors)
    spared = {at[0] for number in reused for at in parts[number].places}
    needed = {n: segment for n, segment in enumerate(segments) if n not in spared}
    if needed:
        activity.before_loading()
    buffers = {n: allocate(s.adapter, s.padding + s.size, s.device) for n, s in needed.items()}
    targets = [
        buffers[n]._replace(pointer=buffers[n].pointer + segment.padding, size=segment.size)
        for n, segment in needed.items()
    ]
    copies = [packed.copies[n] for n in needed]
    if cuda_driver.is_in_use():
        copier.to_device(targets, copies)
    else:
        library_copying.to_device([s.adapter for s in needed.values()], targets, copies)
    memory = [buffers[n].owner if n in buffers else None for n in range(len(segments))]
    rebuilder = _Rebuilder(packed.structure, memory, on_host=False, reused=reused)
    return rebuilder.load(packed.structure.skeleton, packed.buffers)


def joined(packed: Packed) -> tuple[Packed, list[bytearray]]:
    """Each segment in one buffer, after its padding, and the same value on those buffers."""
    memory, copies = [], []
    for segment, pieces in zip(packed.structure.segments, packed.copies, strict=True):
        memory.append(bytearray().join([bytes(segment.padding), *(piece.view for piece in pieces)]))
        copies.append([Piece(memoryview(memory[-1])[segment.padding :])])
    return dataclasses.replace(packed, copies=copies), memory


def unpack_on_host(
    packed: Packed, memory: list[bytearray] | None = None, made: dict[int, HostPart] | None = None
) -> Any:
    """The value, with each adapter's host equivalents for its device parts, which go in `made`."""
    rebuilder = _Rebuilder(packed.structure, memory or joined(packed)[1], True, {}, made=made)
    return rebuilder.load(packed.structure.skeleton, packed.buffers)


class _HostPickler(_SkeletonPickler):
    made: Mapping[int, tuple[int, HostPart]]

    def reducer_override(self, obj: Any) -> Any:
        if (found := self.made.get(id(obj))) is None:
            return super().reducer_override(obj)
        return _reduced(found[0], found[1].description, found[1].state)


def repack_from_host(packed: Packed, value: Any, made: Mapping[int, HostPart]) -> Packed:
    """`packed` with whatever has since been done to the value that `unpack_on_host` gave.

    Its arrays are on the packed memory already, so only what holds them is pickled again.
    """
    pickler = _HostPickler(file := io.BytesIO())
    pickler.made = {id(part.value): (number, part) for number, part in made.items()}
    try:
        pickler.dump(value)
        if pickler.parts:
            raise pickle.PicklingError("another device value has been put inside it")
        structure = packed.structure._replace(skeleton=file.getvalue())
        return Packed(structure, [buffer.raw() for buffer in pickler.buffers], packed.copies)
    finally:
        pickler.clear_memo()
        pickler.buffers.clear()
        pickler.made = {}
