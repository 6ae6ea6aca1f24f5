"""A `__main__` for a process that has not run the script.

Plain pickle looks there for the script's names, when it saves as well as when it loads.
"""

import builtins
import importlib
import sys
import threading
import types
from typing import TYPE_CHECKING, Any, NamedTuple

from dask_rig._upstream.clients import running_task
from dask_rig.script import pickling, received
from dask_rig.script.client import Answer, Question, Submission, is_dask_pickling

if TYPE_CHECKING:
    from dask.typing import Key

_UNKNOWN = (
    "no connected script that has imported dask_rig defines it at its top level; import dask_rig "
    "in the script, or define the name in a module that workers can import"
)


class Origin(NamedTuple):
    """How to reach the script, and on whose behalf. A child takes its parent's."""

    #: The scheduler's address, the keys and the TLS name. Pickled, since few children need Dask.
    contact: bytes | None = None
    key: "Key | None" = None
    submission: Submission | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.task: object = None
        #: What that task has been told, so that it asks once for each name.
        self.answers: dict[object, Any] = {}
        self.loading: set[str] = set()
        self.last_error = "a placeholder for your script"


class _Unavailable(NamedTuple):
    problem: str


_thread = _Thread()
_origin = Origin()


def update_origin(**fields: Any) -> None:
    global _origin
    _origin = _origin._replace(**fields)


def origin() -> Origin:
    task = running_task()
    return _origin._replace(key=task[0]) if task else _origin


def _get(name: str) -> Any:
    if (copy := received.being_saved(name)) is not None:
        return copy
    if (name.startswith("__") and name.endswith("__")) or is_dask_pickling.get():
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    namespaces = list(received.calling_namespaces())
    depth = next((n for n, each in enumerate(namespaces) if name in each), None)
    # The script must hear of a cached function that loads a name which did not come with it.
    caches, task = tuple(received.caches_running_in(namespaces[:depth])), running_task()
    if task is None or task != _thread.task:
        _thread.task, _thread.answers = task, {}
    if (name, caches) not in (answers := _thread.answers) and (depth is None or caches):
        answers[name, caches] = _fetch(name, caches)
    if depth is not None:
        return namespaces[depth][name]
    if type(value := answers[name, caches]) is _Unavailable:
        _thread.last_error = f"{name!r} cannot be had from your script: {value.problem}"
        raise AttributeError(_thread.last_error)
    if task is None and namespaces and not caches:
        namespaces[-1][name] = value
    return value


def _fetch(name: str, caches: tuple[str, ...]) -> Any:
    contact, key, submission = origin()
    if name in _thread.loading:
        return _Unavailable("it is pickled as a reference to itself; define it in a module")
    answer = Answer()
    if contact is not None:
        from dask_rig.script import lookup

        answer = lookup.ask(contact, Question(name, caches), key, submission)
    if answer.pickled is None:
        unavailable = _Unavailable(answer.problem or _UNKNOWN)
        # A script that cannot be asked may have sent it by value.
        return unavailable if answer.is_final else next(received.latest(name), unavailable)
    _thread.loading.add(name)
    try:
        return pickling.loads(answer.pickled)
    except Exception as error:
        return _Unavailable(f"it cannot be loaded here ({error!r}); define it in a module")
    finally:
        _thread.loading.discard(name)


class _Names(dict[str, Any]):
    """Annotations written as text are evaluated in this."""

    def __missing__(self, name: str) -> Any:
        if hasattr(builtins, name):
            raise KeyError(name)
        try:
            return _get(name)
        except AttributeError:
            raise KeyError(name) from None


def install() -> None:
    """In place of the present `__main__`, whose names are not the script's."""
    names = _Names(vars(types.ModuleType("__main__")))

    class Main(types.ModuleType):
        __dict__ = property(lambda _: names)
        #: Its code is still running.
        _replaced = sys.modules["__main__"]

        def __getattr__(self, name: str) -> Any:
            return names[name] if name in names else _get(name)

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            names[name] = value

        def __delattr__(self, name: str) -> None:
            if name not in names:
                raise AttributeError(name)
            del names[name]
            vars(types.ModuleType)["__dict__"].__get__(self).pop(name, None)

        def __reduce__(self) -> tuple[Any, ...]:
            return importlib.import_module, ("__main__",)

        def __repr__(self) -> str:
            # Pickle drops our AttributeError for one of its own, which shows the module.
            return f"<module '__main__': {_thread.last_error}>"

    sys.modules["__main__"] = sys.modules["__mp_main__"] = Main("__main__")
