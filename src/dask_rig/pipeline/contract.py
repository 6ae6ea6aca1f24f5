"""What goes into and comes out of a step, for every kind of collection.

1. A step owns its batch: it gets a copy, down to the objects in its rows.
2. A step owns what it returns: the result is copied before the next call.
3. Calls to one instance never overlap (`instances`).
4. A result is cast to `meta` only where that keeps its values, or rounds one float type to
   another. Anything else is an error that gives a `meta` which fits.
5. No row gets the label of another row.

`BatchFormat.apply` is the only caller of a step. A subclass supplies rules 4 and 5 for its kind.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from dask_rig.errors import OptionError, RigError
from dask_rig.pipeline.copying import copy_of
from dask_rig.rows import count_rows, slice_rows

Step = Callable[[Any], Any]


class BatchFormat(ABC):
    """Made in the client from `meta`, and used in the worker."""

    def apply(self, step: Step, partition: Any, start: int, stop: int) -> Any:
        rows = self.slice(partition, start, stop)
        return self.conform(step(self.copy(rows)), rows)

    def count(self, partition: Any) -> int:
        return count_rows(partition)

    def slice(self, partition: Any, start: int, stop: int) -> Any:
        return slice_rows(partition, start, stop)

    def copy(self, rows: Any) -> Any:
        return copy_of(rows)

    @abstractmethod
    def conform(self, result: Any, rows: Any) -> Any:
        """A copy of what the step returned for these rows, as `meta` promised it."""

    @abstractmethod
    def concat(self, results: list[Any], partition: Any) -> Any:
        """The output partition. An empty input partition has no results."""


def needs_meta(example: str) -> OptionError:
    return OptionError(
        "map_batches never runs the step here, so it cannot know what the step returns; "
        f"give meta, as in meta={example}, or meta=data if the result is like the input"
    )


def unlike_meta(returned: str, promised: str, fix: str) -> RigError:
    return RigError(f"the step returned {returned}, where meta has {promised}; {fix}")
