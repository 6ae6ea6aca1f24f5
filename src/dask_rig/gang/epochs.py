"""The order of a shard's rows in each epoch, and its batches. No I/O."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from dask_rig.rows import concat_rows, count_rows, in_batches, slice_rows, take_rows


@dataclass(frozen=True)
class Epochs:
    """A shard's batches, for any epoch, and from any place in it."""

    read: Callable[[Iterable[int]], Iterator[Any]]
    #: Of the shard's partitions.
    lengths: Sequence[int]
    rank: int
    #: The rows that each rank takes in an epoch.
    counts: Sequence[int]
    size: int
    #: None keeps the rows in order.
    seed: int | None
    #: How many partitions are mixed: 1, if there is no seed.
    window: int

    def __len__(self) -> int:
        return -(-self.counts[self.rank] // self.size)

    def batches(self, epoch: int, skip: int = 0) -> Iterator[Any]:
        left = max(0, self.counts[self.rank] - skip * self.size)
        return in_batches(self._blocks(epoch, skip * self.size), self.size, left)

    def _blocks(self, epoch: int, skip: int) -> Iterator[Any]:
        """From row `skip` on. The windows before it are not fetched."""
        order = list(range(len(self.lengths)))
        if self.seed is not None:
            order = self._permutation(len(order), epoch, 0).tolist()
        edges = [0, *itertools.accumulate(self.lengths[number] for number in order)]
        first = (bisect.bisect_right(edges, skip) - 1) // self.window * self.window
        partitions = self.read(order[first:])
        for start in range(first, len(order), self.window):
            begin, end = edges[start], edges[min(start + self.window, len(order))]
            done = max(0, skip - begin)
            if self.seed is None:
                yield slice_rows(next(partitions), done, end - begin)
                continue
            positions = self._permutation(end - begin, epoch, 1 + start)[done:]
            # Where the epoch's batches end, so that they need not be joined again.
            ends = range(self.size - (begin + done) % self.size, len(positions), self.size)
            window = itertools.islice(partitions, self.window)
            yield from _gathered(list(window), numpy.split(positions, ends))

    def _permutation(self, count: int, epoch: int, purpose: int) -> Any:
        entropy = [self.seed or 0, epoch, self.rank, purpose]
        return numpy.random.default_rng(entropy).permutation(count)


def _gathered(partitions: Sequence[Any], batches: Iterable[Any]) -> Iterator[Any]:
    """A batch at a time. Shuffling whole partitions would stall training, and take more memory."""
    edges = [0, *itertools.accumulate(map(count_rows, partitions))]
    for positions in filter(len, batches):
        owners = numpy.searchsorted(edges, positions, side="right") - 1
        parts = [
            take_rows(partitions[number], positions[owners == number] - edges[number])
            for number in numpy.unique(owners).tolist()
        ]
        yield concat_rows(parts)
