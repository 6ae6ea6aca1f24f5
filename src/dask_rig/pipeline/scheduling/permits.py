"""An async step's limit on calls in flight, shared out among its workers.

A worker that has calls asks several times a second how many it may have in flight. What it holds
is given to no other until it has reported holding less, so the limit is never passed.
"""

import math
from typing import NamedTuple

# Each worker asks this often, until there are so many that the scheduler would be kept busy.
_SECONDS, _MOST_REQUESTS_A_SECOND = 0.05, 200


class _Holder(NamedTuple):
    held: int
    #: Those in flight and those that wait, and the tasks that they belong to.
    calls: int
    tasks: int


class Permits:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._holders: dict[str, _Holder] = {}

    def grant(self, address: str, held: int, calls: int, tasks: int) -> tuple[int, float]:
        """How many calls the worker may have in flight, and when it should ask again."""
        self._holders.pop(address, None)
        others = self._holders.values()
        free = self.limit - sum(each.held for each in others)
        wanted = {address: calls, **{at: each.calls for at, each in self._holders.items()}}
        granted = min(free, _fair_share(self.limit, wanted, address)) if calls else 0
        if held or calls:
            self._holders[address] = _Holder(max(held, granted), calls, tasks)
        return granted, max(_SECONDS, len(self._holders) / _MOST_REQUESTS_A_SECOND)

    def drop(self, address: str) -> None:
        self._holders.pop(address, None)

    def tasks_wanted(self, running: int, calls_each: float | None) -> int:
        """For twice as many calls as may be in flight. One with few calls left counts little."""
        calls = sum(each.calls for each in self._holders.values())
        tasks = sum(each.tasks for each in self._holders.values())
        each = max(1, calls_each or calls / max(tasks, 1))
        unreported = running - tasks
        calls += round(unreported * (each if unreported > 0 else 1))
        return running + max(0, math.ceil((2 * self.limit - calls) / each))


def _fair_share(limit: int, calls: dict[str, int], own: str) -> int:
    """An even share, up to the calls that it has, and with it whatever nobody has calls for."""
    shares = {}
    for at, address in enumerate(sorted(calls, key=lambda each: (calls[each], each))):
        shares[address] = min(calls[address], limit // (len(calls) - at))
        limit -= shares[address]
    return shares[own] + limit
