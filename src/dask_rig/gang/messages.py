"""What a rank and its worker say to each other. The worker relays the rank's by their names."""

from typing import Any, NamedTuple


class RankSetup(NamedTuple):
    config: bytes
    #: The function, and its arguments.
    call: bytes
    #: Whether that runs a whole script, which then has its own `__main__`.
    is_script: bool
    #: Pickled, as `partitions.Data` has it. None without data.
    layout: bytes | None
    #: Its `ShardPlan` of each collection, as plain tuples.
    plans: Any
    #: Whether it has its worker's share of a GPU, not all of it.
    is_sharing: bool
    host: str
    #: Its address, and the keys for it.
    scheduler: tuple[str, Any]


class Master(NamedTuple):
    """Where the ranks meet: from rank 0, and then to every rank."""

    host: str
    port: int


class Report(NamedTuple):
    values: bytes


class Result(NamedTuple):
    value: bytes


class Raised(NamedTuple):
    what: str
    traceback: str | None = None
    error: bytes | None = None
    exit_code: int | None = None


class Exit(NamedTuple):
    """To a rank that has given its result."""
