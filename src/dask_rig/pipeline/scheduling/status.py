"""What `status` and the page say of each step."""

from collections.abc import Collection
from typing import Any

from dask_rig.pipeline.missing_resources import listed
from dask_rig.pipeline.scheduling.state import Stage

ACTIVITIES_KEY = ["dask-rig-activities", "steps"]
# Workers that spend this share of their time in steps are what holds the pipeline back.
_BUSY = 0.75


def activities_of(stages: Collection[Stage], now: float) -> list[dict[str, Any]]:
    rates = {
        stage: stage.throughput.rates(stage.slots, None if stage.running else now)
        for stage in stages
    }
    activities = []
    for stage, own in rates.items():
        placement, total = stage.placement, stage.done + len(stage.unfinished)
        on = (
            "CPU"
            if placement.resources is None
            else "GPU"
            if placement.resources == {"GPU": 1}
            else None
        )
        on = on or listed(placement.resources or {})
        waiting = len(stage.ready) + max(0, len(stage.running) - stage.slots)
        text = f"{placement.name} on {on}: {stage.done} of {total} partitions"
        bottleneck = None
        if own:
            # Steps on one kind of worker share its time.
            busy = sum(
                r[1] for s, r in rates.items() if r and s.placement.resources == placement.resources
            )
            bottleneck, verdict = _bottleneck(stage, busy)
            speed = f"{own[0]:,.0f}" if own[0] >= 10 else f"{own[0]:.2g}"
            text += f", {speed} rows/s, {own[1]:.0%} busy, {waiting} waiting; {verdict}"
        elif not stage.slots:
            text += "; no worker can run it"
        activities.append(
            {
                "text": text,
                "name": placement.name,
                "on": on,
                "workers": len(stage.slots_by_worker),
                "partitions": total,
                "done": stage.done,
                "waiting": waiting,
                "rows_per_second": own and own[0],
                "busy": own and own[1],
                "bottleneck": bottleneck,
            }
        )
    return activities


def _bottleneck(stage: Stage, busy: float) -> tuple[str, str]:
    if busy >= _BUSY and "GPU" in (stage.placement.resources or ()):
        return "gpu", "the GPU is the bottleneck"
    if busy >= _BUSY:
        return "step", "the step is the bottleneck"
    if not stage.queued and stage.under_way < len(stage.unfinished):
        return "later", "it keeps pace with a later step"
    return "feed", "its feed is the bottleneck"
