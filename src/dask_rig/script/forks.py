"""Giving a worker's forked child one namespace, though its functions came with many tasks."""

import functools
import gc
import itertools
import multiprocessing
import types
import warnings
from collections.abc import Iterator
from typing import Any

from dask_rig.script import received
from dask_rig.script.received import Namespace, Process, redirected
from dask_rig.script.versions import is_script

_SEARCH_DEPTH, _SEARCH_WIDTH = 6, 200


def choose_namespace(_: object) -> None:
    """In a forked child, adopt the namespace that its inherited code will write to.

    That code is what the process was given (a pool's initializer, say), or else the
    task that forked it, whose frames are still on the stack.
    """
    given = list(_script_functions_near(vars(multiprocessing.current_process())))
    candidates = itertools.chain((f.__globals__ for f in given), received.calling_namespaces())
    if Process.namespace is None:
        Process.namespace = next(candidates, {"__name__": "__main__"})
    # Python 3.13 warns when a generator's code is swapped for a plain function's.
    with warnings.catch_warnings(action="ignore"):
        for function in {*received.functions(), *given}:
            own = function.__globals__
            if is_script(own) and own is not Process.namespace and function not in redirected:
                _redirect(function, Process.namespace)


def _script_functions_near(root: Any) -> Iterator[types.FunctionType]:
    """Nearest first. Bounded, because a process may be given a whole data set."""
    level, seen = [root], set()
    for _ in range(_SEARCH_DEPTH):
        following = []
        for obj in level[: _SEARCH_WIDTH**2]:
            if id(obj) in seen or isinstance(obj, types.ModuleType | type):
                continue
            seen.add(id(obj))
            if not isinstance(obj, types.FunctionType):
                is_long = isinstance(obj, list | tuple | dict | set) and len(obj) > _SEARCH_WIDTH
                following += [] if is_long else gc.get_referents(obj)
            elif is_script(obj.__globals__):
                yield obj
        level = following


def _redirect(function: types.FunctionType, namespace: Namespace) -> None:
    """Make an inherited function that came with another task run in the shared namespace.

    Its globals cannot be changed, and anything may refer to it, so its code is swapped
    for a call to a copy. They join the namespace only if it is ever called.
    """
    copy = types.FunctionType(function.__code__, namespace, None, None, function.__closure__)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    own_globals = function.__globals__

    @functools.cache
    def joined() -> types.FunctionType:
        namespace.update({k: v for k, v in own_globals.items() if k not in namespace})
        return copy

    code = _forwarding_code(len(function.__closure__ or ()))
    constants = tuple(joined if constant == "joined" else constant for constant in code.co_consts)
    function.__code__ = code.replace(co_consts=constants)
    vars(function).setdefault("__wrapped__", copy)
    redirected[function] = joined


@functools.cache
def _forwarding_code(cells: int) -> types.CodeType:
    """A function's code must have as many free variables as the function has cells."""
    names = "".join(f"c{n}, " for n in range(cells))
    made: Namespace = {}
    exec(
        f"def outer({names}):\n"
        f"    def forward(*args, **kwargs):\n"
        f"        joined, _ = 'joined', lambda: ({names})\n"
        f"        return joined()(*args, **kwargs)\n"
        f"    return forward",
        made,
    )
    code: types.CodeType = made["outer"](*range(cells)).__code__
    return code
