"""What the processes of a gang say to each other. A worker relays its rank's by their names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from distributed import Security


class GangSpec(NamedTuple):
    """From the client to the scheduler: the arguments of `gang.submit`, checked."""

    id: str
    name: str
    call: bytes
    is_script: bool
    layout: bytes | None
    size: int | None
    is_sharing: bool
    split: str
    workers: Sequence[str] | None
    retries: int
    wait: float
    exit_timeout: float | None
    stall: float | None
    max_interruptions: int


class RankSetup(NamedTuple):
    config: bytes
    #: The function, and its arguments.
    call: bytes
    #: Whether that runs a whole script, which then has its own `__main__`.
    is_script: bool
    #: Pickled, as `partitions.Data` has it. None without data.
    layout: bytes | None
    #: Its `ShardPlan` of each collection, as plain tuples.
    plans: Sequence[Sequence[Any]]
    #: Whether it has its worker's share of a GPU, not all of it.
    is_sharing: bool
    host: str
    #: Its address, and the keys for it.
    scheduler: tuple[str, Security]
    #: Where it writes its stacks on a signal.
    stacks_file: str
    drain_timeout: float


class Master(NamedTuple):
    """Where the ranks meet: from rank 0, and then to every rank."""

    host: str
    port: int


class Report(NamedTuple):
    values: bytes


class Progress(NamedTuple):
    """As good as a report for `stall`, and not passed on to the client."""


class Watching(NamedTuple):
    """The function has looked for a notice, so it was written to be interrupted."""


class Saving(NamedTuple):
    """The function has looked, and has been told to stop."""


class Terminated(NamedTuple):
    """The rank got SIGTERM, so the gang is to stop within that time."""

    seconds: float


class Notice(NamedTuple):
    """To a rank: the gang must stop."""


class Counted(NamedTuple):
    """The answer to that."""

    #: Of `should_stop`, so far.
    calls: int


class StopAt(NamedTuple):
    """To a rank: from this call on, `should_stop` is true."""

    call: int


class ShowStack(NamedTuple):
    all_threads: bool


class Stack(NamedTuple):
    text: str


class DatasetSplit(NamedTuple):
    """A library is splitting a dataset among the ranks, so they must all have the same one."""

    #: How many it has split before in this rank.
    number: int
    library: str
    fingerprint: str


class Exiting(NamedTuple):
    """The function has returned, and the rank waits for what that left running."""

    unfinished: str


class Result(NamedTuple):
    """Sent once nothing is left to wait for."""

    #: None if the function returned after a notice, since its work may then be half done.
    value: bytes | None


class Raised(NamedTuple):
    what: str
    traceback: str | None = None
    error: bytes | None = None
    exit_code: int | None = None


class Exit(NamedTuple):
    """To a rank that has given its result."""
