"""For `jit_unspill`: stand-ins for device values, which load when they are touched."""

import contextlib
import copy
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distributed.protocol.serialize import deserialize_bytes, serialize_bytes

from dask_rig.store import wire
from dask_rig.store.finding import device_values

_FACTS = ("shape", "dtype", "ndim", "nbytes")


def facts_about(value: Any) -> dict[str, Any]:
    """What a handle can answer without loading."""
    facts = {"__class__": type(value)}
    for name in _FACTS:
        with contextlib.suppress(Exception):
            facts[name] = getattr(value, name)
    return facts


@dataclass(frozen=True, eq=False)
class Cell:
    """One stored device value. It is deleted when the last key or handle lets go of this."""

    load: Callable[[], Any]
    entry: Any
    facts: dict[str, Any]


class Handle:
    """Holds no device memory itself, so the store may spill its value again mid-task."""

    __slots__ = ("_cell", "_exported")

    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._cell.facts["__class__"]  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name in self._cell.facts:
            return self._cell.facts[name]
        if name.startswith("__") and not hasattr(self.__class__, name):
            raise AttributeError(name)  # Probing for a protocol is no reason to load.
        value = self._cell.load()
        if name in ("__cuda_array_interface__", "data_ptr", "device_ctypes_pointer", "ptr"):
            # Whoever takes a bare address trusts this object to keep it valid.
            self._exported = value
        found = getattr(value, name)
        if callable(found) and getattr(found, "__self__", None) is value:
            return lambda *args, **kwargs: found(*unwrap(args), **unwrap(kwargs))
        return found

    def __repr__(self) -> str:
        return f"<handle to a {self.__class__.__name__}>"

    def __sizeof__(self) -> int:
        return 64

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickled, (serialize_bytes(self._cell.load(), on_error="raise"),)

    def __cupy_get_ndarray__(self) -> Any:
        return self._cell.load()

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*unwrap(args), **unwrap(kwargs))

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return function(*unwrap(args), **unwrap(kwargs))

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*unwrap(args), **unwrap(kwargs or {}))

    __hash__ = object.__hash__


def _unpickled(serialised: bytes) -> Any:
    """The real value, even where what holds the handle is to stay packed."""
    reset = wire.stay_packed.set(False)
    try:
        return deserialize_bytes(serialised)
    finally:
        wire.stay_packed.reset(reset)


def _forward(name: str, function: Callable[..., Any]) -> None:
    def method(*args: Any, **kwargs: Any) -> Any:
        return function(*unwrap(args), **unwrap(kwargs))

    setattr(Handle, f"__{name}__", method)


for _name in [
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
]:
    _binary = getattr(operator, f"__{_name}__")
    _forward(_name, _binary)
    _forward(f"r{_name}", lambda right, left, binary=_binary: binary(left, right))
for _name in [
    "lt",
    "le",
    "eq",
    "ne",
    "gt",
    "ge",
    "neg",
    "pos",
    "abs",
    "invert",
    "getitem",
    "contains",
    "call",
    "index",
]:
    _forward(_name, getattr(operator, _name))
for _function in (len, iter, bool, int, float, complex):
    _forward(_function.__name__, _function)


def map_nested(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to everything in nested lists, tuples and dicts, copying only as needed."""
    cls = type(value)
    if not issubclass(cls, list | tuple | dict):
        return change(value)
    old = list(value.values() if issubclass(cls, dict) else value)
    new = [map_nested(item, change) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    if issubclass(cls, tuple):
        return cls._make(new) if hasattr(cls, "_make") else cls(new)
    changed = copy.copy(value)
    for position, item in zip(
        value if issubclass(cls, dict) else range(len(new)), new, strict=True
    ):
        changed[position] = item
    return changed


def unwrap(value: Any) -> Any:
    """The real value behind a `jit_unspill` handle, or behind each one in a container."""
    return map_nested(value, lambda item: item._cell.load() if type(item) is Handle else item)


@dataclass(frozen=True)
class _Hole:
    number: int


@dataclass(frozen=True)
class Skeleton:
    """A value with holes where its device values were, and what is known of each."""

    frame: Any
    facts: list[dict[str, Any]]

    def __call__(self, parts: Sequence[Any]) -> Any:
        return map_nested(self.frame, lambda x: parts[x.number] if type(x) is _Hole else x)


def split(value: Any) -> tuple[Skeleton, list[Any]]:
    """Take out a container's device values, and the cells of its handles."""
    parts: dict[int, tuple[_Hole, Any]] = {}

    def take(item: Any) -> Any:
        if type(item) is Handle:
            item = item._cell
        elif not device_values(item):
            return item
        return parts.setdefault(id(item), (_Hole(len(parts)), item))[0]

    frame = map_nested(value, take)
    taken = [item for _, item in parts.values()]
    facts = [item.facts if type(item) is Cell else facts_about(item) for item in taken]
    return Skeleton(frame, facts), taken
