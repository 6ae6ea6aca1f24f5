"""What a step's tasks and the scheduler tell each other."""

from dataclasses import dataclass
from typing import NamedTuple

from dask_rig._upstream.scheduling import WorkerState
from dask_rig.extension import Requirement

#: The name of a task's `Report` in its metadata.
REPORT = "dask-rig-step"
SCHEDULING = Requirement("pipeline.scheduling.plugin:Steps")


@dataclass(frozen=True)
class StepPlacement:
    """It is an argument in the graph, since Dask's optimisers drop annotations."""

    name: str
    #: Equal for steps that can share one instance.
    identity: str
    #: The key of its factory, which tells one use of a step from another.
    use: str
    partitions: int
    #: None asks for a worker that has no GPU, and an empty dict prefers one.
    resources: dict[str, float] | None
    #: Whether its input or its result is on a GPU, so that its neighbours need one too.
    has_device_data: bool
    #: A count, or below 1 a fraction.
    max_bad_rows: float
    timeout: float | None
    batch_size: int | None = None
    #: Whether a batch may take rows from several partitions.
    spans_partitions: bool = False
    workers: int | None = None
    #: None unless the step is async.
    concurrency: int | None = None
    #: Whether it runs only to show what the step returns.
    is_sample: bool = False
    #: Whether each row is sure to give one row.
    keeps_rows: bool = False
    #: Whether the scheduler may choose which partitions share a task.
    may_be_grouped: bool = True
    requirement: Requirement = SCHEDULING

    @property
    def needs_gpu(self) -> bool:
        return "GPU" in (self.resources or ())

    @property
    def is_isolated(self) -> bool:
        """Whether it runs in a process of its own."""
        return bool(self.max_bad_rows or self.timeout) and not self.concurrency


def has_gpu(worker: WorkerState) -> bool:
    return bool(worker.resources.get("GPU") or worker.extra.get("rig", {}).get("gpus"))


class Report(NamedTuple):
    """Of one task."""

    #: The rows of each of its partitions.
    sizes: list[int]
    #: For an async step, its calls' time divided by the concurrency.
    seconds: float
    load_seconds: float
    #: The size of the first batch that ran out of memory, and the size that then fitted.
    halved: tuple[int, int] | None


def halving_warning(name: str, too_many: int, fitted: int) -> str:
    return (
        f"the step {name} ran out of GPU memory with a batch of {too_many} rows, which was halved "
        f"to {fitted}; give batch_size={fitted} to start there"
    )
