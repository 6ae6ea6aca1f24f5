"""Versions of the script's classes and wrappers, such as cached functions.

A process has one object for each of these, whichever task brought it, and so a version says
when two are the same. It is "token:digest". The token stands for the script's own object, and
the digest covers its code and the globals that this uses, through any depth of helpers.
"""

import contextlib
import contextvars
import hashlib
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle

from dask_rig._upstream import cloudpickle as upstream
from dask_rig.script import wrappers

Reducers = Mapping[type, Callable[[Any], Any]]

#: Set while a scheduler loads a graph. Its tasks wait there, so they must not hold the script's
#: own objects, which may change meanwhile.
wants_copies = contextvars.ContextVar("wants_copies", default=False)

#: By id: the token of one of this process's own objects, or the whole version of a copy.
_labels: dict[int, str] = {}
_objects: dict[str, Callable[[], Any]] = {}
#: By a cached function's token: the names that it has loaded with plain pickle in a worker, each
#: with its digest at the time. Its cache may hold their objects, so its version follows them too.
loaded_by: dict[str, dict[str, str]] = {}


def version_of(obj: Any) -> str:
    label = _label_of(obj)
    return label if ":" in label else f"{label}:{examine(obj).digest}"


def token_in(version: str) -> str:
    return version.partition(":")[0]


def original(version: str) -> Any:
    """The script's own object, as it is now, if this is the script's process."""
    return None if wants_copies.get() else _find(token_in(version))


def is_original(cls: type) -> bool:
    return id(cls) in _labels and not upstream.is_tracked(cls)


def find(version: str) -> Any:
    own = original(version)
    return _find(version) if own is None else own


def register(copy: Any, version: str) -> None:
    """If two threads have each made one, `find` gives the first."""
    _label_of(copy, version)


def _find(label: str) -> Any:
    reference = _objects.get(label)
    return reference and reference()


def _label_of(obj: Any, label: str | None = None) -> str:
    key, fresh = id(obj), label or os.urandom(16).hex()
    if (known := _labels.setdefault(key, fresh)) is fresh:
        try:
            reference: Callable[[], Any] = weakref.ref(obj)
            weakref.finalize(obj, _forget, key, reference).atexit = False
        except TypeError:
            reference = lambda: obj  # noqa: E731
        if _find(fresh) is None:
            _objects[fresh] = reference
    return known


def _forget(key: int, reference: object) -> None:
    if _objects.get(label := _labels.pop(key)) is reference:
        del _objects[label]


def is_definition(obj: Any) -> bool:
    """Whether it is a function, class or wrapper that no other process can import."""
    cls = type(obj)
    if cls is types.FunctionType or (issubclass(cls, type) and wrappers.is_defined_in_python(obj)):
        return not upstream.is_importable(obj)
    return wrappers.name_of(obj) is not None


class Contents(NamedTuple):
    digest: str
    #: Of the script's globals that it uses.
    names: set[str]


def examine(root: Any, with_loaded: bool = True) -> Contents:
    hasher, names = _Hasher(cloudpickle.Pickler.dispatch_table), set[str]()
    hasher.add(root)
    # This list grows as they are examined.
    for definition in hasher.definitions:
        if type(definition) is types.FunctionType and is_script(definition.__globals__):
            names.update(upstream.globals_used(definition))
        if with_loaded:
            hasher.add(_changes_in_loaded(definition))
        for part in _parts(definition):
            with contextlib.suppress(Exception):  # What cannot be pickled does not travel.
                hasher.add(part)
    return Contents(hasher.digest.hexdigest()[:32], names)


def _changes_in_loaded(definition: Any) -> list[str]:
    names, loaded = (
        vars(sys.modules["__main__"]),
        loaded_by.get(_labels.get(id(definition), ""), {}),
    )
    now = {name: examine(names.get(name), with_loaded=False).digest for name in sorted(loaded)}
    return [digest for name, digest in now.items() if digest != loaded[name]]


def is_script(namespace: Mapping[str, Any]) -> bool:
    return namespace.get("__name__") == "__main__"


def check_data(value: Any, reducers: Reducers) -> None:
    """Raises if it cannot be pickled, leaving aside the definitions in it."""
    _Hasher(reducers).add(value)


def _parts(definition: Any) -> Iterator[Any]:
    if isinstance(definition, type):
        yield _label_of(definition), definition.__bases__, type(definition)
        for name, value in list(vars(definition).items()):
            # Libraries fill private attributes as a class is used, which changes no behaviour.
            if not name.startswith("_") or hasattr(type(value), "__get__"):
                yield name, value
    elif wrappers.name_of(definition):
        yield _label_of(definition)
        with contextlib.suppress(Exception):
            yield wrappers.parts_of(definition)
    else:
        yield definition.__code__, definition.__defaults__, definition.__kwdefaults__
        yield from definition.__closure__ or ()
        yield from [*vars(definition).items(), *upstream.globals_used(definition).items()]


class _Hasher(cloudpickle.Pickler):  # type: ignore[misc]
    """Hashes values' pickles. A definition in one counts as its place in `definitions`."""

    def __init__(self, reducers: Reducers) -> None:
        self.digest, self.dispatch_table = hashlib.sha256(), reducers
        self.definitions: list[Any] = []
        self._places: dict[int, int] = {}
        update = self.digest.update
        file = types.SimpleNamespace(write=update)
        super().__init__(file, buffer_callback=lambda buffer: update(buffer.raw()))

    def add(self, value: Any) -> None:
        self.clear_memo()
        self.dump(value)

    def reducer_override(self, obj: Any) -> Any:
        if not is_definition(obj):
            return super().reducer_override(obj)
        if id(obj) not in self._places:
            self._places[id(obj)] = len(self.definitions)
            self.definitions.append(obj)
        return int, (self._places[id(obj)],)
