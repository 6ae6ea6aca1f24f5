"""What a queue, a cloud or SSH must provide for its groups to be scaled."""

import abc
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

from dask_rig.scaling.poll_schedule import PollSchedule

_TAIL_LINES, _TAIL_CHARACTERS = 25, 4000

Cause = Literal["pre-empted", "out of time", "cancelled", "node failure"]


class GroupStatus(NamedTuple):
    state: Literal["queued", "running", "ending", "ended"]
    #: The provider's own word for it, or for why it waits.
    note: str = ""
    seconds_left: float | None = None
    #: Whether someone else ended it, so that the next may well work.
    was_taken_away: bool = False
    #: When one that waits is expected to start, in seconds since the epoch.
    starts_at: float | None = None
    #: Whether it is known to have ended in the queue, so that it has no output to look for.
    never_ran: bool = False
    #: Why it has ended, or is about to, if that is no doing of its own.
    cause: Cause | None = None


class Backend(abc.ABC):
    """Each group runs `dask-rig worker --managed`, with the group's name."""

    #: How many groups there can be.
    capacity: float = math.inf
    #: How long a group lasts, if that is limited and no status says.
    walltime: float | None = None
    #: Whether a group can wait its turn before it runs.
    has_queue = False
    #: How many nodes a group has, each with a launcher.
    nodes = 1

    def __init__(self) -> None:
        #: The provider's object for each group that it has accepted.
        self.accepted: dict[str, Any] = {}
        self.poll_schedule = PollSchedule(shortest=1.0, longest=30.0)

    @abc.abstractmethod
    async def start(self, name: str, is_wanted: Callable[[], bool]) -> None:
        """Returns once the provider has the request.

        It is never cancelled, which could lose track of what it began. It may give up
        early once the group is no longer wanted, and must have a time limit.
        """

    def note_ready(self, name: str) -> None:
        """All its workers have joined."""
        return

    @abc.abstractmethod
    async def stop(self, names: Collection[str]) -> None:
        """Also called after a start that failed. Raises if anything may be left."""

    @abc.abstractmethod
    async def survey(self, names: Collection[str]) -> Mapping[str, GroupStatus]:
        """Leaves out those whose state is not known."""

    @abc.abstractmethod
    async def explain(self, name: str) -> str:
        """The end of the group's output, with its source, or nothing."""

    @abc.abstractmethod
    def label(self, name: str) -> str:
        """As the user knows it: "job 1234"."""


def tail(source: str, output: str) -> str:
    lines = output.rstrip()[-_TAIL_CHARACTERS:].splitlines()[-_TAIL_LINES:]
    return "\n  ".join([f"The end of {source}:", *lines]) if lines else ""
