"""What a run's folder holds. Each record is one JSON file, with one writer. See docs/runs.md."""

from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT_VERSION = 1

Ending = Literal["finished", "failed", "cancelled", "out of time", "pre-empted"]


@dataclass(frozen=True, kw_only=True)
class Description:
    name: str
    #: All times are in seconds since the epoch.
    created: float
    directory: str
    #: The script, as the user named it, and its arguments.
    command: list[str]
    #: The kind of queue, as a cluster file names it, and the keywords needed to ask it about jobs.
    scheduler: str | None = None
    queue_access: dict[str, Any] = field(default_factory=dict)
    #: How the tag of each job that belongs to the run begins.
    job_tag: str | None = None
    #: Within the snapshot. Only a run of `dask-rig submit` has one.
    script: str | None = None
    resubmissions: int = 0
    #: How many submitted runs have had this name.
    number: int = 1


@dataclass(frozen=True, kw_only=True)
class Submission:
    """The driver's job for one attempt."""

    job_id: str
    at: float


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One life of a driver, which is the process that has the scheduler."""

    number: int
    host: str
    pid: int
    pid_space: str
    job_id: str | None
    started: float
    #: When it last showed that it was alive.
    seen: float
    #: When its job reaches the walltime.
    deadline: float | None = None
    address: str | None = None
    dashboard: str | None = None
    worker_jobs: list[str] = field(default_factory=list)
    #: The signal that told it to stop, and what the queue then gave as the cause.
    signal: str | None = None
    cause: str | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    state: Ending
    at: float
    #: The script's error, or what became of the job.
    reason: str = ""
    exit_status: int | None = None
