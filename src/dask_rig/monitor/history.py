"""The last few minutes of the cluster's totals, for the plots."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from dask_rig.monitor.status import MOVES, TIERS, moved_by, stored_by

SAMPLE_SECONDS = 2.0
KEPT_SECONDS = 600.0


class Sample(NamedTuple):
    time: float
    #: Bytes by tier, and bytes a second by move.
    values: Mapping[str, float]


class History:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=int(KEPT_SECONDS / SAMPLE_SECONDS) + 1)
        self._moved: dict[str, dict[str, int]] = {}

    def record(self, now: float, metrics: Mapping[str, Mapping[str, Any]]) -> None:
        """From each worker's metrics, by address."""
        values = dict.fromkeys((*TIERS, *MOVES), 0.0)
        elapsed = now - self.samples[-1].time if self.samples else 0
        before, self._moved = self._moved, {}
        for address, own in metrics.items():
            for tier, size in stored_by(own).items():
                values[tier] += size
            moved = self._moved[address] = moved_by(own)
            # Worker by worker, since a total would fall whenever one left.
            for move in MOVES if elapsed > 0 else ():
                earlier = before.get(address, {}).get(move, 0)
                values[move] += max(0, moved[move] - earlier) / elapsed
        self.samples.append(Sample(now, values))
