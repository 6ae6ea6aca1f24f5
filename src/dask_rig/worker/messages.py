"""What a worker and its launcher say to each other."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dask_rig.options import Options

#: The name of the scheduler extension's part for draining.
DRAINING_PART = "dask-rig-draining"
#: In a worker's Dask config: the bytes of shards that it may hold outside its memory limit.
SPARE_MEMORY_KEY = "distributed.worker.memory.rig-spare"


class Setup(NamedTuple):
    """What holds the user's objects stays pickled until the worker is ready for them."""

    config: bytes
    class_and_arguments: bytes
    own_env: Mapping[str, str]
    has_preloads: bool
    options: Options
    lifetime: float | None
    launcher_id: str
    launcher_pid: int
    #: For the scheduler, about those that had this slot before.
    past: Mapping[str, Any]


class Drain(NamedTuple):
    """Take no more tasks, and leave it to the launcher whether another worker follows."""


class Stop(NamedTuple):
    timeout: float
    reason: str
    #: How long its background work may take after that. None is `drain_timeout`.
    exit_seconds: float | None = None


class Running(NamedTuple):
    pid: int
    address: str
    directory: str


class Failed(NamedTuple):
    """It could not start."""

    summary: str
    traceback: str | None = None
    pickled_error: bytes | None = None
    wrong_device: bool = False


class Broken(NamedTuple):
    """Its CUDA context can never be used again."""

    error: str


class Dismissed(NamedTuple):
    """The scheduler has told it to close."""


class Closed(NamedTuple):
    """It has shut down in good order."""

    reason: str
