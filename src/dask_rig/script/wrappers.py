"""Objects that even cloudpickle sends by name alone, and how to rebuild them from their parts.

They are functions under `functools.cache`, and whatever else has a `__reduce__` that gives a
name. A `singledispatch` function is among them since cloudpickle cannot send it at all.
"""

import copyreg
import enum
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import cloudpickle

from dask_rig._upstream.cloudpickle import is_importable

CachedFunction = type(functools.cache(len))
_DISPATCHER_CODE = cast(types.FunctionType, functools.singledispatch(len)).__code__
_HEAP_TYPE = 1 << 9

#: Classes whose own `__reduce__`, which may be slow, has given more than a name.
_sent_by_value: "weakref.WeakSet[type]" = weakref.WeakSet()


class Parts(NamedTuple):
    """`fill(make(*args), state)` rebuilds it."""

    make: Callable[..., Any]
    args: tuple[Any, ...]
    fill: Callable[[Any, Any], None]
    state: Any


def name_of(obj: Any) -> str | None:
    """Its name, if it is such an object and no other process can import it."""
    cls: Any = type(obj)
    if cls is CachedFunction or (cls is types.FunctionType and obj.__code__ is _DISPATCHER_CODE):
        return None if is_importable(obj) else getattr(obj, "__qualname__", "<unnamed>")
    is_ordinary = cls.__reduce__ is object.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__
    if is_ordinary or issubclass(cls, type | enum.Enum):
        return None
    try:
        is_in_script = object.__getattribute__(obj, "__module__") == "__main__"
        if not is_in_script or cls in _sent_by_value or cls in cloudpickle.Pickler.dispatch_table:
            return None
        if isinstance(reduced := obj.__reduce_ex__(5), str):
            return reduced
        _sent_by_value.add(cls)
    except Exception:
        pass  # The pickler may know better, and will otherwise say so.
    return None


def parts_of(obj: Any) -> Parts:
    if type(obj) is CachedFunction:
        state = {key: value for key, value in vars(obj).items() if key != "cache_parameters"}
        return Parts(_cached, (obj.__wrapped__, obj.cache_parameters()), _set_state, state)
    if type(obj) is types.FunctionType:
        own = vars(obj)
        return Parts(_dispatcher, (), _register_all, (own["__wrapped__"], dict(own["registry"])))
    base: Any = next(cls for cls in type(obj).__mro__ if not is_defined_in_python(cls))
    args = type(obj), base, None if base is object else base(obj)
    return Parts(vars(copyreg)["_reconstructor"], args, _set_state, obj.__getstate__())


def is_defined_in_python(cls: type) -> bool:
    return bool(cls.__flags__ & _HEAP_TYPE)


def reduce_curry(obj: Any) -> Any:
    """toolz's `curry` names the function that it decorates. It has no state to keep."""
    cls: Any = type(obj)
    is_curry = cls.__name__ == "curry" and cls.__module__ in (
        "toolz.functoolz",
        "cytoolz.functoolz",
    )
    if not is_curry or getattr(obj.func, "__module__", None) != "__main__":
        return NotImplemented
    return functools.partial(cls, **obj.keywords or {}), (obj.func, *obj.args)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _dispatcher() -> Any:
    return functools.singledispatch(lambda _: None)


def _register_all(dispatcher: Any, state: tuple[Any, dict[type, Any]]) -> None:
    wrapped, registry = state
    functools.update_wrapper(dispatcher, wrapped)
    for cls, function in registry.items():
        dispatcher.register(cls, function)


def _set_state(obj: Any, state: Any) -> None:
    if state and hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
        return
    for part in state if isinstance(state, tuple) else (state,):
        for name, value in (part or {}).items():
            object.__setattr__(obj, name, value)
