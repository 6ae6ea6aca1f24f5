"""How a step gets from the client to a worker, where its instances are made."""

import copy
import pickle
import sys
import threading
import traceback
from abc import ABC, abstractmethod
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
    batch_size: int | None
    #: The arguments that were futures or collections.
    computed: dict[int | str, Any] = field(repr=False)
    #: `write` adds it.
    log: BadRowLog | None = None

    def __sizeof__(self) -> int:
        return len(self.pickled_step)

    @property
    def partitions(self) -> int:
        """How many this run computes, at most."""
        return self.log.partitions if self.log else self.placement.partitions

    def make_format(self) -> BatchFormat:
        made: BatchFormat = pickle.loads(self.pickled_format)
        return made


class Instance(ABC):
    """A step that has been made. One task at a time calls it."""

    @abstractmethod
    def call(self, rows: Any) -> Any:
        """The step's result for these rows, under the contract."""

    @abstractmethod
    def stack(self) -> str:
        """Of the call that is under way, for another thread."""

    def make_ready(self) -> None:  # noqa: B027
        """After a call that failed."""

    def memory_outside(self) -> int:
        """The bytes that it holds in another process."""
        return 0

    def close(self) -> None:  # noqa: B027
        pass


class LocalInstance(Instance):
    def __init__(self, factory: StepFactory, is_only_one: bool) -> None:
        step, arguments = pickle.loads(factory.pickled_step)
        if isinstance(step, type):
            for at, value in factory.computed.items():
                arguments[at] = value if is_only_one else _own_copy(value)
            named = {at: value for at, value in arguments.items() if isinstance(at, str)}
            step = step(*(arguments[at] for at in range(len(arguments) - len(named))), **named)
        self._step, self._format, self._thread = step, factory.make_format(), 0

    def call(self, rows: Any) -> Any:
        self._thread = threading.get_ident()
        return self._format.apply(self._step, rows)

    def stack(self) -> str:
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
