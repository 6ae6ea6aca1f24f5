"""Which groups to start and stop, and when. No I/O."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dask_rig.scaling.states import GroupState

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_FIRST_DELAY, _LONGEST_DELAY = 1.0, 300.0
_SLACK_SECONDS, _LONGEST_STAGGER = 10.0, 600.0


@dataclass(frozen=True, kw_only=True)
class Timing:
    """In seconds."""

    #: From running to all workers having joined.
    join: float
    #: How long a running group may have no worker, as when its only one restarts.
    lost: float = 120.0
    #: For moving results off a group that is scaled away.
    retire: float
    #: For the same ahead of a walltime.
    drain: float = 0.0
    renew_ahead: float | None = None


class GroupSize(NamedTuple):
    """What one group brings."""

    workers: int
    cores: int
    memory: int


class ScalingTarget(NamedTuple):
    """A size in any of these units. None says nothing."""

    groups: int | None = None
    workers: int | None = None
    cores: int | None = None
    memory: int | None = None

    def _ratios(self, shape: GroupSize | None) -> list[float]:
        """Until a group has shown its shape, any amount means one group."""
        amounts = zip(self[1:], shape or (0, 0, 0), strict=True)
        ratios = [n / each if each else float(n > 0) for n, each in amounts if n is not None]
        return ratios if self.groups is None else [*ratios, self.groups]

    def at_least(self, shape: GroupSize | None) -> int:
        return math.ceil(max(self._ratios(shape), default=0))

    def at_most(self, shape: GroupSize | None) -> float:
        """Rounded down, but not to nothing, which would leave every task waiting."""
        least = min(self._ratios(shape), default=None)
        return math.inf if least is None else max(math.floor(least), int(least > 0))


@dataclass(eq=False)
class Group:
    name: str
    number: int
    requested_at: float
    #: When it was first seen to be out of the queue, and when all its workers had joined.
    running_at: float | None = None
    ready_at: float | None = None
    state: GroupState = GroupState.STAYING
    #: When to ask for its replacement, when to move its data to others, when to do so
    #: even if there are none, and its end.
    renew_at: float = math.inf
    drain_at: float = math.inf
    last_drain_at: float = math.inf
    ends_at: float = math.inf
    #: What each of its launchers said, by name, once its workers had joined.
    reports: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    #: Since when a launcher has had no worker, while others have some.
    empty_nodes: dict[str, float] = field(default_factory=dict)

    @property
    def is_leaving(self) -> bool:
        return self.state is not GroupState.STAYING


@dataclass
class Decision:
    start: int = 0
    #: Groups that are not needed.
    surplus: list[Group] = field(default_factory=list)
    #: Groups whose walltime is nearly over.
    expiring: list[Group] = field(default_factory=list)


def decide(
    groups: Collection[Group],
    wanted: int,
    now: float,
    idlest_first: Sequence[Group] | None = None,
    keep_gangs: bool = False,
) -> Decision:
    """`groups` come oldest first. Those missing from `idlest_first` hold a gang or the like."""
    present = [group for group in groups if not group.is_leaving]
    fresh = [group for group in present if now < group.renew_at]
    expiring = [group for group in present if now >= group.renew_at]
    free = dict.fromkeys(reversed(present) if idlest_first is None else idlest_first)

    # A job that has waited longest is nearest the head of the queue, so the newest goes.
    unready = [group for group in reversed(fresh) if group.ready_at is None]
    ready = dict.fromkeys(group for group in reversed(fresh) if group.ready_at is not None)
    in_order = [
        *(group for group in unready if group.running_at is None),
        *(group for group in unready if group.running_at is not None),
        *(group for group in free if group in ready),
        *(group for group in ready if group not in free and not keep_gangs),
    ]
    decision = Decision(max(0, wanted - len(fresh)), in_order[: max(0, len(fresh) - wanted)])

    serving = len(ready) + len(expiring) - sum(group in ready for group in decision.surplus)
    for group in sorted(expiring, key=lambda group: group.drain_at):
        is_replaced = serving > wanted and (group in free or not (wanted or keep_gangs))
        # The last one works as long as it can, since the scheduler must then hold its results.
        if is_replaced or now >= (group.drain_at if serving > 1 else group.last_drain_at):
            decision.expiring.append(group)
            serving -= 1
    return decision


def set_deadlines(
    group: Group, ends_at: float, drain_seconds: float, renew_ahead: float | None
) -> None:
    """For a ready group whose walltime ends then."""
    assert group.ready_at is not None
    life = max(0.0, ends_at - group.ready_at)
    margin = min(drain_seconds + _SLACK_SECONDS, life / 4)
    # These multiples spread evenly, however many groups there turn out to be.
    stagger = (group.number * _GOLDEN_RATIO % 1) * min(_LONGEST_STAGGER, life / 6)
    group.ends_at, group.last_drain_at = ends_at, ends_at - margin
    group.drain_at = group.last_drain_at - stagger
    if renew_ahead is None:
        waited = group.ready_at - group.requested_at
        renew_at = group.drain_at - max(2 * waited, min(_LONGEST_STAGGER, life / 6))
    else:
        renew_at = min(group.drain_at, ends_at - renew_ahead - stagger)
    # Or a slow queue would have each job ask for its replacement as soon as it began.
    group.renew_at = max(renew_at, group.ready_at + life / 3)


class Backoff:
    """After failures, groups start one at a time, and less and less often."""

    def __init__(self) -> None:
        self._rounds = 0
        self._failed_at = self._next_start = -math.inf

    def note_failure(self, group: Group, now: float) -> None:
        # Groups that were started together and fail together count once.
        if group.requested_at >= self._failed_at:
            self._rounds, self._failed_at = self._rounds + 1, now
            self._next_start = now + self.delay

    def reset(self) -> None:
        self._rounds, self._next_start = 0, -math.inf

    @property
    def is_lasting(self) -> bool:
        """Whether it is more than a bad node or two."""
        return self._rounds > 2

    @property
    def delay(self) -> float:
        return min(_LONGEST_DELAY, _FIRST_DELAY * 2.0 ** min(self._rounds - 1, 20))

    def admit(self, count: int, now: float) -> int:
        """How many of that many may start now. A first failure delays them, but no more."""
        if not count or now < self._next_start:
            return 0
        if self._rounds <= 1:
            return count
        self._next_start = now + self.delay
        return 1
