"""The script's side of Dask: what its messages carry, and its answers to workers' look-ups."""

import asyncio
import contextlib
import contextvars
import functools
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

from dask_rig._upstream import clients, patches
from dask_rig.errors import name_the_host
from dask_rig.script import pickling, versions
from dask_rig.script.pickling import around
from dask_rig.script.received import Process

if TYPE_CHECKING:
    from distributed import Client

#: A client that is subscribed to this answers look-ups.
TOPIC = "dask-rig-script"
_SCALARS = int, float, str, bool, type(None)

#: Set while Dask tries plain pickle, which need look nothing up, since cloudpickle comes next.
is_dask_pickling = contextvars.ContextVar("is_dask_pickling", default=False)


class Submission(NamedTuple):
    client: str
    #: Dask's id for it, which ends in its number.
    stimulus_id: str


class Question(NamedTuple):
    name: str
    #: The tokens of the cached functions that are loading it.
    caches: tuple[str, ...]


class Answer(NamedTuple):
    """With neither pickle nor problem, the script has no such name."""

    pickled: bytes | None = None
    problem: str | None = None
    #: Whether a copy that the asker has by that name may be the wrong one.
    is_final: bool = False


def patch_distributed() -> None:
    # These are imported. This module must not import them, or it would be half imported now.
    modules = sys.modules
    patch = patches.SCRIPT_IN_MESSAGES
    patches.apply(patch, modules["distributed.protocol.pickle"], dumps=around(_dumps))
    patches.apply(patch, modules["distributed.scheduler"], deserialize=around(_load_graph))
    patches.apply(patch, modules["dask._expr"].SingletonExpr, __new__=around(_make_expression))
    client_class = modules["distributed"].Client
    patches.apply(patches.SCRIPT_LOOK_UP, client_class, _send_to_scheduler=around(_send))


def _dumps(usual: Any, value: Any, *, buffer_callback: Any = None, **options: Any) -> Any:
    buffers: list[pickle.PickleBuffer] = []
    collect = buffer_callback and buffers.append
    token = is_dask_pickling.set(True)
    try:
        result = usual(value, buffer_callback=collect, **options)
    finally:
        is_dask_pickling.reset(token)
    if clients.may_skip_cloudpickle(value) and b"__main__" in result:
        buffers.clear()
        protocol = options.get("protocol") or pickle.HIGHEST_PROTOCOL
        result = cloudpickle.dumps(value, protocol, collect if protocol >= 5 else None)
    for buffer in buffers:
        buffer_callback(buffer)
    return result


def _load_graph(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = versions.wants_copies.set(True)
    try:
        return usual(*args, **kwargs)
    except ModuleNotFoundError as error:
        name_the_host(error)
        raise
    finally:
        versions.wants_copies.reset(token)


def _make_expression(usual: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """For an equal expression, Dask would give the scheduler the script's own."""
    make = sys.modules["dask._expr"].Expr.__new__ if versions.wants_copies.get() else usual
    return make(cls, *args, **kwargs)


def _send(usual: Callable[..., None], client: "Client", message: dict[str, Any]) -> None:
    if Process.runs_script and message["op"] == "update-graph":
        message["stimulus_id"] = note_submission(client).stimulus_id
    elif Process.runs_script and message["op"] == "subscribe-topic":
        _subscribe(client)  # Each client subscribes to Dask's own topics as it starts.
    usual(client, message)


def note_submission(client: "Client") -> Submission:
    _subscribe(client)
    return Submission(client.id, f"update-graph-{client.id}-{_assignments.next_submission()}")


def _subscribe(client: "Client") -> None:
    if not clients.is_subscribed(client, TOPIC):
        client.subscribe_topic(TOPIC, functools.partial(_reply, weakref.ref(client)))


async def _reply(reference: "weakref.ref[Client]", event: tuple[float, Any]) -> None:
    request, question, stimulus_id = event[1]
    reply = await asyncio.to_thread(answer, Question(*question), stimulus_id)
    if (client := reference()) and client.scheduler:
        with contextlib.suppress(OSError):
            await client.scheduler.rig_script_answer(request=request, **reply._asdict())


def answer(question: Question, stimulus_id: str | None) -> Answer:
    if (name := question.name) not in (names := vars(sys.modules["__main__"])):
        return Answer()
    try:
        pickled = pickling.dumps(value := names[name])
        digest, used = versions.examine(value, with_loaded=False)
    except Exception as error:
        return Answer(problem=f"it cannot be pickled ({error}); define it in a module instead")
    since = _assignments.since(int(stimulus_id.rpartition("-")[2])) if stimulus_id else set()
    changed = sorted(since & {name, *used})
    for token in question.caches:
        versions.loaded_by.setdefault(token, {}).setdefault(name, "" if changed else digest)
    if not changed:
        return Answer(pickled)
    problem = (
        f"the script has assigned to {', '.join(changed)} since this task was submitted; use the "
        f"name {name} in the task's function, so that it travels with the task, or wait for the "
        "task first"
    )
    return Answer(problem=problem, is_final=True)


def _mark_of(value: object) -> object:
    if type(value) is types.FunctionType:
        return weakref.ref(value)  # A later definition often gets an earlier one's address.
    return value if type(value) in _SCALARS else id(value)


class _Assignments:
    """When each of the script's globals was last assigned to. It keeps none of them alive."""

    def __init__(self) -> None:
        self._lock, self._submissions = threading.Lock(), 0
        self._marks: dict[str, object] = {}
        #: The number of the first submission that saw its present value.
        self._first_seen: dict[str, int] = {}

    def next_submission(self) -> int:
        with self._lock:
            self._submissions += 1
            names = vars(sys.modules["__main__"]).copy()
            marks = {name: _mark_of(value) for name, value in names.items()}
            if marks != self._marks:
                changed = (item[0] for item in marks.items() if item not in self._marks.items())
                self._first_seen.update(dict.fromkeys(changed, self._submissions))
                self._marks = marks
            return self._submissions

    def since(self, submission: int) -> set[str]:
        self.next_submission()
        return {name for name, seen in self._first_seen.copy().items() if seen > submission}


_assignments = _Assignments()
