"""How many partitions go into the next part, from what the recent parts have cost."""

import collections
import math
import statistics
from collections.abc import Sequence

from dask_rig.pipeline.placement import StepPlacement
from dask_rig.pipeline.spans import partitions_for_full_batches
from dask_rig.writing.merging import Limits
from dask_rig.writing.part_values import Cost

# A part's longest task should take this share of the run so far, within these bounds. So a short
# job keeps all its workers busy, a long one makes few files, and a kill loses little of either.
_SHARE_OF_RUN, _LEAST_SECONDS, _MOST_SECONDS = 0.02, 0.3, 30.0
# But a part costs a few hundredths of a second, so the first ones grow to a thread's share of the
# partitions before them, up to these seconds. If they grew faster, a step would wait for its input.
_EARLY_SECONDS = 1.5
# Shorter parts would not even out the end of a run.
_LEAST_AT_THE_END = 0.2
_USUAL_BYTES, _MOST_BYTES = 32 << 20, 256 << 20
_MOST_PARTITIONS, _MOST_GROWTH = 1024, 32
# Partitions may be far larger than earlier ones. A part is given up at this many times its plan.
_MISJUDGED = 16


class PartSizer:
    def __init__(self, steps: Sequence[StepPlacement]) -> None:
        self._steps = steps
        self._recent: collections.deque[tuple[int, Cost]] = collections.deque(maxlen=8)
        self._ceiling = _MOST_PARTITIONS

    @property
    def has_measured(self) -> bool:
        return bool(self._recent)

    def add(self, partitions: int, cost: Cost) -> None:
        self._recent.append((partitions, cost))
        if partitions >= self._ceiling:
            self._ceiling = min(self._ceiling + 1, _MOST_PARTITIONS)

    def note_given_up(self, partitions: int) -> None:
        self._recent.clear()
        self._ceiling = max(1, min(self._ceiling, partitions // 2))

    def size(self, submitted: int, left: int, threads: int, elapsed: float) -> int:
        """`left` partitions have yet to be put into parts."""
        if not self._recent:
            return 1
        seconds = statistics.median_low(cost.seconds / count for count, cost in self._recent)
        size = max(cost.bytes / count for count, cost in self._recent)
        limit = min(self._ceiling, int(_MOST_BYTES / 2 / max(size, 1)))
        # The last parts are smaller, so that the workers finish together.
        fair = max(-(-left // threads), int(_LEAST_AT_THE_END / max(seconds, 1e-6)))
        at_most = min(int(_USUAL_BYTES / max(size, 1)), fair)
        grown = _MOST_GROWTH * max(count for count, _ in self._recent)
        early = min(submitted / threads * seconds, _EARLY_SECONDS)
        count = min(int(max(early, _seconds_for(elapsed)) / max(seconds, 1e-6)), at_most, grown)
        for step in self._steps:
            if step.spans_partitions and step.batch_size and (sizes := self._sizes_for(step)):
                full = partitions_for_full_batches(sizes, step.batch_size, count, at_most, limit)
                count, at_most = full, max(at_most, full)
        return max(1, min(count, limit))

    def parts_for_async_steps(self) -> int:
        """How many it takes to keep all their calls in flight."""
        counts = [0]
        for step in self._steps:
            if (most := step.concurrency) and (sizes := self._sizes_for(step)):
                calls = sum(sizes) / step.batch_size if step.batch_size else len(sizes)
                counts.append(math.ceil(2 * most / max(calls / len(self._recent), 1)))
            elif most:
                counts.append(most)
        return max(counts)

    def limits(self, partitions: int, elapsed: float) -> Limits:
        seconds = max((cost.seconds / count for count, cost in self._recent), default=0)
        rows = {
            step.use: _MISJUDGED * max(partitions * max(sizes), step.batch_size or 0, 16)
            for step in self._steps
            if (sizes := self._sizes_for(step))
        }
        planned = max(partitions * seconds, _seconds_for(elapsed), 4)
        return Limits(_MISJUDGED * planned, _MOST_BYTES, rows)

    def _sizes_for(self, step: StepPlacement) -> list[int]:
        return [rows for _, cost in self._recent for rows in cost.rows.get(step.use, ())]


def _seconds_for(elapsed: float) -> float:
    return min(max(_SHARE_OF_RUN * elapsed, _LEAST_SECONDS), _MOST_SECONDS)
