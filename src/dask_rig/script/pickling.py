"""Sending the script's definitions by value, each as it is at that moment.

`patch_cloudpickle` makes cloudpickle do so for classes and wrappers, as it does for functions.
`dumps` and `loads` are for what it cannot do: globals that cannot be pickled, and one set of
globals for all the functions in a rank or a child.
"""

import collections
import contextlib
import functools
import io
import operator
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import cloudpickle

from dask_rig._upstream import cloudpickle as upstream
from dask_rig._upstream import patches
from dask_rig.errors import RigError
from dask_rig.script import received, versions, wrappers
from dask_rig.script.received import Namespace, Process
from dask_rig.script.versions import Reducers

_MADE_AFRESH: Reducers = {
    type(threading.Lock()): lambda _: (threading.Lock, ()),
    type(threading.RLock()): lambda _: (threading.RLock, ()),
    threading.local: lambda _: (threading.local, ()),
    weakref.WeakKeyDictionary: lambda weak: (type(weak), (dict(weak),)),
    weakref.WeakValueDictionary: lambda weak: (type(weak), (dict(weak),)),
}


def patch_cloudpickle() -> None:
    """A class's pickle still needs only cloudpickle: its version goes as cloudpickle's id."""
    patches.apply(
        patches.SCRIPT_DEFINITIONS,
        upstream.module,
        _get_or_create_tracker_id=around(_id_of_class),
        _make_skeleton_class=around(_make_class),
        _make_skeleton_enum=around(_make_class),
        _class_setstate=around(_fill_class),
    )
    patches.apply(patches.SCRIPT_DEFINITIONS, cloudpickle.Pickler, reducer_override=around(_reduce))


def around(replacement: Callable[..., Any]) -> Callable[[Any], Any]:
    """For `patches.apply`. The replacement gets the usual function, and then the arguments."""
    return lambda usual: functools.wraps(usual)(lambda *a, **k: replacement(usual, *a, **k))


def _id_of_class(usual: Callable[[Any], str], cls: Any) -> str:
    is_own = isinstance(cls, type) and cls.__module__ == "__main__" and not upstream.is_tracked(cls)
    return versions.version_of(cls) if is_own and Process.runs_script else usual(cls)


def _make_class(usual: Callable[..., Any], *args: Any) -> Any:
    """cloudpickle makes an empty class even if it has one, which `__init_subclass__` would see."""
    version = args[-2] or ""
    for known in (versions.original(version), upstream.tracked_class(version)):
        if known is not None:
            return known
    return usual(*args)


def _fill_class(usual: Callable[..., Any], cls: type, state: Any) -> type:
    # cloudpickle would replace the script's own methods by copies, whose globals never change.
    if not versions.is_original(cls):
        usual(cls, state)
    return cls


def _reduce(usual: Callable[..., Any], pickler: Any, obj: Any) -> Any:
    if name := wrappers.name_of(obj):
        if isinstance(pickler, _Pickler):
            make, args, fill, state = wrappers.parts_of(obj)
            making = _Unpickler.make_wrapper, (name, versions.version_of(obj), make, args)
            return *making, (fill, state), None, None, _Unpickler.fill_wrapper
        # If it has no parts to send, as a type alias has none, it goes by name after all.
        with contextlib.suppress(TypeError):
            return _load_wrapper, (name, versions.version_of(obj), dumps(obj))
    reduced = usual(pickler, obj)
    return wrappers.reduce_curry(obj) if reduced is NotImplemented else reduced


def _load_wrapper(name: str, version: str, pickled: bytes) -> Any:
    if (known := versions.find(version)) is not None:
        return known
    if (main := sys.modules["__main__"]).__name__ == "__mp_main__":
        # multiprocessing has run the script here too, as in a worker of Dask's own LocalCluster.
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(name)(main)
    return _Unpickler(pickled, None).load()


# Sending


def dumps(
    obj: Any,
    reducers: Reducers = types.MappingProxyType({}),
    *,
    whole: Any = (),
    with_file_names: bool = False,
) -> bytes:
    """Locks are made afresh, and globals that cannot be pickled raise where they are used.

    `whole` is a part of `obj` that must be pickled as it is. Without `with_file_names`, cloudpickle
    drops the name of each function's file, and stacks show no source.
    """
    usual = (FileNamePickler if with_file_names else cloudpickle.Pickler).dispatch_table
    try:
        return _Pickler(collections.ChainMap(usual, reducers), is_lenient=False).dumps(obj)  # type: ignore[arg-type]
    except (pickle.PicklingError, TypeError, RuntimeError, ValueError):
        cloudpickle.dumps(whole)
    table = collections.ChainMap(usual, reducers, _MADE_AFRESH)  # type: ignore[arg-type]
    return _Pickler(table, is_lenient=True).dumps(obj)


def _reduce_code(code: types.CodeType) -> Any:
    return _make_code, (*cloudpickle.Pickler.dispatch_table[types.CodeType](code), code.co_filename)


def _make_code(make: Callable[..., types.CodeType], args: Any, file_name: str) -> types.CodeType:
    return make(*args).replace(co_filename=file_name)


class FileNamePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It keeps the name of each function's file, so that stacks show their source."""

    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child({types.CodeType: _reduce_code})


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, reducers: Reducers, is_lenient: bool) -> None:
        self.dispatch_table, self._is_lenient, self._file = reducers, is_lenient, io.BytesIO()
        super().__init__(self._file)

    def dumps(self, obj: Any) -> bytes:
        self.dump(obj)
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is not types.FunctionType or wrappers.name_of(obj):
            return super().reducer_override(obj)
        reduced = super().reducer_override(received.redirected.get(obj, lambda: obj)())
        if self._is_lenient and reduced is not NotImplemented:
            used = upstream.globals_in(reduced[2])
            for name, value in used.items():
                try:
                    versions.check_data(value, self.dispatch_table)
                except Exception as error:
                    used[name] = _MissingGlobal(name, str(error))
        return reduced


class _MissingGlobal:
    """In place of a global that cannot be pickled, since the code that uses it may never run."""

    def __init__(self, name: str, why: str) -> None:
        self.__why = name, why

    def __reduce__(self) -> tuple[Any, ...]:
        return _MissingGlobal, self.__why

    def __refuse(self, *_: Any, **__: Any) -> NoReturn:
        name, why = self.__why
        raise RigError(
            f"your script's global {name!r} cannot be sent to this process ({why}); make it "
            "inside the function that uses it, or in a module that workers can import"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.__refuse()

    __call__ = __bool__ = __len__ = __iter__ = __next__ = __contains__ = __refuse
    __getitem__ = __setitem__ = __enter__ = __exit__ = __refuse


# Receiving


def loads(pickled: bytes) -> Any:
    """In a rank or a child, the functions join its one set of globals."""
    return _Unpickler(pickled, Process.namespace).load()


class _Unpickler(pickle.Unpickler):
    """What this process has already, be it a global, a class or a wrapper, stays as it is."""

    def __init__(self, pickled: bytes, namespace: Namespace | None) -> None:
        super().__init__(io.BytesIO(pickled))
        self._namespace = namespace
        #: By version. Other threads must not find these until they are complete.
        self._made: dict[str, tuple[str, Any]] = {}
        self._old_classes = set(upstream.tracked_classes())

    def load(self) -> Any:
        result = super().load()
        for version, (name, wrapper) in self._made.items():
            versions.register(wrapper, version)
            received.keep(first := versions.find(version), name, version)
            result = first if result is wrapper else result
        return result

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is _Unpickler.make_wrapper or found is _Unpickler.fill_wrapper:
            return functools.partial(found, self)
        steps: list[Any] = [self._make_function, self._fill_function, self._fill_class]
        for usual, own in zip(upstream.rebuilding_steps(), steps, strict=True):
            if found is usual:
                return functools.partial(own, usual)
        return found

    def make_wrapper(self, name: str, version: str, make: Callable[..., Any], args: Any) -> Any:
        if version not in self._made:
            if (known := versions.find(version)) is not None:
                return known
            self._made[version] = name, make(*args)
        return self._made[version][1]

    def fill_wrapper(self, wrapper: Any, filling: tuple[Callable[[Any, Any], None], Any]) -> None:
        fill, state = filling
        if any(wrapper is made for _, made in self._made.values()):
            fill(wrapper, state)

    def _make_function(self, usual: Any, code: Any, namespace: Namespace, *rest: Any) -> Any:
        if self._namespace is None or not versions.is_script(namespace):
            return usual(code, namespace, *rest)
        for name, value in namespace.items():
            self._namespace.setdefault(name, value)
        return usual(code, self._namespace, *rest)

    def _fill_function(self, usual: Any, function: types.FunctionType, state: Any) -> None:
        used = upstream.globals_in(state)
        for name in used.keys() & function.__globals__.keys():
            del used[name]
        usual(function, state)

    def _fill_class(self, usual: Any, cls: type, state: Any) -> None:
        attributes, slots = state
        if cls in self._old_classes:
            # It lacks some if cloudpickle is still making it, and needs one of its cached methods.
            attributes = {k: v for k, v in attributes.items() if k not in vars(cls)}
        usual(cls, (attributes, slots))
