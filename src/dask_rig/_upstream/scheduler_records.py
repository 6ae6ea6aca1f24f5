"""What a scheduler hears from its workers, and keeps about them and itself."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from distributed import Scheduler, Status
from distributed.scheduler import WorkerState
from tornado.routing import PathMatches, Rule

from dask_rig._upstream import patches
from dask_rig._upstream.worker_protocol import CUT_OFF_REASONS

#: In the metadata of a scheduler with the monitor, and in its cluster's `scheduler_info`.
HTTP_PREFIX_KEY = "dask-rig-http-prefix"
#: The activities in which a worker meters its spill files. P2P's files are not spills.
SPILLING_ACTIVITIES = ("execute", "gather-dep", "get-data", "memory-monitor")


def is_serving(worker: WorkerState) -> bool:
    """Not one that is draining, nor a handover store, which joins as if it were."""
    return worker.status in (Status.running, Status.paused)


def is_staying(worker: WorkerState) -> bool:
    """It serves, or has joined and is about to."""
    return is_serving(worker) or worker.status == Status.init


def staying(scheduler: Scheduler) -> list[WorkerState]:
    return list(filter(is_staying, scheduler.workers.values()))


def closing_reason(event: object) -> str | None:
    """If this event, on a worker's own topic, says that it has begun to close."""
    if isinstance(event, Mapping) and event.get("action") == "closing-worker":
        return str(event.get("reason"))
    return None


def is_faulty_closing(reason: str) -> bool:
    """Whether a worker that closes for this reason does so against everyone's wishes."""
    is_cut_off = reason in (*CUT_OFF_REASONS, "worker-heartbeat-error")
    # Dask puts the name of the method that raised in the middle.
    return is_cut_off or reason.endswith("-fail-hard")


def metered_bytes(metrics: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """Labels such as "disk-write", with bytes since the heartbeat before this one."""
    for key, amount in metrics["digests_total_since_heartbeat"].items():
        if isinstance(key, tuple) and key[0] in SPILLING_ACTIVITIES and key[-1] == "bytes":
            yield key[-2], int(amount)


def before_heartbeats(
    scheduler: Scheduler, listener: Callable[[str, dict[str, Any]], None]
) -> bool:
    """`listener` gets each worker's address and metrics, and may add to them. No hook does."""

    def wrap(usual: Callable[..., object]) -> Callable[..., object]:
        def heartbeat_worker(*, address: str, metrics: dict[str, Any], **rest: object) -> object:
            listener(address, metrics)
            return usual(address=address, metrics=metrics, **rest)

        return heartbeat_worker

    return patches.apply(patches.SPILL_TOTALS, scheduler.handlers, heartbeat_worker=wrap)


def http_routes(scheduler: Scheduler) -> dict[str, Rule]:
    return {
        rule.matcher.regex.pattern.removesuffix("$"): rule
        for rule in scheduler.http_application.wildcard_router.rules
        if isinstance(rule.matcher, PathMatches)
    }


def http_prefix(scheduler: Scheduler) -> str:
    """With a slash at each end. The scheduler does not keep it, but its routes begin with it."""
    paths = http_routes(scheduler)
    return next((path.removesuffix("health") for path in paths if path.endswith("/health")), "/")
