"""How a worker's life ended, and whether that looks like a crash loop."""

import signal
from dataclasses import dataclass

from dask_rig.errors import LaunchError

# A worker that lasted this long was not in a crash loop.
SETTLED_SECONDS = 10.0
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30.0


@dataclass(frozen=True, kw_only=True)
class WorkerExit:
    #: What went wrong, to follow the worker's name. None if it was stopped, or left by itself.
    fault: str | None
    #: Set if it never got as far as running.
    start_error: LaunchError | None = None
    code: int | None = None
    #: The tree's size, if that is why it was killed.
    over_limit: int | None = None
    was_keeping_freed: bool = False
    uptime: float = 0.0
    was_busy: bool = False
    had_run_a_task: bool = False
    wrong_device: bool = False
    pids: frozenset[int] = frozenset()

    @property
    def suggests_crash_loop(self) -> bool:
        """Whether a replacement would probably end the same way, whatever its tasks.

        Not so if a task was running: the scheduler fails a task that keeps killing
        workers. Nor if a worker that had proved itself was killed from outside.
        """
        killed = self.code == -signal.SIGKILL and self.over_limit is None
        blameless = self.was_busy or (killed and self.had_run_a_task)
        return self.fault is not None and self.uptime < SETTLED_SECONDS and not blameless


class Backoff:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.failures = 0

    def delay_after(self, ended: WorkerExit) -> float | None:
        """Seconds to wait before the next start, or None to give up."""
        self.failures = self.failures + 1 if ended.suggests_crash_loop else 0
        if self.failures > self._limit:
            return None
        if self.failures <= 1:
            return 0.0
        return min(_LONGEST_DELAY, _FIRST_DELAY * 2.0 ** (self.failures - 2))
