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
    #: None asks for a worker that has no GPU.
    resources: dict[str, float] | None
    #: Whether its input or its result is on a GPU, so that its neighbours need one too.
    has_device_data: bool
    #: A count, or below 1 a fraction.
    max_bad_rows: float
    timeout: float | None
    requirement: Requirement = SCHEDULING

    @property
    def needs_gpu(self) -> bool:
        return "GPU" in (self.resources or ())

    @property
    def is_isolated(self) -> bool:
        """Whether it runs in a process of its own."""
        return bool(self.max_bad_rows or self.timeout)


def has_gpu(worker: WorkerState) -> bool:
    return bool(worker.resources.get("GPU") or worker.extra.get("rig", {}).get("gpus"))


class Report(NamedTuple):
    """Of one partition."""

    rows: int
    seconds: float
    #: The size of the first batch that ran out of memory, and the size that then fitted.
    halved: tuple[int, int] | None


def halving_warning(name: str, too_many: int, fitted: int) -> str:
    return (
        f"the step {name} ran out of GPU memory with a batch of {too_many} rows, which was halved "
        f"to {fitted}; give batch_size={fitted} to start there"
    )
