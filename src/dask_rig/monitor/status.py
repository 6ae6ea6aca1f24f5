"""A cluster's status, from what its scheduler already knows. Every view shows this. No I/O."""

import re
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypedDict

FORMAT_VERSION = 1
TIERS = ("device", "host", "disk")
MOVES = ("device-to-host", "host-to-device", "disk-write", "disk-read")

#: What `Scheduler.identity` says of one worker.
Identity = Mapping[str, Any]


class GpuStatus(TypedDict):
    label: str
    uuid: str
    name: str
    vendor: str
    utilization: int | None
    memory_used: int | None
    memory_total: int | None


class WorkerStatus(TypedDict):
    name: str
    address: str
    status: str
    last_seen: float
    threads: int
    running_tasks: int
    gpus: list[GpuStatus]
    memory_used: int
    memory_limit: int | None
    device_memory_limit: int | None
    stored: dict[str, int]
    moved: dict[str, int]
    #: None for a worker that dask-rig did not start.
    children: int | None
    restarts: int | None
    last_fault: str | None
    gang: str | None
    ranks: list[int]


class Totals(TypedDict):
    workers: int
    gpus: int
    running_tasks: int
    stored: dict[str, int]
    children: int
    restarts: int


class HostStatus(TypedDict):
    name: str
    totals: Totals
    #: Each once, however many workers share it.
    gpus: list[GpuStatus]
    workers: list[WorkerStatus]


class GangStatus(TypedDict):
    id: str
    name: str
    size: int
    attempt: int
    seconds: float
    workers: list[str]


class Status(TypedDict):
    version: int
    scheduler: str
    time: float
    totals: Totals
    hosts: list[HostStatus]
    gangs: list[GangStatus]


def status_of(scheduler: str, workers: Mapping[str, Identity]) -> Status:
    """`workers` is by address, and may include workers that are not dask-rig's."""
    hostnames = {w["host"]: w["rig"]["hostname"] for w in workers.values() if "rig" in w}
    by_host = defaultdict(list)
    gangs: dict[str, GangStatus] = {}
    for address, worker in sorted(workers.items(), key=lambda item: _natural(item[1]["name"])):
        host = worker.get("rig", {}).get("hostname") or hostnames.get(worker["host"])
        by_host[host or worker["host"]].append(_worker(address, worker))
        if gang := worker["metrics"].get("rig_gang"):
            summary: Any = {key: gang[key] for key in ("id", "name", "size", "attempt", "seconds")}
            summary["workers"] = []
            gangs.setdefault(gang["id"], summary)["workers"].append(str(worker["name"]))
    hosts = [_host(name, by_host[name]) for name in sorted(by_host, key=_natural)]
    return Status(
        version=FORMAT_VERSION,
        scheduler=scheduler,
        time=time.time(),
        totals=_totals(
            [worker for host in hosts for worker in host["workers"]],
            sum(len(host["gpus"]) for host in hosts),
        ),
        hosts=hosts,
        gangs=list(gangs.values()),
    )


def stored_by(metrics: Mapping[str, Any]) -> dict[str, int]:
    """Bytes of results in each tier: from our store, or else from Dask's own."""
    if usage := metrics.get("rig"):
        return {tier: usage[tier] for tier in TIERS}
    spilled = metrics["spilled_bytes"]
    on_host = max(0, metrics["managed_bytes"] - spilled["memory"])
    return {"device": 0, "host": on_host, "disk": spilled["disk"]}


def moved_by(metrics: Mapping[str, Any]) -> dict[str, int]:
    """Bytes moved between tiers since the worker started."""
    moved = metrics.get("rig_worker", {}).get("moved", {})
    return {move: moved.get(move, 0) for move in MOVES}


def _worker(address: str, worker: Identity) -> WorkerStatus:
    metrics, introduction = worker["metrics"], worker.get("rig", {})
    counts, gang = metrics.get("task_counts", {}), metrics.get("rig_gang") or {}
    readings = metrics.get("gpu", {}).get("by-uuid", {})
    return WorkerStatus(
        name=str(worker["name"]),
        address=address,
        status=worker["status"],
        last_seen=worker["last_seen"],
        threads=worker["nthreads"],
        running_tasks=counts.get("executing", 0) + counts.get("long-running", 0),
        gpus=[_gpu(gpu, readings.get(gpu["uuid"])) for gpu in introduction.get("gpus", ())],
        memory_used=metrics["memory"],
        memory_limit=worker["memory_limit"] or None,
        device_memory_limit=introduction.get("device_memory_limit"),
        stored=stored_by(metrics),
        moved=moved_by(metrics),
        children=metrics.get("rig_worker", {}).get("children"),
        restarts=introduction.get("restarts"),
        last_fault=introduction.get("last_fault"),
        gang=gang.get("id"),
        ranks=list(gang.get("ranks", ())),
    )


def _gpu(gpu: Mapping[str, Any], reading: Any) -> GpuStatus:
    utilization, memory_used = reading or (None, None)
    return GpuStatus(
        label=gpu["label"],
        uuid=gpu["uuid"],
        name=gpu["name"],
        vendor=gpu["vendor"],
        utilization=utilization,
        memory_used=memory_used,
        memory_total=gpu["memory"],
    )


def _host(name: str, workers: list[WorkerStatus]) -> HostStatus:
    gpus = list({gpu["uuid"]: gpu for worker in workers for gpu in worker["gpus"]}.values())
    return HostStatus(name=name, totals=_totals(workers, len(gpus)), gpus=gpus, workers=workers)


def _totals(workers: list[WorkerStatus], gpus: int) -> Totals:
    return Totals(
        workers=len(workers),
        gpus=gpus,
        running_tasks=sum(worker["running_tasks"] for worker in workers),
        stored={tier: sum(worker["stored"][tier] for worker in workers) for tier in TIERS},
        children=sum(worker["children"] or 0 for worker in workers),
        restarts=sum(worker["restarts"] or 0 for worker in workers),
    )


def _natural(name: object) -> str:
    """So that gpu2 comes before gpu10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(name))
