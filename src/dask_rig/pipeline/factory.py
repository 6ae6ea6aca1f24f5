"""How a step gets from the client to a worker, where its instances are made."""

import copy
import pickle
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dask_rig.pipeline.contract import BatchFormat, Step


@dataclass(eq=False)
class StepFactory:
    """The one input that all of a step's tasks share, so it travels once to each worker.

    It holds bytes, so that only the workers that run the step import what the step needs.
    """

    #: The step, and its arguments by position or by name.
    pickled_step: bytes = field(repr=False)
    pickled_format: bytes = field(repr=False)
    batch_size: int | None
    #: The arguments that were futures or collections.
    computed: dict[int | str, Any] = field(repr=False)

    def __sizeof__(self) -> int:
        return len(self.pickled_step)

    def make_format(self) -> BatchFormat:
        made: BatchFormat = pickle.loads(self.pickled_format)
        return made

    def make_step(self, is_only_one: bool) -> Step:
        step, arguments = pickle.loads(self.pickled_step)
        if isinstance(step, type):
            for at, value in self.computed.items():
                arguments[at] = value if is_only_one else _own_copy(value)
            named = {at: value for at, value in arguments.items() if isinstance(at, str)}
            step = step(*(arguments[at] for at in range(len(arguments) - len(named))), **named)
        made: Step = step
        return made


def _own_copy(argument: Any) -> Any:
    """Instances that shared a scattered tokenizer would call it at once. Arrays are only data."""
    if isinstance(argument, np.ndarray):
        return argument
    try:
        return copy.deepcopy(argument)
    except TypeError:  # It has a lock or a connection, so it was made to be shared.
        return argument
