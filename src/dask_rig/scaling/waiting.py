"""What to tell people about the groups that wait in a queue. No I/O."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from distributed.exceptions import WorkerStartTimeoutError

from dask_rig.errors import printable
from dask_rig.scaling.backend import GroupStatus

ACTIVITY_KEYS = ["dask-rig-activities", "waiting_jobs"]


def activities(statuses: Mapping[str, GroupStatus]) -> list[dict[str, Any]]:
    """One for each reason. `statuses` are by label, oldest first."""
    by_reason: defaultdict[str, dict[str, float | None]] = defaultdict(dict)
    for label, seen in statuses.items():
        if seen.state == "queued":
            by_reason[printable(" ".join(seen.note.split()))][label] = seen.starts_at
    return [_activity(reason, starts) for reason, starts in by_reason.items()]


def _activity(reason: str, starts: Mapping[str, float | None]) -> dict[str, Any]:
    first, *others = starts
    text = f"{first} and {len(others)} more wait" if others else f"{first} waits"
    text += f" in the queue ({reason})" if reason else " in the queue"
    if start := min(filter(None, starts.values()), default=None):
        when = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(start))
        text += f"; {'the first' if others else 'it'} is expected to start at {when}"
    return {"text": text, "jobs": list(starts), "reason": reason, "estimated_start": start}


class QueueTimeoutError(WorkerStartTimeoutError):
    """Dask's, with what the queue says."""

    def __init__(self, available: int, expected: int, timeout: float, why: str = "") -> None:
        super().__init__(available, expected, timeout)
        self.why = why

    def __str__(self) -> str:
        return f"{super().__str__()} s: {self.why}"
