"""What goes into and comes out of a step, for every kind of collection.

1. A step owns its batch: it gets a copy, down to the objects in its rows.
2. A step owns what it returns: the result is copied before the next call.
3. Calls to one instance never overlap, unless it is async (`instances`).
4. A result is cast to `meta` only where that keeps its values, or rounds one float type to
   another. Anything else is an error that gives a `meta` which fits.
5. No row gets the label of another row.

Only `BatchFormat` calls a step. A subclass supplies rules 4 and 5 for its kind.
"""

import functools
import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dask_rig.errors import OptionError, RigError
from dask_rig.pipeline.copying import copy_of
from dask_rig.pipeline.spans import Span
from dask_rig.rows import concat_rows, count_rows, slice_rows, take_rows

Step = Callable[[Any], Any]


class Copied(NamedTuple):
    """A batch whose copy for the step has been made already."""

    rows: Any
    copy: Any


class BatchFormat(ABC):
    """Made in the client from `meta`, and used in the worker."""

    #: Whether it has no `meta`, and gives a list of what the first results were like.
    is_sample: ClassVar[bool] = False

    @property
    def keeps_rows(self) -> bool:
        """Whether each row is sure to give one row."""
        return False

    def apply(self, step: Step, rows: Any) -> Any:
        rows, own = rows if isinstance(rows, Copied) else (rows, self.copy(rows))
        result = step(own)
        if inspect.iscoroutine(result):
            result.close()
            raise RigError("the step returned a coroutine; define the step itself with async def")
        return self._accept(result, rows)

    async def apply_async(self, step: Step, batch: Copied) -> Callable[[], Any]:
        """Returns what gives the result. That takes a while, so the next call should go first."""
        result, rows = step(batch.copy), batch.rows
        if not inspect.isasyncgen(result):
            return functools.partial(self._accept, copy_of(await result), rows)
        parts = [copy_of(part) async for part in result]
        return lambda: self.conform(self.assemble(parts, rows), rows)

    def _accept(self, result: Any, rows: Any) -> Any:
        # A generator expression stands for a list, so its items are rows.
        if inspect.isgenerator(result) and result.gi_code.co_name != "<genexpr>":
            result = self.assemble(list(map(copy_of, result)), rows)
        return self.conform(result, rows)

    def count(self, partition: Any) -> int:
        return count_rows(partition)

    def slice(self, partition: Any, start: int, stop: int) -> Any:
        return slice_rows(partition, start, stop)

    def copy(self, rows: Any) -> Any:
        return copy_of(rows)

    def describe(self, row: Any) -> tuple[Any, Any]:
        """The label and the values of a slice of one row."""
        return None, row[0]

    def where(self, span: Span, rows: range) -> str:
        """What a message calls these rows."""
        return span.named(rows)

    def fill(self, row: Any) -> Any:
        """The result for a bad row, or None if it is left out."""
        return None

    def spans(self, partitions: list[Any]) -> list[list[int]]:
        """The positions of those that can share batches. None of them is empty."""
        return [list(range(len(partitions)))]

    def join(self, partitions: list[Any]) -> Any:
        """The rows of a span, which batches are cut from."""
        return concat_rows(partitions)

    @abstractmethod
    def assemble(self, parts: list[Any], rows: Any) -> Any:
        """One result, from the parts that the step yielded for these rows."""

    @abstractmethod
    def conform(self, result: Any, rows: Any) -> Any:
        """A copy of what the step returned for these rows, as `meta` promised it."""

    def concat(self, results: list[Any], rows: Any) -> Any:
        """All the results of a span. `rows` are just those that gave them."""
        return concat_rows(results)

    def outputs(self, span: Span) -> list[Any]:
        """The output for each of its partitions."""
        results = [span.results[start] for start in sorted(span.results)]
        if self.is_sample:
            return [[each for each in results if each is not None]]
        kept = np.delete(np.arange(span.edges[-1]), span.left_out) if span.left_out else None
        rows = span.rows if kept is None else take_rows(span.rows, kept)
        return self.split(self.concat(results, rows), span, kept)

    def split(self, whole: Any, span: Span, kept: Any) -> list[Any]:
        """`kept` has the positions of the rows that gave it, unless all did."""
        if len(span.partitions) == 1:
            return [whole]
        edges = span.result_edges(count_rows(whole))
        return [slice_rows(whole, start, stop) for start, stop in itertools.pairwise(edges)]

    def has_enough(self, samples: list[Any]) -> bool:
        """Whether these show what `meta` is."""
        return bool(samples)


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


def unlike_meta(returned: str, promised: str, fix: str) -> RigError:
    return RigError(f"the step returned {returned}, where meta has {promised}; {fix}")
