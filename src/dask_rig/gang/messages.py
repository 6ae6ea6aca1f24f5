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


class Master(NamedTuple):
    """Where the ranks meet: from rank 0, and then to every rank."""

    host: str
    port: int


class Report(NamedTuple):
    values: bytes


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

    value: bytes


class Raised(NamedTuple):
    what: str
    traceback: str | None = None
    error: bytes | None = None
    exit_code: int | None = None


class Exit(NamedTuple):
    """To a rank that has given its result."""
