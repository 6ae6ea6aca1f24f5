"""What the function in a rank can ask and say."""

import math
import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from distributed.protocol.serialize import serialize_bytes

from dask_rig.errors import GangError
from dask_rig.gang.messages import Progress, Report, Saving, Watching
from dask_rig.gang.shard import Shard
from dask_rig.gang.stopping import Stopping
from dask_rig.process.channel import Channel
from dask_rig.rows import library_of

_PROGRESS_SECONDS = 0.2


@dataclass(frozen=True)
class Rank:
    rank: int
    local_rank: int
    size: int
    #: 0 at first, and one more each time that the gang starts again.
    attempt: int
    #: This rank's part of `data`, or None.
    shard: Shard | None
    #: The number of ranks on its host.
    local_size: int = 1

    @property
    def stopping(self) -> bool:
        """Whether the gang has notice to save and return, as at a pre-emption.

        The ranks get it moments apart. Those that take steps together use `should_stop`.
        """
        return _heed(_watch("stopping").has_notice)

    def should_stop(self) -> bool:
        """Whether to save and return now. Call it once in each step, in every rank.

        After a notice it becomes true at the same call in all the ranks.
        """
        return _heed(_watch("should_stop").should_stop())


@dataclass
class _State:
    rank: Rank | None = None
    worker: Channel | None = None
    pid: int = 0
    rendezvous: Any = None
    stopping: Stopping = field(default_factory=Stopping)
    is_watching: bool = False
    is_saving: bool = False
    progressed_at: float = -math.inf


state = _State()
_sending = threading.Lock()


def current() -> Rank:
    """The rank that this code runs in."""
    if state.rank is None:
        raise GangError("this is not a rank; call it inside the function given to gang.run")
    return state.rank


def is_rank() -> bool:
    return state.pid == os.getpid()


def report(**values: Any) -> None:
    """Send values to the client's stream of reports. One-element tensors go as numbers."""
    _require_the_rank("gang.report")
    send(Report(serialize_bytes(_plain(values), on_error="raise")))


def note_progress() -> None:
    """For a training loop of ours, so that `stall` needs no reports from the user."""
    if (now := time.monotonic()) > state.progressed_at + _PROGRESS_SECONDS:
        state.progressed_at = now
        send(Progress())


def _watch(what: str) -> Stopping:
    _require_the_rank(what)
    if not state.is_watching:
        state.is_watching = True
        send(Watching())
    return state.stopping


def _heed(must_stop: bool) -> bool:
    if must_stop and not state.is_saving:
        state.is_saving = True
        send(Saving())
    return must_stop


def _require_the_rank(what: str) -> None:
    current()
    if not is_rank():
        raise GangError(f"{what} works in the rank itself, not in its child processes")


def _plain(value: Any) -> Any:
    """So that a client needs no GPU to read it, and for numbers, no torch."""
    if type(value) is dict:
        return {name: _plain(member) for name, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    is_tensor = hasattr(value, "__dlpack__") and library_of(value) not in ("numpy", "pyarrow")
    shape = getattr(value, "shape", None) if hasattr(value, "item") else None
    if isinstance(shape, tuple) and (not shape or (is_tensor and math.prod(shape) == 1)):
        return value.item()
    return value.detach().cpu() if library_of(value) == "torch" and is_tensor else value


def send(message: tuple[object, ...]) -> None:
    assert state.worker is not None
    if is_rank():
        with _sending:
            state.worker.send(message)
