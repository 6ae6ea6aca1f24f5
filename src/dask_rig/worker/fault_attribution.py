"""Which task broke a CUDA context. No I/O.

A kernel's error shows some time after its launch, often when its task has returned. Waiting for
the GPU after each task would stall healthy work, so only tasks that were at work on a context
that broke are run that way.
"""

import collections
from collections.abc import Mapping

_RECENT, _MOST_KEYS = 256, 4096


class FaultTracker:
    def __init__(self, allowed_failures: int) -> None:
        #: By key, as text: how many broken contexts each task may have caused.
        self.counts: dict[str, int] = {}
        self._allowed = max(1, allowed_failures)
        self._recent: collections.deque[str] = collections.deque(maxlen=_RECENT)
        #: The tasks whose kernels may not have finished, oldest first.
        self._unsettled: collections.deque[str] = collections.deque(maxlen=_RECENT)

    def note_start(self, key: str) -> None:
        self._recent.append(key)
        self._unsettled.append(key)

    def note_gpu_idle(self) -> None:
        """With no task running, and no error."""
        self._unsettled.clear()

    @property
    def has_unsettled(self) -> bool:
        return bool(self._unsettled)

    def attribute(self) -> tuple[str | None, dict[str, int]]:
        """Once the context is broken: the only task that was at work, if there is one,
        and the new counts, for all workers.
        """
        unsettled = set(self._unsettled)
        cause = next(iter(unsettled)) if len(unsettled) == 1 else None
        # Work on a stream that we cannot see may have made an earlier task look settled.
        counts = {key: self.counts.get(key, 0) for key in self._recent}
        counts.update({key: counts[key] + 1 for key in unsettled or counts})
        self.learn(counts)
        return cause, counts

    def learn(self, counts: Mapping[str, int]) -> None:
        for key, count in counts.items():
            self.counts.pop(key, None)
            self.counts[key] = count
        for key in list(self.counts)[:-_MOST_KEYS]:
            del self.counts[key]

    def has_failed_before(self, key: str) -> bool:
        return self.counts.get(key, 0) > 1

    def has_failed_too_often(self, key: str) -> bool:
        return self.counts.get(key, 0) >= self._allowed
