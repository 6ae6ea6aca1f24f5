"""Preparing a worker, a rank, or a child of either, none of which runs the script."""

import copyreg
import multiprocessing
import multiprocessing.util
import pickle
import sys
import types
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

from dask_rig._upstream import cloudpickle as upstream
from dask_rig._upstream import patches
from dask_rig.import_hooks import when_imported
from dask_rig.script import client, forks, main_module, pickling, received, versions
from dask_rig.script.pickling import around
from dask_rig.script.received import Process

if TYPE_CHECKING:
    from distributed import Client, Security


def prepare_worker() -> None:
    Process.runs_script = False
    main_module.install()
    patches.apply(
        patches.CLOUDPICKLE_REBUILDING,
        upstream.module,
        _function_setstate=around(_fill_function),
        _class_setstate=around(_fill_class),
        _make_typevar=around(_make_typevar),
    )
    _prepare_for_children()


def prepare_rank() -> None:
    """As under torchrun, it has one set of globals."""
    Process.namespace = {"__name__": "__main__"}
    prepare_worker()


def use_scheduler(address: str, security: "Security", server_hostname: str | None = None) -> None:
    """Where this process and its children look up the script's names."""
    main_module.update_origin(contact=pickle.dumps((address, security, server_hostname)))


def dumps_call(submitter: "Client", function: Callable[..., Any], args: Any, kwargs: Any) -> bytes:
    """For a rank to load with pickle. Unlike the script's globals, arguments must travel."""
    pickled = pickling.dumps((function, args, kwargs), whole=(args, kwargs), with_file_names=True)
    return pickle.dumps(_Call(_load_call, pickled, client.note_submission(submitter)))


def _load_call(pickled: bytes, submission: client.Submission) -> Any:
    main_module.update_origin(submission=submission)
    return pickling.loads(pickled)


class _Call:
    """Unpickling this calls the function."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _ChildSetup:
    """Unpickled in each child that is not a fork, before what that child is to run."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _prepare_child, (main_module.origin(),)


def _prepare_child(origin: main_module.Origin) -> _ChildSetup:
    if Process.namespace is None:
        main_module.update_origin(**origin._asdict())
        if (main := sys.modules["__main__"]).__name__ == "__mp_main__":
            # Its parent runs a whole script, which multiprocessing has now run here too.
            Process.namespace = vars(main)
            _prepare_for_children()
        else:
            prepare_rank()
    return _ChildSetup()


def _prepare_for_children() -> None:
    patches.apply(patches.CHILD_PICKLING)
    # Every Process, loky's included, takes a copy of this.
    vars(multiprocessing.current_process())["_config"]["dask_rig"] = _ChildSetup()
    multiprocessing.util.register_after_fork(Process, forks.choose_namespace)

    def extend(pickler: Any) -> None:
        pickler.reducer_override = _reduce_for_child

    extend(ForkingPickler)
    when_imported("joblib.pool", lambda: extend(sys.modules["joblib.pool"].CustomizablePickler))


def _reduce_for_child(_: object, obj: Any) -> Any:
    if not versions.is_definition(obj):
        return NotImplemented
    # With these a closure may hold whatever multiprocessing can send, such as a pipe.
    reducers = ForkingPickler(types.SimpleNamespace(write=len)).dispatch_table
    return pickling.loads, (pickling.dumps(obj, reducers),)


# What follows lets plain pickle save what cloudpickle has rebuilt.


def _fill_function(usual: Callable[..., None], function: types.FunctionType, state: Any) -> None:
    usual(function, state)
    if function.__module__ == "__main__" or versions.is_script(function.__globals__):
        received.note(function)


def _make_typevar(usual: Callable[..., Any], *args: Any) -> Any:
    variable = usual(*args)
    variable.__module__ = "__main__"  # It would claim to be cloudpickle's.
    return variable


def _fill_class(usual: Callable[..., Any], cls: Any, state: Any) -> Any:
    usual(cls, state)
    if cls.__module__ == "__main__":
        received.note(cls)
    # It keeps its slots in a `__dict__`, which the script's own class cannot load.
    methods = "__reduce__", "__reduce_ex__", "__getstate__"
    is_ordinary = all(getattr(cls, name) is getattr(object, name) for name in methods)
    if is_ordinary and getattr(cls, "__slots__", None) and not hasattr(cls, "__setstate__"):
        copyreg.pickle(cls, _with_slots_apart)
    return cls


def _with_slots_apart(obj: Any) -> Any:
    make, args, state, *items = obj.__reduce_ex__(2)
    if isinstance(state, tuple):
        attributes, slots = state
        state = {k: v for k, v in (attributes or {}).items() if k not in slots} or None, slots
    return make, args, state, *items
