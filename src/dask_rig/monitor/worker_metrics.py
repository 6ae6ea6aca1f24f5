"""Reading one worker's figures from its heartbeat, whoever started it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dask_rig._upstream.scheduler_records import metered_bytes

TIERS = ("device", "host", "disk")
MOVES = ("device-to-host", "host-to-device", "disk-write", "disk-read")
_METERED = "rig_metered"

#: What `Scheduler.identity` says of one worker.
Identity = Mapping[str, Any]


class Counts(NamedTuple):
    """The figures that only ever grow."""

    restarts: int = 0
    moved: Mapping[str, int] = {}
    received: Mapping[str, int] = {}

    def plus(self, other: "Counts", times: int = 1) -> "Counts":
        def added(ours: Mapping[str, int], theirs: Mapping[str, int]) -> dict[str, int]:
            return {**ours, **{key: ours.get(key, 0) + times * n for key, n in theirs.items()}}

        return Counts(
            self.restarts + times * other.restarts,
            added(self.moved, other.moved),
            added(self.received, other.received),
        )


def counts_of(worker: Identity) -> Counts:
    metrics = worker["metrics"]
    return Counts(
        worker.get("rig", {}).get("restarts", 0),
        moved_by(metrics) or {},
        metrics.get("rig_worker", {}).get("received") or {},
    )


def stored_by(metrics: Mapping[str, Any]) -> dict[str, int]:
    """Bytes of results in each tier: from our store, or else from Dask's own."""
    if usage := metrics.get("rig"):
        return {"device": usage["device"], "host": usage["host"], "disk": usage["disk"]}
    spilled = metrics["spilled_bytes"]
    on_host = max(0, metrics["managed_bytes"] - spilled["memory"])
    return {"device": 0, "host": on_host, "disk": spilled["disk"]}


def moved_by(metrics: Mapping[str, Any]) -> Mapping[str, int] | None:
    """Bytes moved between tiers since the worker started, if anyone has counted them."""
    moved: Mapping[str, int] | None = metrics.get("rig_worker", {}).get("moved")
    return metrics.get(_METERED) if moved is None else moved


class SpillMeter:
    """Adds up the spilling of a plain Dask worker, whose heartbeats have only what is new."""

    def __init__(self) -> None:
        self._totals = {"disk-write": 0, "disk-read": 0}
        self._on_disk = 0

    def add_totals(self, metrics: dict[str, Any]) -> None:
        new = dict.fromkeys(self._totals, 0)
        for move, size in metered_bytes(metrics):
            if move in new:
                new[move] += size
        # Dask does not meter the spills that a scatter causes, but its files grow.
        before, self._on_disk = self._on_disk, metrics["spilled_bytes"]["disk"]
        new["disk-write"] = max(new["disk-write"], self._on_disk - before)
        self._totals = {move: size + new[move] for move, size in self._totals.items()}
        metrics[_METERED] = self._totals
