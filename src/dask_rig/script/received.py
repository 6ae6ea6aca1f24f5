"""What has come from the script by value, to a worker, a rank or a child of either."""

import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from dask_rig.script import versions, wrappers

Namespace = dict[str, Any]

# A lambda or a local function shares its name with others, which may all be in use.
_KEPT_UNDER_A_SHARED_NAME = 8


class Process:
    #: False in a worker, a rank or a child of either.
    runs_script = True
    #: The one set of globals of a rank or child. A worker's tasks each have their own, as in Dask.
    namespace: Namespace | None = None


#: Functions in a fork that forward to a copy, which is the one to send.
redirected: dict[types.FunctionType, Callable[[], types.FunctionType]] = {}

_by_name: "dict[str, weakref.WeakValueDictionary[int, Any]]" = {}
#: By name and token. This keeps a cache between tasks; an older version goes with its last task.
_kept: dict[str, dict[str, Any]] = {}


def note(copy: Any) -> None:
    """`copy` is a function, a class or a cached function."""
    if Process.runs_script:
        return
    copies = _by_name.setdefault(copy.__qualname__, weakref.WeakValueDictionary())
    if id(copy) not in copies:
        # A string that nothing else has, for `being_saved`.
        copy.__qualname__ = "".join([copy.__qualname__, ""])
        copies[id(copy)] = copy


def keep(wrapper: Any, name: str, version: str) -> None:
    if Process.runs_script:
        return
    most = 1 if name.replace(".", "_").isidentifier() else _KEPT_UNDER_A_SHARED_NAME
    kept = {**_kept.get(name, {}), versions.token_in(version): wrapper}
    _kept[name] = dict(list(kept.items())[-most:])
    if type(wrapper) in (wrappers.CachedFunction, types.FunctionType) and name != "<unnamed>":
        note(wrapper)


def caches_running_in(namespaces: list[Namespace]) -> list[str]:
    """The tokens of the cached functions that have one of these as their globals."""
    if Process.namespace is not None:
        return []  # A rank's or child's caches end with it.
    running = set(map(id, namespaces))
    kept = [each for by_token in list(_kept.values()) for each in by_token.items()]
    return [
        token
        for token, wrapper in kept
        if id(getattr(getattr(wrapper, "__wrapped__", None), "__globals__", None)) in running
    ]


def being_saved(name: str) -> Any:
    """Pickle looks an object up by the very string that is its `__qualname__`."""
    return next((copy for copy in _copies(name) if copy.__qualname__ is name), None)


def latest(name: str) -> Iterator[Any]:
    return itertools.chain(reversed(_kept.get(name, {}).values()), _copies(name))


def functions() -> list[types.FunctionType]:
    copies = itertools.chain.from_iterable(map(_copies, list(_by_name)))
    return [copy for copy in copies if type(copy) is types.FunctionType]


def _copies(name: str) -> Iterator[Any]:
    """Latest first. Unlike the dictionary's values, this is safe while another thread adds one."""
    references = _by_name[name].valuerefs() if name in _by_name else []
    return (copy for reference in reversed(references) if (copy := reference()) is not None)


def calling_namespaces() -> Iterator[Namespace]:
    """The globals of the script's functions that are running in this thread, innermost first."""
    frame: types.FrameType | None = sys._getframe()  # noqa: SLF001
    while frame is not None:
        # A module that was really run as `__main__` has a spec, even if that is None.
        if versions.is_script(frame.f_globals) and "__spec__" not in frame.f_globals:
            yield frame.f_globals
        frame = frame.f_back
