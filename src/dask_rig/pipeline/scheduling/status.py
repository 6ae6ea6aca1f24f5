"""What `status` and the page say of each step."""

from collections.abc import Collection, Mapping
from typing import Any

from dask.utils import format_time

from dask_rig.pipeline.missing_resources import listed
from dask_rig.pipeline.scheduling.state import Stage, partition_of
from dask_rig.planning.records import counted

# Workers that spend this share of their time in steps are what holds the pipeline back.
_BUSY = 0.75
_MOST_NAMED = 4


def activities_of(stages: Collection[Stage], now: float) -> list[dict[str, Any]]:
    rates = {
        stage: stage.throughput.rates(stage.lanes, now, bool(stage.running)) for stage in stages
    }
    activities = []
    for stage, own in rates.items():
        placement, total = stage.placement, stage.total
        on = listed(placement.resources) if placement.resources else "CPU"
        on = "GPU" if on == "GPU=1" else on
        waiting = len(stage.ready) + max(0, len(stage.running) - stage.slots)
        names = sorted(str(worker.name) for worker in stage.slots_by_worker)
        is_confined = names and (stage.is_divided or placement.workers)
        where = f" ({_some(names)})" if is_confined else ""
        text = f"{placement.name} on {on}{where}: {stage.done} of {total} partitions"
        if bad_rows := stage.tally.bad_rows:
            text += f", {counted(bad_rows, 'bad row')}"
        bottleneck = waits_for = None
        if not stage.slots:
            waits_for = "a worker"
            text += "; no worker can run it"
        elif own and own[0]:
            bottleneck, verdict = _bottleneck(stage, _busy_share(stage, rates))
            speed = f"{own[0]:,.0f}" if own[0] >= 10 else f"{own[0]:.2g}"
            text += f", {speed} rows/s, {own[1]:.0%} busy, {waiting} waiting; {verdict}"
        else:
            waits_for = _awaited(stage, now)
            text += f", 0 rows/s; it waits for {waits_for}"
        slow_calls = [
            {"partition": c.partition, "seconds": now - c.began_at, "stack": c.stack}
            for c in stage.slow_calls.values()
        ]
        if slow_calls and not waits_for:
            text += f"; slow: {_slowest_call(stage, now)}"
        activities.append(
            {
                "text": text,
                "name": placement.name,
                "on": on,
                "workers": len(stage.slots_by_worker),
                "worker_names": names,
                "partitions": total,
                "done": stage.done,
                "waiting": waiting,
                "rows_per_second": own[0] if own else 0.0,
                "busy": own[1] if own else 0.0,
                "bottleneck": bottleneck,
                "waits_for": waits_for,
                "bad_rows": bad_rows,
                "slow_calls": slow_calls,
            }
        )
    return activities


def _some(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= _MOST_NAMED else counted(len(names), "worker")


def _busy_share(stage: Stage, rates: Mapping[Stage, tuple[float, float] | None]) -> float:
    """Steps that have the same workers share their time."""
    own, total = stage.slots_by_worker.keys(), 0.0
    for other, rate in rates.items():
        if rate and (other is stage or not (stage.permits or other.permits)):
            total += rate[1] * len(own & other.slots_by_worker.keys()) / len(own)
    return total


def _bottleneck(stage: Stage, busy: float) -> tuple[str, str]:
    if busy >= _BUSY and stage.permits:
        return "concurrency", "its concurrency is the bottleneck"
    if busy >= _BUSY and stage.placement.needs_gpu:
        return "gpu", "the GPU is the bottleneck"
    if busy >= _BUSY:
        return "step", "the step is the bottleneck"
    if _follows_a_later_step(stage):
        return "later", "it keeps pace with a later step"
    if stage.surroundings.is_mostly_after:
        return "writer", "the work after it, such as writing, is the bottleneck"
    return "feed", "its feed is the bottleneck"


def _follows_a_later_step(stage: Stage) -> bool:
    return not stage.queued and stage.under_way < len(stage.unfinished)


def _awaited(stage: Stage, now: float) -> str:
    workers = stage.slots_by_worker
    gangs = [each.metrics.get("rig_gang") for each in workers]
    if all(gangs):
        return f"the gang {gangs[0]['name']}, which holds its workers"  # type: ignore[index]
    if all(each.status.name == "paused" for each in workers):
        return "its workers, which are paused"
    if stage.slow_calls:
        return _slowest_call(stage, now)
    for task in stage.running:
        if (worker := task.processing_on) and task in worker.executing:
            return f"partition {partition_of(task)}, which {worker.name} is running"
    if stage.running:
        return "its workers, which are busy or do not answer"
    if _follows_a_later_step(stage):
        return "a later step"
    return "the work after it" if stage.surroundings.running_after else "its input"


def _slowest_call(stage: Stage, now: float) -> str:
    call = min(stage.slow_calls.values(), key=lambda each: each.began_at)
    return f"a call for {call.where}, now at {format_time(now - call.began_at)}"
