"""Finding device values inside others, and measuring what a value holds.

The search follows pickle's protocol, so it reaches what a transfer would, but writes no
bytes. It takes a level at a time, which passes over big lists of plain things at C speed.
"""

import contextlib
import datetime
import decimal
import enum
import functools
import gc
import io
import itertools
import logging
import pathlib
import pickle
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle

from dask_rig._upstream.distributed import safe_sizeof
from dask_rig.store.adapters.base import Adapter, is_named
from dask_rig.store.adapters.registry import active_adapters, adapter_for
from dask_rig.store.placeholder import Placeholder

logger = logging.getLogger("dask_rig.store")

_SCALARS = (type(None), bool, int, float, complex, str, bytes, bytearray, range)
_WITHOUT_CONTENTS = (
    *(type, types.ModuleType, types.CodeType, memoryview, pickle.PickleBuffer, io.IOBase),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal),
    *(enum.Enum, pathlib.PurePath, uuid.UUID),
)
_CONTAINERS = (list, tuple, dict, set, frozenset)
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
_NOT_GIVEN: list[Any] = [None] * 3
_IMMUTABLE_TYPE = 1 << 8


class _Kind(enum.Enum):
    #: It holds nothing, or pickling it would copy all of its data.
    LEAF = enum.auto()
    #: Pickle would save just what it refers to, which the garbage collector lists faster.
    PLAIN = enum.auto()
    #: It has to be asked.
    OTHER = enum.auto()


def _kind_of(cls: type) -> _Kind:
    return _Kind.OTHER if adapter_for(cls) else _kind_without_adapter(cls)


@functools.lru_cache(maxsize=4096)
def _kind_without_adapter(cls: type) -> _Kind:
    if (
        cls in _SCALARS
        or issubclass(cls, _WITHOUT_CONTENTS)
        or is_named(cls, "numpy", "generic", "dtype")
        or is_named(cls, "pandas", "ExtensionArray")
        or is_named(cls, "cudf", "_FastSlowProxy")
        or str(cls.__module__).startswith("pyarrow")
    ):
        return _Kind.LEAF
    own_bases = [base for base in cls.__mro__ if base not in (object, *_CONTAINERS)]
    is_special = any(
        base.__flags__ & _IMMUTABLE_TYPE or not vars(base).keys().isdisjoint(_PICKLING)
        for base in own_bases
    )
    return _Kind.OTHER if is_special or issubclass(cls, Placeholder) else _Kind.PLAIN


@dataclass
class Found:
    on_device: list[Any] = field(default_factory=list)
    #: On the device too, but moved by their own library.
    self_spilling: list[Any] = field(default_factory=list)
    placeholders: list[Placeholder] = field(default_factory=list)
    #: Host objects whose contents were searched in turn.
    opened: list[Any] = field(default_factory=list)
    #: Host objects that were not, such as NumPy arrays.
    closed: list[Any] = field(default_factory=list)
    levels: list[list[Any]] = field(default_factory=list)
    #: Whether something is reached twice, as in a cycle, or a model beside its optimiser.
    has_shared_parts: bool = False
    #: Whether a device value has more to it than its bytes.
    has_state: bool = False


def search(value: Any) -> Found:
    found, level = Found(), [value]
    seen: dict[int, Any] = {}
    # Pickle could go no deeper.
    while level and len(found.levels) < sys.getrecursionlimit():
        found.levels.append(level)
        kinds = {cls: _kind_of(cls) for cls in set(map(type, level))}
        inner: list[Any] = []
        for kind in {_Kind.PLAIN, _Kind.OTHER}.intersection(kinds.values()):
            items = _of_classes(level, {cls for cls in kinds if kinds[cls] is kind})
            fresh = dict(zip(map(id, items), items, strict=True))
            for known in fresh.keys() & seen.keys():
                del fresh[known]
            seen.update(fresh)
            found.has_shared_parts |= len(fresh) < len(items)
            if kind is _Kind.PLAIN:
                found.opened += fresh.values()
                inner += gc.get_referents(*fresh.values())
            else:
                for item in fresh.values():
                    inner += _look_inside(item, found)
        level = inner
    return found


def _of_classes(level: list[Any], classes: set[type]) -> list[Any]:
    return list(itertools.compress(level, map(classes.__contains__, map(type, level))))


def _look_inside(item: Any, found: Found) -> Iterable[Any]:
    cls = type(item)
    if issubclass(cls, Placeholder):
        found.placeholders.append(item)
        return ()
    if (adapter := adapter_for(cls)) is None:
        inner = _pickled_parts(item)
    elif adapter.spills_itself(item):
        found.self_spilling.append(item)
        return ()
    elif adapter.is_on_device(item):
        found.on_device.append(item)
        state = adapter.state_of(item)
        found.has_state |= state is not None
        return () if state is None else [state]
    else:
        inner = list(adapter.contents(item))
    is_array = adapter is not None and hasattr(cls, "nbytes")
    (found.opened if inner and not is_array else found.closed).append(item)
    return inner


_pickler = cloudpickle.Pickler(io.BytesIO())


def _pickled_parts(item: Any) -> list[Any]:
    """Nothing if it goes by name, or cannot be pickled at all."""
    cls = type(item)
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(cls, numpy.ndarray) and not item.dtype.hasobject:
        return []
    with contextlib.suppress(Exception):
        if cls is types.FunctionType:
            reduced = _pickler.reducer_override(item)
        elif reducer := _pickler.dispatch_table.get(cls):
            reduced = reducer(item)
        else:
            reduced = item.__reduce_ex__(5)
        if isinstance(reduced, tuple):
            maker, arguments, state, items, pairs, *_ = [*reduced, *_NOT_GIVEN]
            owner = maker.__self__ if type(maker) is types.MethodType else None
            saved = [owner, *arguments, state, *(items or ()), *itertools.chain(*(pairs or ()))]
            return saved + _withheld(item, state)
    return []


def _withheld(item: Any, state: Any) -> list[Any]:
    """Arrays that it holds, but saves in another form, as by `.cpu()`, or not at all."""
    saved = set(map(id, state.values())) if type(state) is dict else ()
    attributes = vars(item).values() if type(item).__dictoffset__ else ()
    return [each for each in attributes if id(each) not in saved and adapter_for(type(each))]


def device_values(value: Any) -> list[Any]:
    return search(value).on_device if active_adapters() else []


def shares_memory(value: Any) -> bool:
    """Whether two of its device values lie in one allocation."""
    spans = (span for item in device_values(value) for span in _adapter_of(item).allocations(item))
    addresses = [span.pointer for span in spans if span.size]
    return len(set(addresses)) < len(addresses)


def count_references(value: Any) -> int:
    """A number that is higher while any part of it, or a view of one, is in use elsewhere."""
    found = search(value)
    mutable = (item for item in found.opened if type(item) is not tuple)
    views = sum(_adapter_of(item).count_views(item) for item in found.on_device)
    return views + sum(map(sys.getrefcount, [*found.on_device, *mutable]))


def _adapter_of(item: Any) -> Adapter:
    adapter = adapter_for(type(item))
    assert adapter is not None
    return adapter


class Footprint(NamedTuple):
    host: int
    #: Sizes by address, so that views of one buffer count once.
    allocations: dict[int, int]
    adapters: frozenset[Adapter]
    #: What its own library spills, or other entries hold. This entry is not charged for it.
    elsewhere: int = 0
    #: Whether its parts refer to each other or share memory, and so must stay together.
    has_shared_parts: bool = False
    #: Whether it is more than device arrays in builtin containers, which Dask can take apart.
    is_structured: bool = False
    #: If it has ties: by address, a call that is None once that device value has been freed.
    watches: tuple[tuple[int, Callable[[], Any]], ...] = ()

    @property
    def total(self) -> int:
        return self.host + self.device + self.elsewhere

    @property
    def device(self) -> int:
        return sum(self.allocations.values())


def footprint(value: Any) -> Footprint:
    """Never raises: a value that cannot be understood is kept as a host value."""
    try:
        if active_adapters() or isinstance(value, _CONTAINERS):
            found = search(value)
            if found.on_device or found.self_spilling or found.placeholders:
                return _device_footprint(found)
    except Exception:
        logger.warning("could not measure a %s", type(value).__name__, exc_info=True)
    return Footprint(safe_sizeof(value), {}, frozenset())


def _device_footprint(found: Found) -> Footprint:
    allocations: dict[int, int] = {}
    watches, overlaps = [], False
    for item in found.on_device:
        own = {span.pointer: span.size for span in _adapter_of(item).allocations(item) if span.size}
        watches += [(address, _watch(item)) for address in own] if found.has_shared_parts else []
        overlaps |= not own.keys().isdisjoint(allocations.keys())
        allocations.update((at, max(size, allocations.get(at, 0))) for at, size in own.items())
    has_objects = any(type(item) not in _CONTAINERS for item in found.opened)
    return Footprint(
        host=_host_size(found),
        allocations=allocations,
        adapters=frozenset(map(_adapter_of, found.on_device)),
        elsewhere=sum(map(safe_sizeof, [*found.self_spilling, *found.placeholders])),
        has_shared_parts=found.has_shared_parts or overlaps,
        is_structured=found.has_shared_parts or overlaps or found.has_state or has_objects,
        watches=tuple(watches),
    )


def _host_size(found: Found) -> int:
    size = sum(map(safe_sizeof, found.closed))
    for item in found.opened:
        # An object's own __sizeof__ may count what it holds.
        size += sys.getsizeof(item) if type(item) in _CONTAINERS else type(item).__basicsize__
    for level in found.levels:
        leaves = {cls for cls in set(map(type, level)) if _kind_of(cls) is _Kind.LEAF}
        size += sum(map(sys.getsizeof, _of_classes(level, leaves.intersection(_SCALARS))))
        others = {cls for cls in leaves.difference(_SCALARS) if not issubclass(cls, type)}
        size += sum(map(_leaf_size, _of_classes(level, others)))
    return size


def _leaf_size(item: Any) -> int:
    """Dask knows a frame's size, but not that of the extension arrays in it."""
    return max(safe_sizeof(item), item.nbytes if hasattr(type(item), "nbytes") else 0)


def _watch(item: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(item)
    except TypeError:
        return lambda: "perhaps"
