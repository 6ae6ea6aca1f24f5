"""What a step's finished tasks show of its partitions: their rows, their bytes and their time."""

from collections import deque

from dask_rig.pipeline.placement import Report

_RECENT_TASKS, _RECENT_PARTITIONS = 32, 64
# Timings are trusted after this many tasks, or after this long.
_ENOUGH_TASKS, _ENOUGH_SECONDS = 3, 2.0


class Measurements:
    def __init__(self) -> None:
        self.tasks = 0
        self.sizes: deque[int] = deque(maxlen=_RECENT_PARTITIONS)
        self.load_seconds = 0.0
        #: Per partition.
        self.seconds = self.input_bytes = 0.0
        self.partitions_per_task = 1.0
        self._recent: deque[tuple[int, float, int]] = deque(maxlen=_RECENT_TASKS)

    def add(self, report: Report, input_bytes: int) -> None:
        self.tasks += 1
        self.sizes += report.sizes[-_RECENT_PARTITIONS:]
        self.load_seconds = max(self.load_seconds, report.load_seconds)
        if self.tasks == 2:
            self._recent.clear()  # A model's first call is often many times slower.
        self._recent.append((len(report.sizes), report.seconds, input_bytes))
        partitions, seconds, size = map(sum, zip(*self._recent, strict=True))
        self.seconds, self.input_bytes = seconds / partitions, size / partitions
        self.partitions_per_task = partitions / len(self._recent)

    @property
    def are_timed(self) -> bool:
        return self.tasks >= _ENOUGH_TASKS or self.seconds * self.tasks >= _ENOUGH_SECONDS
