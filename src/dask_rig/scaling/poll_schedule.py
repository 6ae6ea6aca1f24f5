"""How often a provider may be asked about its groups. No I/O."""

import math


class PollSchedule:
    """Often just after a change, and then seldom.

    However many changes there are, questions average at most one in `spacing` seconds,
    after a first `burst`.
    """

    def __init__(
        self, shortest: float, longest: float, spacing: float = 0.0, burst: int = 1
    ) -> None:
        self._shortest, self._longest = shortest, longest
        self._spacing, self._credit = spacing, spacing * (burst - 1)
        self._asked_at = self._paid_until = -math.inf

    def is_due(self, now: float, changed_at: float) -> bool:
        rest = min(self._longest, max(self._shortest, (now - changed_at) / 2))
        return now - self._asked_at >= rest and self.has_budget(now)

    def has_budget(self, now: float) -> bool:
        return self._paid_until - now <= self._credit

    def record_poll(self, now: float) -> None:
        self._asked_at, self._paid_until = now, max(now, self._paid_until) + self._spacing
