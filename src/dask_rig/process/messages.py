"""What a launcher, its template, a keeper and the keeper's child say to each other."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from dask_rig.process.inheritance import Inheritance

# These two are bare bytes, since they carry descriptors to a process with no channel yet.
FORK, DISMISS = b"fork", b"dismiss"


class TemplateSettings(NamedTuple):
    modules: Collection[str]
    pid_file: str | None
    #: Why an earlier try at importing left it unfit to fork.
    unsafe: str | None = None


class TemplateReady(NamedTuple):
    unsafe: str | None
    #: When each shared module's file was last changed.
    versions: Mapping[str, int]


class Keep(NamedTuple):
    """To a new keeper: fork your child."""

    name: str
    environ: Mapping[str, str]
    kind: str = "worker"


class Limit(NamedTuple):
    """To a keeper: end the tree if it grows beyond this."""

    size: int | None


class Kill(NamedTuple):
    """To a keeper: end the tree now."""


class Linger(NamedTuple):
    """To a keeper: once the child has exited, give the rest of its tree this long to end."""

    seconds: float


class Started(NamedTuple):
    #: Its pid, and when it started.
    keeper: tuple[int, int]
    child: int


class Terminated(NamedTuple):
    """The child got SIGTERM. Its keeper says so too, as a task may be holding the GIL."""


class Ended(NamedTuple):
    """A keeper's last word, once its whole tree is gone."""

    #: None if the keeper itself was killed, and so could not say.
    code: int | None
    #: The tree's size, if that is why it was ended.
    over_limit: int | None = None
    pids: frozenset[int] = frozenset()
    #: The names of the processes that were still running after `Linger`.
    outlasted: tuple[str, ...] = ()


class ExitCutOff(NamedTuple):
    """From a child whose exit ran out of time."""

    #: What it was still waiting for.
    unfinished: str


class Start(NamedTuple):
    """To a keeper's child."""

    inheritance: Inheritance
    #: Unpickled once that is adopted, and called with the channel and the shared page.
    main: bytes
