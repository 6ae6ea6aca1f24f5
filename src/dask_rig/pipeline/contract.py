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

    def apply(self, step: Step, rows: Any) -> Any:
        return self.conform(step(self.copy(rows)), rows)

    def count(self, partition: Any) -> int:
        return count_rows(partition)

    def slice(self, partition: Any, start: int, stop: int) -> Any:
        return slice_rows(partition, start, stop)

    def copy(self, rows: Any) -> Any:
        return copy_of(rows)

    def describe(self, row: Any) -> tuple[Any, Any]:
        """The label and the values of a slice of one row."""
        return None, row[0]

    def fill(self, row: Any) -> Any:
        """The result for a bad row, or None if it is left out."""
        return None

    @abstractmethod
    def conform(self, result: Any, rows: Any) -> Any:
        """A copy of what the step returned for these rows, as `meta` promised it."""

    @abstractmethod
    def concat(self, results: list[Any], partition: Any) -> Any:
        """The output partition. `partition` has just the rows that gave these results."""


def check_fill_value(given: Any, max_bad_rows: float, keeps_rows: bool) -> None:
    if keeps_rows and max_bad_rows and given is None:
        raise OptionError(
            "an array cannot leave a bad row out, so max_bad_rows needs a value to put in its "
            "place; give fill_value, as in fill_value=np.nan"
        )
    if given is not None and not (keeps_rows and max_bad_rows):
        raise OptionError(
            "fill_value stands in for the bad rows of an array or an xarray object; give "
            "max_bad_rows with those, and no fill_value with a dataframe or a bag"
        )


def needs_meta(example: str) -> OptionError:
    return OptionError(
        "map_batches never runs the step here, so it cannot know what the step returns; "
        f"give meta, as in meta={example}, or meta=data if the result is like the input"
    )


def unlike_meta(returned: str, promised: str, fix: str) -> RigError:
    return RigError(f"the step returned {returned}, where meta has {promised}; {fix}")
