"""The last few minutes of the cluster's totals, for the plots."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dask_rig.monitor.worker_metrics import MOVES, TIERS, moved_by, stored_by

SAMPLE_SECONDS = 2.0
KEPT_SECONDS = 600.0


class Sample(NamedTuple):
    time: float
    #: Bytes by tier and "parked", and bytes a second by move.
    values: Mapping[str, float]


class History:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=int(KEPT_SECONDS / SAMPLE_SECONDS) + 1)
        self._moved: dict[str, Mapping[str, int]] = {}

    def record(
        self,
        now: float,
        workers: Mapping[str, Mapping[str, Any]],
        stores: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        """From the metrics of each worker, by address, and of each handover store."""
        values = dict.fromkeys((*TIERS, *MOVES), 0.0)
        values["parked"] = sum(stored_by(metrics)["disk"] for metrics in stores)
        elapsed = now - self.samples[-1].time if self.samples else 0
        before, self._moved = self._moved, {}
        for address, metrics in workers.items():
            for tier, size in stored_by(metrics).items():
                values[tier] += size
            earlier = before.get(address, {})
            moved = self._moved[address] = moved_by(metrics) or earlier
            # Worker by worker, since a total would fall whenever one left.
            for move in MOVES if elapsed > 0 and moved != earlier else ():
                values[move] += max(0, moved.get(move, 0) - earlier.get(move, 0)) / elapsed
        self.samples.append(Sample(now, values))
