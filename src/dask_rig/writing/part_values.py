"""What one of a part's tasks hands to the next, and how that moves between workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pickle import PickleBuffer
from typing import Any, NamedTuple

import cloudpickle
from distributed.protocol.serialize import dask_deserialize, dask_serialize, pickle_loads

# Dask would send each buffer as a frame of its own, which for a small one costs more than a copy.
_SMALL_BYTES = 64 << 10


class Cost(NamedTuple):
    """Of a part: its longest task, its largest, and the rows that each step was given."""

    seconds: float = 0.0
    bytes: int = 0
    rows: Mapping[str, Sequence[int]] = {}

    def at_least(self, other: "Cost") -> "Cost":
        rows = {**self.rows, **other.rows}
        return Cost(max(self.seconds, other.seconds), max(self.bytes, other.bytes), rows)


@dataclass
class Values:
    #: Of the part so far.
    cost: Cost
    by_key: dict[Any, Any]
    #: Dask asks at every move, and measuring many small frames takes longer than moving them.
    size: int

    def __sizeof__(self) -> int:
        return self.size


def _frames_of(values: Values) -> tuple[dict[str, Any], list[Any]]:
    large: list[memoryview] = []

    def is_small(buffer: PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes > _SMALL_BYTES:
            large.append(view)
        return view.nbytes <= _SMALL_BYTES

    pickled = cloudpickle.dumps(values, 5, is_small)
    return {"writeable": [not view.readonly for view in large]}, [pickled, *large]


dask_serialize.register(Values, _frames_of)
dask_deserialize.register(Values, pickle_loads)
