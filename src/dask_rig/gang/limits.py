"""An attempt's time limits, and what its end means after a notice. No I/O.

Times are by the monotonic clock. That of something which has not happened is infinite.
"""

import math
from typing import Any, Literal, NamedTuple

from dask_rig.gang.failures import Failure, Interruption
from dask_rig.gang.messages import GangSpec

# A long grace time is of no use to ranks that show no sign of looking for a notice.
_UNWATCHED_SECONDS = 20.0


class Limit(NamedTuple):
    at: float
    kind: Literal["grace", "exit", "stall"]


class Limits:
    def __init__(self, spec: GangSpec, size: int, is_watching: bool) -> None:
        #: Whether a rank has looked for a notice, in this attempt or an earlier one.
        self.is_watching = is_watching
        #: Whether a rank has been told, on looking, to save and return.
        self.is_saving = False
        #: The cause of the first notice, as the start of a sentence.
        self.notice: str | None = None
        self.progressed_at = math.inf
        #: For each rank that has returned, what its exit waits for. None once that is over.
        self.exits: dict[int, str | None] = {}
        self._spec, self._size = spec, size
        self._returned_at = self._noticed_at = self._grace_ends_at = math.inf

    def note_notice(self, why: str, seconds: float, now: float) -> bool:
        """Returns whether it is the first."""
        if is_first := self.notice is None:
            self.notice, self._noticed_at, self._grace_ends_at = why, now, now
        # A worker that has less time than another ends the attempt by leaving.
        self._grace_ends_at = max(self._grace_ends_at, now + seconds)
        return is_first

    def note_return(self, rank: int, unfinished: str | None, now: float) -> None:
        self.exits[rank] = unfinished
        if len(self.exits) == self._size:
            self._returned_at = min(self._returned_at, now)

    def slowest_to_exit(self) -> int | None:
        """Only once all have returned, since a rank's thread may be waiting for the others."""
        if len(self.exits) < self._size:
            return None
        return min((rank for rank, what in self.exits.items() if what), default=None)

    def earliest(self) -> Limit:
        spec, is_running = self._spec, self._returned_at == math.inf
        limits = [Limit(self._grace_ends_at, "grace")]
        if is_running and not self.is_watching:
            limits.append(Limit(self._noticed_at + _UNWATCHED_SECONDS, "grace"))
        if spec.exit_timeout is not None and self.slowest_to_exit() is not None:
            limits.append(Limit(self._returned_at + spec.exit_timeout, "exit"))
        # Ranks that are saving, or exiting, have the other limits.
        if is_running and spec.stall and self.notice is None:
            limits.append(Limit(self.progressed_at + spec.stall, "stall"))
        return min(limits)

    def returned_after_notice(self) -> Failure:
        if self.is_watching:
            return Interruption(self._interrupted, is_interrupted=True)
        return Failure(
            f"{self._interrupted}, and the ranks then returned without having looked for that "
            "notice, so their work may be unfinished; give retries, or check "
            "gang.current().should_stop()",
            can_retry=True,
            is_interrupted=True,
        )

    def cut_off_after_notice(self, now: float, **details: Any) -> Failure:
        """Only a save that is too slow, or a function that never looks, is the gang's fault."""
        head, seconds = self._interrupted, f"{now - self._noticed_at:.0f} s"
        if self.is_watching and not self.is_saving and self._returned_at == math.inf:
            return Interruption(
                f"{head}, and the ranks did not reach their check for that notice in {seconds}, "
                "so they have not saved",
                is_interrupted=True,
                **details,
            )
        fix = "save and return when gang.current().should_stop() is true"
        fix = "save sooner or faster, or raise drain_timeout" if self.is_watching else fix
        return Failure(
            f"{head}, and the ranks had not ended {seconds} after their notice; {fix}",
            can_retry=True,
            is_interrupted=True,
            **details,
        )

    @property
    def _interrupted(self) -> str:
        return f"the gang was interrupted: {self.notice or 'a rank got SIGTERM'}"
