"""What the scheduler knows of one gang, and how `dask-rig status` shows that."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask.utils import format_time

from dask_rig.errors import printable
from dask_rig.gang import queue
from dask_rig.gang.attempt import Attempt
from dask_rig.gang.failures import Failure, Interruption
from dask_rig.gang.messages import GangSpec
from dask_rig.gang.placement import RankSlot
from dask_rig.gang.sharding import CollectionInfo
from dask_rig.planning.records import counted

_MOST_CHARACTERS, _MOST_STACK_CHARACTERS = 2000, 8000


@dataclass(eq=False)
class GangState:
    spec: GangSpec
    size: int | None
    #: None until the client has measured the data.
    sources: list[CollectionInfo] | None
    #: Set while it is in the queue, and done when it may leave that.
    admitted: "asyncio.Future[None] | None" = None
    slots: Sequence[RankSlot] = ()
    attempt: Attempt | None = None
    #: Why it is not running, and since when.
    reason: str | None = None
    since: float = field(default_factory=time.time)
    reason_changed: asyncio.Event = field(default_factory=asyncio.Event)
    #: When the cluster was last large enough for it.
    short_since: float = 0.0
    submitted_at: float = field(default_factory=time.time)
    #: Why each attempt but the latest ended.
    retries: list[str] = field(default_factory=list)
    #: How many of those were interruptions, which use up no retry.
    interruptions: int = 0
    #: Whether any of them has looked for a notice.
    has_watched: bool = False
    #: Whether its client is about to exit, so that it must not start again.
    is_ending: bool = False
    #: Why its client gave it up, as for `timeout`. That is a failure, and no cancellation.
    client_error: str | None = None
    #: Of its ranks at that moment.
    stacks: str | None = None

    @property
    def request(self) -> queue.GangRequest:
        spec = self.spec
        among = tuple(spec.workers) if spec.workers else None
        return queue.GangRequest(f"{spec.name} ({spec.id[:8]})", self.size, among, spec.is_sharing)

    @property
    def is_queued(self) -> bool:
        return self.admitted is not None and not self.admitted.done()

    def explain(self, reason: str | None) -> None:
        if reason != self.reason:
            self.reason = reason
            self.reason_changed.set()


def count_retry(gang: GangState, failure: Failure) -> None:
    """Raises the gang's error, if it may not start again."""
    if not isinstance(failure, Interruption):
        if len(gang.retries) - gang.interruptions == gang.spec.retries or not failure.can_retry:
            raise failure
    elif gang.interruptions == gang.spec.max_interruptions:
        raise Failure(
            f"{failure}; it has used up max_interruptions={gang.interruptions}, so raise that, or "
            "run it again from its checkpoint",
            is_interrupted=True,
        )
    else:
        gang.interruptions += 1
    gang.retries.append(str(failure)[:_MOST_CHARACTERS])


def waiting_activity(gang: GangState) -> dict[str, Any]:
    of_size = f" of {counted(gang.size, 'rank')}" if gang.size else ""
    text = f"Gang {gang.request.label}{of_size} waits: {gang.reason}"
    facts = {"id": gang.spec.id, "name": gang.spec.name, "size": gang.size}
    return {"text": printable(text, keep=""), **facts, "reason": gang.reason, "since": gang.since}


def ended_activity(gang: GangState, last_message: Mapping[str, Any]) -> dict[str, Any]:
    outcome, error = last_message["op"], last_message.get("message")
    if outcome == "cancelled" and gang.client_error:
        outcome, error = "failed", gang.client_error
    now, retries, error = time.time(), len(gang.retries), error and error[:_MOST_CHARACTERS]
    text = f"Gang {gang.request.label}: {outcome} after {format_time(now - gang.submitted_at)}"
    text += f", with {retries} {'retry' if retries == 1 else 'retries'}" * bool(retries)
    stacks = (last_message.get("stacks") or "")[:_MOST_STACK_CHARACTERS]
    return {
        "text": f"{text}; {error}" if error else text,
        "id": gang.spec.id,
        "name": gang.spec.name,
        "outcome": outcome,
        "seconds": now - gang.submitted_at,
        "ended_at": now,
        "error": f"{error}\n\n{stacks}" if stacks else error,
        "retries": gang.retries,
        "size": gang.size,
    }
