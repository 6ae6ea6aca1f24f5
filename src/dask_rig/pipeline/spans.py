"""Partitions that share batches, and how many it takes for those batches to be full."""

import bisect
import itertools
import math
import statistics
from collections.abc import Collection, Sequence
from typing import Any

# At most this share of the rows should be in the last, short batch.
_SHORT_SHARE = 0.1


class Span:
    """Its rows are counted through from the first partition's to the last's."""

    def __init__(self, numbers: list[int], partitions: list[Any], sizes: list[int], rows: Any):
        self.numbers, self.partitions, self.rows = numbers, partitions, rows
        self.edges = [0, *itertools.accumulate(sizes)]
        #: By the first row of each call.
        self.results: dict[int, Any] = {}
        #: The rows that have no result.
        self.left_out: list[int] = []

    def locate(self, row: int) -> tuple[int, int]:
        """The position of its partition in this span, and its own position in that."""
        at = bisect.bisect_right(self.edges, row) - 1
        return at, row - self.edges[at]

    def named(self, rows: range) -> str:
        (first, start), (last, end) = self.locate(rows[0]), self.locate(rows[-1])
        if first == last:
            return f"partition {self.numbers[first]}, rows {start} to {end}"
        numbers = self.numbers
        return f"partition {numbers[first]}, row {start} to partition {numbers[last]}, row {end}"

    def result_edges(self, count: int) -> list[int]:
        """Where to cut a result of so many rows. That is exact if there is one for each row."""
        left_out = sorted(self.left_out)
        kept = [edge - bisect.bisect_left(left_out, edge) for edge in self.edges]
        return [edge * count // max(kept[-1], 1) for edge in kept]


def partitions_for_full_batches(
    sizes: Collection[int], batch_size: int, at_least: int, at_most: int, limit: int
) -> int:
    """How many partitions like these one task should take, for most rows to be in full batches.

    It goes past `at_most` only to fill one batch, and never past `limit`.
    """
    mean = statistics.fmean(sizes)
    if not mean:
        return max(1, min(max(at_least, 2 * len(sizes)), at_most, limit))
    is_even = min(sizes) == max(sizes)
    # Uneven partitions leave half a batch over, on average.
    fewest = math.ceil(batch_size / mean * (1 if is_even else 1.25))
    count = max(at_least, fewest if is_even else math.ceil(batch_size / 2 / _SHORT_SHARE / mean))
    while is_even and count * mean % batch_size > _SHORT_SHARE * count * mean:
        count += 1
    if count > at_most and is_even:
        counts: Sequence[int] = range(fewest, min(max(at_most, fewest), limit) + 1)
        count = min(counts, key=lambda n: (n * mean % batch_size / n, -n), default=limit)
    return max(1, min(count, max(at_most, fewest), limit))
