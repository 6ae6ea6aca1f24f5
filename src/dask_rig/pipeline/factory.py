"""How a step gets from the client to a worker, where its instances are made and called."""

import copy
import functools
import pickle
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dask_rig.pipeline.bad_rows import BadRowLog
from dask_rig.pipeline.contract import BatchFormat
from dask_rig.pipeline.placement import StepPlacement


@dataclass(eq=False)
class StepFactory:
    """The one input that all of a step's tasks share, so it travels once to each worker.

    It holds bytes, so that only the workers that run the step import what the step needs.
    """

    placement: StepPlacement
    #: The step, and its arguments by position or by name.
    pickled_step: bytes = field(repr=False)
    pickled_format: bytes = field(repr=False)
    #: The arguments that were futures or collections.
    computed: dict[int | str, Any] = field(repr=False)
    #: `write` adds it.
    log: BadRowLog | None = None

    def __sizeof__(self) -> int:
        return len(self.pickled_step)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "format"}

    @property
    def partitions(self) -> int:
        """How many this run computes, at most."""
        return self.log.partitions if self.log else self.placement.partitions

    @functools.cached_property
    def format(self) -> BatchFormat:
        made: BatchFormat = pickle.loads(self.pickled_format)
        return made

    def make_step(self, is_only_one: bool = True) -> Any:
        step, arguments = pickle.loads(self.pickled_step)
        if not isinstance(step, type):
            return step
        for at, value in self.computed.items():
            arguments[at] = value if is_only_one else _own_copy(value)
        named = {at: value for at, value in arguments.items() if isinstance(at, str)}
        return step(*(arguments[at] for at in range(len(arguments) - len(named))), **named)


@dataclass(eq=False)
class Call:
    """One call of a step. It ends with a result under the contract, or with an error."""

    factory: StepFactory
    rows: Any
    on_end: Callable[["Call"], None]
    #: None until the step has it.
    began: float | None = None
    seconds: float = 0.0
    result: Any = None
    error: Exception | None = None

    def end(self, result: Any = None, error: Exception | None = None) -> None:
        self.seconds = time.monotonic() - (self.began or time.monotonic())
        self.rows, self.result, self.error = None, result, error
        self.on_end(self)


class Instance(ABC):
    """A step that has been made."""

    #: How many calls one task may have started, and not yet seen end.
    most_calls = 1

    @abstractmethod
    def start(self, call: Call) -> None:
        """It may end before this returns."""

    @abstractmethod
    def stack(self, call: Call) -> str:
        """Of a call that is under way, for another thread."""

    def cancel(self, call: Call) -> None:  # noqa: B027
        pass

    def make_ready(self) -> None:  # noqa: B027
        """Before each call, and while calls are awaited. It raises if no call can end."""

    def memory_outside(self) -> int:
        """The bytes that it holds in another process."""
        return 0

    def close(self) -> None:  # noqa: B027
        pass


class BlockingInstance(Instance):
    """One task at a time calls it."""

    @abstractmethod
    def call(self, factory: StepFactory, rows: Any) -> Any: ...

    def start(self, call: Call) -> None:
        call.began = time.monotonic()
        try:
            result = self.call(call.factory, call.rows)
        except Exception as error:
            call.end(error=error)
        else:
            call.end(result)


class LocalInstance(BlockingInstance):
    def __init__(self, factory: StepFactory, is_only_one: bool) -> None:
        self._step, self._thread = factory.make_step(is_only_one), 0

    def call(self, factory: StepFactory, rows: Any) -> Any:
        self._thread = threading.get_ident()
        return factory.format.apply(self._step, rows)

    def stack(self, call: Call | None = None) -> str:
        frame = sys._current_frames().get(self._thread)  # noqa: SLF001
        frames = traceback.extract_stack(frame) if frame else []
        ours = [at for at, each in enumerate(frames) if each.filename == __file__]
        return "".join(traceback.format_list(frames[max(ours, default=0) + 2 :])).rstrip()


def _own_copy(argument: Any) -> Any:
    """Instances that shared a scattered tokenizer would call it at once. Arrays are only data."""
    if isinstance(argument, np.ndarray):
        return argument
    try:
        return copy.deepcopy(argument)
    except TypeError:  # It has a lock or a connection, so it was made to be shared.
        return argument
