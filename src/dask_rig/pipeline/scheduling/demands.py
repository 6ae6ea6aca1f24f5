"""The work that pipelines have left, by the kind of worker that can do it."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from dask_rig.demand import Demand, seconds_each
from dask_rig.pipeline.scheduling.state import PipelineTask, Stage

# All count as one pipeline, since they share the same workers.
_PIPELINE = "steps"


def demands_of(
    stages: Collection[Stage], tasks: Iterable[PipelineTask], seconds: float
) -> Iterator[Demand]:
    for stage in stages:
        placement, most = stage.placement, stage.tasks_left
        if placement.workers:
            most = min(most, placement.workers * max(stage.slots_by_worker.values(), default=1))
        amount = stage.seconds_left / seconds
        if stage.permits and not placement.resources:
            yield Demand("call", 0, {}, None, 1)  # More workers would make it no faster.
        else:
            yield Demand("call", amount, placement.resources, _PIPELINE, most)
    # A `write` has submitted only some of its work.
    scale = max((1 + stage.to_come / max(stage.left, 1) for stage in stages), default=1)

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
        # A reduction that has yet to begin must not make the steps' feed look slow.
        each = functools.partial(seconds_each, unknown=0) if is_paced else seconds_each
        work = scale * sum(n * each(group) for group, n in counts.items())
        limit = round(scale * counts.total()) if is_paced else max(1, could_run[resources])
        yield Demand("task", work / seconds, dict(resources), _PIPELINE, limit)
