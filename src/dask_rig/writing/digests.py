"""Hashes of Python objects that are equal in every process, wherever in a file the code stands.

Dask's tokens will not do: they follow line numbers and paths, and some are random.
"""

import argparse
import collections
import contextlib
import dataclasses
import dis
import functools
import hashlib
import os
import pathlib
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import fsspec
import numpy as np

from dask_rig.pipeline.copying import as_numpy
from dask_rig.rows import library_of

_ATOMS = (type(None), bool, int, float, complex, type(...))
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
TOKEN = re.compile(rf"[0-9a-f]{{32}}|{_UUID.pattern}")
_LIBRARIES = tuple(
    os.path.join(os.path.realpath(each), "")
    for each in (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.path.dirname(__file__)),
    )
)
# What Python, dataclasses and pickle add to a class, and what says only where it was written.
_NOT_CODE = re.compile(
    r"__(dict|weakref|doc|module|firstlineno|static_attributes|slotnames|annotat\w+|dataclass_\w+)__"
    r"|_abc_impl|_value2member_map_"
)
_RECORDS = (argparse.Namespace, types.SimpleNamespace)
_WRAPPERS = [
    (staticmethod, "__func__"),
    (classmethod, "__func__"),
    (property, "fget"),
    (functools.cached_property, "func"),
]


class Digest(NamedTuple):
    hash: bytes
    #: The strings in it that may name files, and the file system that it mentions, if any.
    paths: tuple[str, ...] = ()
    fs: Any = None
    #: Of the first function or class of the user's in it.
    own_name: str = ""


def combine(label: str, parts: Iterable[Digest]) -> Digest:
    hashed, paths, fs, own_name = hashlib.sha256(label.encode()), list[str](), None, ""
    for part in parts:
        hashed.update(part.hash)
        paths += part.paths
        fs, own_name = fs or part.fs, own_name or part.own_name
    return Digest(hashed.digest(), tuple(paths), fs, own_name)


def of_bytes(label: str, data: Any = b"") -> Digest:
    hashed = hashlib.sha256(label.encode(errors="surrogatepass"))
    hashed.update(data)
    return Digest(hashed.digest())


@functools.cache
def _is_own_file(path: str) -> bool:
    real = os.path.realpath(path)
    is_installed = real.startswith(_LIBRARIES) or f"{os.sep}site-packages{os.sep}" in real
    return not is_installed and not path.startswith("<frozen")


def is_own_module(name: str | None) -> bool:
    """The script, or a module that was not installed as a library."""
    path = getattr(sys.modules.get(name or ""), "__file__", None)
    return name == "__main__" or bool(path and _is_own_file(path))


def of_installed_source(step: Any) -> Digest:
    """A step's own file, if it is in an installed package, whose code is otherwise not read."""
    step = getattr(step, "func", step)
    module = getattr(step if hasattr(step, "__qualname__") else type(step), "__module__", None)
    path = getattr(sys.modules.get(module or ""), "__file__", None)
    if is_own_module(module) or not (path and path.endswith(".py") and os.path.isfile(path)):
        return of_bytes("")
    return of_bytes("source", pathlib.Path(path).read_bytes())


class Digester:
    """Within a value, the user's own code counts by its name. `definitions` has its content."""

    def __init__(self) -> None:
        self._tokens: set[str] = set()
        self._known: dict[int, tuple[object, Digest]] = {}
        self._met_again: set[int] = set()
        self._library_depth = 0
        #: By a description for the user, in the order in which they were met.
        self.definitions: dict[str, list[Digest]] = collections.defaultdict(list)
        #: The paths in objects that were met more than once.
        self.repeated_paths: set[str] = set()

    def begin(self, tokens: Iterable[str]) -> None:
        """A new block of tasks. Only what the earlier ones shared is remembered.

        `tokens` are those in its keys, which also turn up among Dask's arguments.
        """
        self._tokens.update(tokens)
        self._known = {at: self._known[at] for at in self._met_again}
        self.definitions.clear()

    def of(self, value: Any) -> Digest:
        if type(value) in _ATOMS:
            return of_bytes(repr(value))
        if type(value) is str:
            return self._of_text(value)
        if known := self._known.get(id(value)):
            if id(value) not in self._met_again:
                self._met_again.add(id(value))
                self.repeated_paths.update(known[1].paths)
            # Every task may have this object, so its many paths are counted only once.
            is_small = len(known[1].paths) < 8
            return known[1] if is_small else known[1]._replace(paths=())
        self._known[id(value)] = value, of_bytes(f"a cycle to {type(value).__name__}")
        self._known[id(value)] = value, (digest := self._of_new(value))
        if id(value) in self._met_again:
            self.repeated_paths.update(digest.paths)
        return digest

    def _of_text(self, text: str) -> Digest:
        if len(text) >= 32:
            text = TOKEN.sub(lambda found: "" if self._is_random(found[0]) else found[0], text)
        may_be_a_path = len(text) < 4096 and ("/" in text or "." in text) and "\n" not in text
        return Digest(of_bytes(f"'{text}").hash, (text,) if may_be_a_path else ())

    def _is_random(self, token: str) -> bool:
        """Locks and xarray's file managers each carry a new UUID."""
        return token in self._tokens or bool(self._library_depth and _UUID.fullmatch(token))

    def _of_new(self, value: Any) -> Digest:
        kind = type(value)
        if kind in (list, tuple):
            return combine(kind.__name__, map(self.of, value))
        if kind in (set, frozenset):
            return combine("set", sorted(map(self.of, value), key=lambda each: each.hash))
        if kind is dict:
            items = (combine("", map(self.of, item)) for item in value.items())
            return combine("dict", sorted(items, key=lambda each: each.hash))
        if kind in (bytes, bytearray):
            return of_bytes("bytes", value)
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if isinstance(value, type):
            return self._of_class(value)
        if isinstance(value, types.ModuleType):
            return of_bytes(f"module {value.__name__}")
        if isinstance(value, types.CodeType):
            return self._of_code(value)
        if isinstance(value, fsspec.AbstractFileSystem):
            # Not its options: credentials change from run to run.
            return of_bytes(f"file system {kind.__name__}")._replace(
                fs=getattr(value, "sync_fs", value)
            )
        if isinstance(value, os.PathLike) and library_of(value) == "pathlib":
            return self._of_text(str(value))
        if isinstance(array := as_numpy(value), np.ndarray) and type(array) is np.ndarray:
            return self._of_array(array)
        if library_of(value) == "pandas" and hasattr(value, "memory_usage"):
            return self._of_pandas(value)
        return self._of_object(value)

    def _of_array(self, array: Any) -> Digest:
        label = f"array {array.dtype} {array.shape}"
        if array.dtype.hasobject or array.dtype.kind == "U":
            return combine(label, map(self.of, array.ravel().tolist()))
        return of_bytes(label, np.ascontiguousarray(array).reshape(-1).view("u1"))

    def _of_pandas(self, table: Any) -> Digest:
        """Its pickle has caches, and the layout of its blocks."""
        if table.ndim == 2:
            columns = (self._of_column(column) for _, column in table.items())
            return combine("frame", [self._of_column(table.index), *columns])
        index = [self._of_column(table.index)] if hasattr(table, "index") else []
        return combine("series", [*index, self._of_column(table)])

    def _of_column(self, column: Any) -> Digest:
        label = f"column {getattr(column, 'name', None)!r} {column.dtype}"
        values = np.asarray(column)
        if not (values.dtype.hasobject and len(values) and isinstance(values[0], str)):
            return combine(label, [self._of_array(values)])
        # Text is hashed whole, and is looked at for files only if it begins with one.
        paths = [each for each in values if isinstance(each, str)] * os.path.isfile(values[0])
        return of_bytes(label, repr(values.tolist()).encode())._replace(paths=tuple(paths))

    def _of_object(self, value: Any) -> Digest:
        # Decorators that are objects, as caches and properties are.
        for kind, inner in _WRAPPERS:
            if isinstance(value, kind):
                return self.of(getattr(value, inner))
        if "__wrapped__" in getattr(value, "__dict__", ()):
            return self.of(value.__wrapped__)
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # A lock, a file or a connection: only its kind can be compared.
            return self.of(type(value))
        if isinstance(reduced, str):
            return of_bytes(f"global {reduced}")
        is_library = not is_own_module(type(value).__module__)
        is_library &= library_of(value) not in ("functools", "toolz", "collections", "builtins")
        parts = [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
        self._library_depth += is_library
        try:
            return combine("object", map(self.of, parts))
        finally:
            self._library_depth -= is_library

    def _of_function(self, function: types.FunctionType) -> Digest:
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                cells.append(cell.cell_contents)
        name = function.__qualname__
        if not _is_own_file(function.__code__.co_filename):
            # A decorator's closure has the user's function. Its other state may be a cache.
            inner = [getattr(function, "__wrapped__", None), *filter(callable, cells)]
            inner += getattr(function, "registry", {}).values()
            plain = [each for each in cells if type(each) in (*_ATOMS, str, tuple)]
            return combine(f"{function.__module__}.{name}", map(self.of, [*inner, *plain]))
        bound = [function.__defaults__, function.__kwdefaults__, cells]
        code = self._of_code(function.__code__, function.__doc__)
        self.definitions[f"the code of {name}"].append(code)
        self.definitions[f"the values that {name} was defined with"].append(self._outside(bound))
        self._note_globals(function.__globals__, function.__code__)
        return of_bytes(f"function {name}")._replace(own_name=name)

    def _outside(self, value: Any) -> Digest:
        """The user's own value, even if a library's object led to it."""
        depth, self._library_depth = self._library_depth, 0
        try:
            return self.of(value)
        finally:
            self._library_depth = depth

    def _note_globals(self, namespace: dict[str, Any], code: types.CodeType) -> None:
        """Also what it reaches through the user's modules, as in `helpers.clean`."""
        loaded, others = _names_in(code)
        imported = (vars(sys.modules[name]) for name in others if _is_imported_own(name))
        namespaces, seen = [*imported, namespace], set[int]()
        while namespaces:
            if id(own := namespaces.pop()) in seen:
                continue
            seen.add(id(own))
            for name in loaded if own is namespace else others:
                value = _used_part(own.get(name), loaded[name] if own is namespace else {None})
                if isinstance(value, types.ModuleType) and is_own_module(value.__name__):
                    namespaces.append(vars(value))
                elif name in own and not name.startswith("__"):
                    label = f"the global {name}"
                    if (digest := self._outside(value)) not in self.definitions[label]:
                        self.definitions[label].append(digest)

    def _of_code(self, code: types.CodeType, docstring: str | None = None) -> Digest:
        constants = [None if c is docstring else c for c in code.co_consts]
        names = of_bytes(
            repr((code.co_names, code.co_argcount, code.co_kwonlyargcount)), code.co_code
        )
        return combine("code", [names, *map(self._outside, constants)])

    def _of_class(self, cls: type) -> Digest:
        if not is_own_module(cls.__module__):
            return of_bytes(f"{cls.__module__}.{cls.__qualname__}")
        members = {name: each for name, each in vars(cls).items() if not _NOT_CODE.fullmatch(name)}
        digest = self._outside([cls.__bases__, members])
        self.definitions[f"the class {cls.__qualname__}"].append(digest)
        return of_bytes(f"class {cls.__qualname__}")._replace(own_name=cls.__qualname__)


def _is_imported_own(name: str) -> bool:
    return name != "__main__" and name in sys.modules and is_own_module(name)


def _used_part(value: Any, selectors: set[Any]) -> Any:
    """Of settings such as `args`, those that the code reads: others may be the cluster's size."""
    is_record = isinstance(value, _RECORDS) or dataclasses.is_dataclass(value)
    fields = value if type(value) is dict else getattr(value, "__dict__", {}) if is_record else {}
    kind = "item" if type(value) is dict else "attribute"
    if isinstance(value, type) or not all(s and s[0] == kind and s[1] in fields for s in selectors):
        return value
    return {name: fields[name] for _, name in selectors}


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[dict[str, set[Any]], list[str]]:
    """The globals that it reads; and its attributes and imports, which may be a module's.

    With each global are the attributes and constant items taken from it, or None for other uses.
    """
    loaded: dict[str, set[Any]] = collections.defaultdict(set)
    others, steps = [], list(dis.get_instructions(code))
    for at, each in enumerate(steps):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded[each.argval].add(_selector(*steps[at + 1 : at + 3]))
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_NAME", "IMPORT_FROM"):
            others.append(each.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner, more = _names_in(constant)
            others += more
            for name, selectors in inner.items():
                loaded[name] |= selectors
    return dict(loaded), list(dict.fromkeys(others))


def _selector(first: dis.Instruction, *second: dis.Instruction) -> tuple[str, Any] | None:
    if first.opname == "LOAD_ATTR":
        return "attribute", first.argval
    is_item = first.opname == "LOAD_CONST" and [s.opname for s in second] == ["BINARY_SUBSCR"]
    return ("item", first.argval) if is_item else None
