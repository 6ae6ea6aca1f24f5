"""A step's recent timings: how far ahead its input should be prepared, and how fast it goes."""

import math
import statistics
from collections import deque
from typing import NamedTuple

#: Partitions for each call that can run at once: one running, and two fetched or on their way.
PER_SLOT = 3
# Partitions in preparation for each, until there are timings.
_FIRST_GUESS = 5
_MARGIN = 1.25
_RATE_SECONDS = 10.0
_STALL_SECONDS = 3.0


class _Finished(NamedTuple):
    at: float
    rows: int
    seconds: float


class Throughput:
    def __init__(self) -> None:
        self._leads: deque[float] = deque(maxlen=16)
        self._durations: deque[float] = deque(maxlen=16)
        self._finished: deque[_Finished] = deque()
        self._count = 0

    def note_ready(self, seconds_since_asked: float) -> None:
        self._leads.append(seconds_since_asked)

    def note_finished(self, now: float, rows: int, seconds: float, slots: int) -> None:
        self._count += 1
        self._durations.append(seconds)
        self._finished.append(_Finished(now, rows, seconds))
        while len(self._finished) > 4 * slots and self._finished[0].at < now - _RATE_SECONDS:
            self._finished.popleft()

    @property
    def seconds_each(self) -> float | None:
        return statistics.fmean(self._durations) if self._durations else None

    def window(self, slots: int, feeding_threads: int) -> int:
        """How many partitions may have been asked for, and not yet have passed the step.

        By Little's law, as many must be in preparation as the step finishes while one is
        prepared. That grows by at most one for each that it finishes, to avoid a burst.
        """
        slots = max(slots, 1)
        preparing = _FIRST_GUESS * slots + self._count
        if self._leads and (each := self.seconds_each):
            needed = _MARGIN * slots * statistics.fmean(self._leads) / each
            preparing = min(preparing, math.ceil(needed))
        return PER_SLOT * slots + min(preparing, 2 * feeding_threads)

    def rates(self, slots: int, now: float, is_running: bool) -> tuple[float, float] | None:
        """Rows a second, and the share of the time spent in the step. Both are 0 in a stall."""
        if not self._finished:
            return None
        last = self._finished[-1].at
        began = min(each.at - each.seconds for each in self._finished)
        usual = max(self.seconds_each or 0, (last - began) / len(self._finished))
        if not slots or now - last > max(_STALL_SECONDS, 3 * usual):
            return 0.0, 0.0
        # The time of a partition that is in the step is not yet known.
        span = max((last if is_running else now) - began, 1e-6)
        busy = sum(each.seconds for each in self._finished) / (span * slots)
        return sum(each.rows for each in self._finished) / span, min(busy, 1.0)


class Surroundings:
    """The recent time of a graph's other tasks: those that feed its steps, and those after them."""

    def __init__(self) -> None:
        self.running_after: set[object] = set()
        self._at = self._before = self._after = 0.0

    def note_finished(self, now: float, seconds: float, is_after: bool) -> None:
        kept, self._at = math.exp((self._at - now) / _RATE_SECONDS), now
        self._before = self._before * kept + seconds * (not is_after)
        self._after = self._after * kept + seconds * is_after

    @property
    def is_mostly_after(self) -> bool:
        return self._after > self._before
