"""One use of a step, counted over all its workers: its time, its bad rows, and their limit."""

import math
import time
from collections import deque
from typing import NamedTuple, TypedDict

from dask_rig.pipeline.bad_rows import BadRow
from dask_rig.pipeline.placement import StepPlacement
from dask_rig.planning.records import counted

#: With no good row yet, this many bad ones show that the step is at fault. A row that took a time
#: limit or a new process to find counts as `_SLOW_ROW` of them.
_BAD_FROM_THE_START, _SLOW_ROW = 100, 20
# A fraction is of all rows, whose number is a guess until the end. Few bad rows never rest on it.
_FEWEST_FOR_A_GUESS = 20
_MOST_RECORDS = 10_000
_RECENT_STEPS = 32
_EXAMPLES = 3


class Note(TypedDict):
    """What a task says of its partition, for each bad row and when it has finished."""

    partition: int
    rows: int
    #: The task's bad rows as JSON: those that are new, and how many it has found in all.
    new: list[str]
    count: int
    is_slow: bool
    has_good_rows: bool
    is_finished: bool
    #: How many partitions this run computes, and `BadRowLog`'s figures for earlier runs.
    expected: int
    earlier_bad_rows: int
    earlier_rows: int


class Totals(NamedTuple):
    seconds: float
    bad_rows: int
    #: As JSON, if they were asked for.
    records: list[str]


class Tally:
    def __init__(self, placement: StepPlacement) -> None:
        self.placement = placement
        self.started_at = self.active_at = time.monotonic()
        self.seconds = 0.0
        self.bad_rows = 0
        self._counts: dict[int, int] = {}
        self._records: dict[int, list[str]] = {}
        self._sizes: dict[int, int] = {}
        self._rows = self._largest = self._weight = self._warned_of = 0
        self._finished: set[int] = set()
        self._has_good_rows = False
        self._expected = math.inf

    @property
    def is_complete(self) -> bool:
        return len(self._finished) >= self._expected

    def totals(self, with_records: bool = True) -> Totals:
        found = sorted(self._records.items()) if with_records else ()
        return Totals(self.seconds, self.bad_rows, [each for _, own in found for each in own])

    def add_all(self, notes: list[Note]) -> str | None:
        return [self.add(note) for note in notes][-1]

    def add(self, note: Note) -> str | None:
        """Returns why the run must fail, if it must. A partition that runs again counts once."""
        number, self._expected = note["partition"], note["expected"]
        self.active_at = time.monotonic()
        self._rows += note["rows"] - self._sizes.get(number, 0)
        self._sizes[number], self._largest = note["rows"], max(self._largest, note["rows"])
        self.bad_rows += note["count"] - self._counts.get(number, 0)
        self._counts[number] = note["count"]
        if note["count"] == len(note["new"]):
            self._records.pop(number, None)
        if note["new"] and self.bad_rows <= _MOST_RECORDS:
            self._records.setdefault(number, []).extend(note["new"])
        self._weight += len(note["new"]) * (_SLOW_ROW if note["is_slow"] else 1)
        self._has_good_rows |= note["has_good_rows"] or note["earlier_rows"] > 0
        if note["is_finished"]:
            self._finished.add(number)
        return (
            self._verdict(note["earlier_bad_rows"], note["earlier_rows"]) if self.bad_rows else None
        )

    def _verdict(self, earlier_bad_rows: int, earlier_rows: int) -> str | None:
        name, limit = self.placement.name, self.placement.max_bad_rows
        if not self._has_good_rows and (self._weight >= _BAD_FROM_THE_START or self.is_complete):
            return (
                f"the step {name} has failed on every row so far, {self.bad_rows} of them, so the "
                f"rows are not at fault; fix the step.{self.examples()}"
            )
        count, allowed, of_rows = self.bad_rows + earlier_bad_rows, limit, ""
        if limit < 1:
            unseen = (self.placement.partitions - len(self._sizes)) * self._largest
            rows = self._rows + max(unseen, earlier_rows + earlier_bad_rows)
            allowed = max(limit * rows, 0 if self.is_complete else _FEWEST_FOR_A_GUESS)
            of_rows = f" of {'about ' * (rows != self._rows)}{rows:,}"
        if count <= allowed:
            return None
        return (
            f"the step {name} failed on {count:,}{of_rows} rows, more than max_bad_rows={limit:g} "
            f"allows; fix the step or the input, or raise the limit.{self.examples()}"
        )

    def examples(self) -> str:
        records = self.totals().records[:_EXAMPLES]
        return "".join(f"\n  {BadRow.from_json(each)}" for each in records)

    def take_warning(self) -> str | None:
        """There is one at the first bad row, and one with their number at the end."""
        if self.bad_rows == self._warned_of or (self._warned_of and not self.is_complete):
            return None
        if self.placement.is_sample:
            return None
        self._warned_of = count = self.bad_rows
        rows = counted(count, "bad row") + ("" if self.is_complete else " so far")
        return (
            f"the step {self.placement.name} has set aside {rows}; dask_rig.bad_rows() lists "
            f"them.{self.examples()}"
        )


class RecentTallies:
    """A scheduler has one, and so has a process that computes with no cluster."""

    def __init__(self) -> None:
        self._tallies: deque[Tally] = deque(maxlen=_RECENT_STEPS)

    def start(self, placement: StepPlacement) -> Tally:
        tally = Tally(placement)
        if not placement.is_sample:
            self._tallies.append(tally)
        return tally

    def find(self, use: str) -> Tally | None:
        return next((t for t in reversed(list(self._tallies)) if t.placement.use == use), None)

    def totals(self, uses: list[str], with_records: bool) -> list[Totals]:
        none = Totals(0.0, 0, [])
        return [each.totals(with_records) if each else none for each in map(self.find, uses)]

    def latest_records(self) -> list[str]:
        """Of each step's most recent run. Steps of one name that ran together all count."""
        tallies = list(self._tallies)
        restarted_at = {each.placement.name: each.started_at for each in tallies}
        latest = (each for each in tallies if each.active_at >= restarted_at[each.placement.name])
        return [record for each in latest for record in each.totals().records]


without_a_cluster = RecentTallies()
