"""The work that pipelines have left, by the kind of worker that can do it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from dask_rig.demand import Demand, seconds_each
from dask_rig.pipeline.scheduling.state import PipelineTask, Stage

# All count as one pipeline, since they share the same workers.
_PIPELINE = "steps"


def demands_of(
    stages: Collection[Stage], tasks: Iterable[PipelineTask], seconds: float, to_come: float = 0.0
) -> Iterator[Demand]:
    """`to_come` is the work that has yet to be submitted, as a multiple of that which has."""
    scale = 1 + to_come
    for stage in stages:
        left = len(stage.unfinished) * scale
        amount = left * (stage.throughput.seconds_each or 0) / seconds
        yield Demand("call", amount, stage.placement.resources, _PIPELINE, round(left))

    usual = {"GPU": 1.0} if any(stage.placement.has_device_data for stage in stages) else {}
    by_group: defaultdict[Any, Counter[Any]] = defaultdict(Counter)
    could_run: Counter[Any] = Counter()
    for record in tasks:
        task = record.task
        if not record.stage and (record.is_pending or task.state in ("queued", "processing")):
            own = record.held.resources if record.held else task.resource_restrictions
            resources = tuple((own or usual).items())
            by_group[resources][task.group] += 1
            is_due = record.is_requested or not record.needs_request
            could_run[resources] += is_due and task.state != "waiting"
    # Until each step has been timed, nothing says how fast its input will be wanted.
    is_paced = stages and all(stage.throughput.seconds_each for stage in stages)
    for resources, counts in by_group.items():
        work = scale * sum(n * seconds_each(group) for group, n in counts.items())
        limit = round(scale * counts.total()) if is_paced else max(1, could_run[resources])
        yield Demand("task", work / seconds, dict(resources), _PIPELINE, limit)
