"""A cluster's status, from what its scheduler already knows. Every view shows this. No I/O."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, cast

from dask_rig.launch.roles import is_handover_store
from dask_rig.monitor.faults import Fault
from dask_rig.monitor.roster import Departed, Roster
from dask_rig.monitor.worker_metrics import MOVES, Counts, Identity, moved_by, stored_by

FORMAT_VERSION = 1
#: Under this key, the scheduler's metadata has a list for each kind of activity.
ACTIVITIES_KEY = "dask-rig-activities"

_NOTHING: Mapping[str, Any] = {}
_UNMETERED = {"device-to-host": 0, "host-to-device": 0, "disk-write": None, "disk-read": None}


class GpuStatus(TypedDict):
    label: str
    uuid: str
    name: str
    vendor: str
    utilization: int | None
    memory_used: int | None
    memory_total: int | None
    is_lost: bool


class WorkerStatus(TypedDict):
    name: str
    address: str
    status: str
    #: Dask's `status`, or "silent".
    state: str
    last_seen: float
    threads: int
    running_tasks: int
    gpus: list[GpuStatus]
    memory_used: int
    memory_limit: int | None
    device_memory_limit: int | None
    stored: dict[str, int]
    moved: Mapping[str, int | None]
    #: None for a worker that dask-rig did not start.
    received: Mapping[str, int] | None
    kept: int | None
    children: int | None
    restarts: int | None
    last_fault: str | None
    gang: str | None
    ranks: list[int]


class MissingWorker(TypedDict):
    name: str
    #: "restarting" or "missing".
    state: str
    since: float
    reason: str
    gpus: list[GpuStatus]
    restarts: int | None


class Totals(TypedDict):
    workers: int
    planned_workers: int
    gpus: int
    planned_gpus: int
    running_tasks: int
    stored: dict[str, int]
    received: dict[str, int]
    kept: int
    children: int
    restarts: int


class HostStatus(TypedDict):
    name: str
    totals: Totals
    #: Each once, however many workers share it.
    gpus: list[GpuStatus]
    workers: list[WorkerStatus]
    missing: list[MissingWorker]


class GangStatus(TypedDict):
    id: str
    name: str
    size: int
    attempt: int
    seconds: float
    workers: list[str]


class HandoverStoreStatus(TypedDict):
    name: str
    address: str
    host: str
    bytes: int


class Status(TypedDict):
    version: int
    scheduler: str
    #: By the scheduler's clock, as all times are.
    time: float
    totals: Totals
    hosts: list[HostStatus]
    gangs: list[GangStatus]
    parked: list[HandoverStoreStatus]
    activities: dict[str, list[dict[str, Any]]]
    #: The latest first.
    faults: list[Fault]
    fault_counts: dict[str, int]


def status_of(
    scheduler: str,
    workers: Mapping[str, Identity],
    now: float,
    roster: Roster | None = None,
    activities: Any = None,
) -> Status:
    """`workers` is by address, and may include handover stores and plain Dask workers."""
    roster = roster or Roster.from_events((), workers.values(), now)
    silent_before = now - silent_after(len(workers))
    present, missing = defaultdict(list), defaultdict(list)
    gangs: dict[str, GangStatus] = {}
    parked = []
    for address, worker in sorted(workers.items(), key=lambda item: natural(item[1]["name"])):
        name, host, metrics = str(worker["name"]), roster.host_of(worker), worker["metrics"]
        if is_handover_store(worker):
            size = stored_by(metrics)["disk"]
            parked.append(HandoverStoreStatus(name=name, address=address, host=host, bytes=size))
            continue
        row = _worker(address, worker, silent_before)
        if earlier := roster.carried_over.get(name):
            _add_earlier(row, earlier)
        present[host].append(row)
        if gang := metrics.get("rig_gang"):
            summary: Any = {key: gang[key] for key in ("id", "name", "size", "attempt", "seconds")}
            summary["workers"] = []
            gangs.setdefault(gang["id"], summary)["workers"].append(name)
    for gone in sorted(roster.missing, key=lambda gone: natural(gone.name)):
        missing[gone.host].append(_missing(gone, now))
    unclaimed = dict(roster.unclaimed)
    hosts = [
        _host(name, present[name], missing[name], unclaimed.pop(name, Counts()))
        for name in sorted({*present, *missing}, key=natural)
    ]
    return Status(
        version=FORMAT_VERSION,
        scheduler=scheduler,
        time=now,
        totals=_totals([host["totals"] for host in hosts], unclaimed.values()),
        hosts=hosts,
        gangs=list(gangs.values()),
        parked=parked,
        activities=_activities(activities),
        faults=[fault.copy() for fault in reversed(list(roster.faults.recent))],
        fault_counts=dict(roster.faults.counts),
    )


def silent_after(workers: int) -> float:
    """Seconds: at least five heartbeats, which Dask spaces out as a cluster grows."""
    return 10 + workers / 40


@functools.lru_cache(maxsize=16384)
def natural(name: object) -> str:
    """So that gpu2 comes before gpu10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(name))


def _worker(address: str, worker: Identity, silent_before: float) -> WorkerStatus:
    metrics, info = worker["metrics"], worker.get("rig", _NOTHING)
    counts, gang = metrics.get("task_counts", _NOTHING), metrics.get("rig_gang") or _NOTHING
    own, cards = metrics.get("rig_worker", _NOTHING), metrics.get("gpu", _NOTHING)
    moved, fault = moved_by(metrics), info.get("last_fault")
    return {
        "name": str(worker["name"]),
        "address": address,
        "status": worker["status"],
        "state": "silent" if worker["last_seen"] < silent_before else worker["status"],
        "last_seen": worker["last_seen"],
        "threads": worker["nthreads"],
        "running_tasks": counts.get("executing", 0) + counts.get("long-running", 0),
        "gpus": [_gpu(gpu, cards) for gpu in info.get("gpus", ())],
        "memory_used": metrics["memory"],
        "memory_limit": worker["memory_limit"] or None,
        "device_memory_limit": info.get("device_memory_limit"),
        "stored": stored_by(metrics),
        "moved": {**_UNMETERED} if moved is None else {move: moved.get(move, 0) for move in MOVES},
        "received": own.get("received"),
        "kept": own.get("kept"),
        "children": own.get("children"),
        "restarts": info.get("restarts"),
        "last_fault": fault and _without_subject(fault),
        "gang": gang.get("id"),
        "ranks": list(gang.get("ranks", ())),
    }


def _without_subject(fault: str) -> str:
    """A launcher words a fault to follow the worker's name."""
    return f"it {fault}" if fault.startswith("and ") else fault


def _add_earlier(worker: WorkerStatus, earlier: Counts) -> None:
    if worker["restarts"] is not None:
        worker["restarts"] += earlier.restarts
    worker["moved"] = {
        move: None if size is None else size + earlier.moved.get(move, 0)
        for move, size in worker["moved"].items()
    }
    if earlier.received:
        worker["received"] = _sum_by_key([earlier.received, worker["received"]])


def _missing(gone: Departed, now: float) -> MissingWorker:
    assert gone.fault is not None
    return MissingWorker(
        name=gone.name,
        state="restarting" if gone.is_restarting(now) else "missing",
        since=gone.fault["time"],
        reason=_without_subject(gone.fault["text"].removeprefix(f"worker {gone.name} ")),
        gpus=[_gpu(gpu, _NOTHING) for gpu in gone.gpus],
        restarts=gone.counts.restarts if gone.launcher else None,
    )


def _gpu(gpu: Mapping[str, Any], cards: Mapping[str, Any]) -> GpuStatus:
    uuid = gpu["uuid"]
    utilization, memory_used = cards.get("by-uuid", _NOTHING).get(uuid) or (None, None)
    return {
        "label": gpu["label"],
        "uuid": uuid,
        "name": gpu["name"],
        "vendor": gpu["vendor"],
        "utilization": utilization,
        "memory_used": memory_used,
        "memory_total": gpu["memory"],
        "is_lost": uuid in cards.get("lost", ()),
    }


def _host(
    name: str, workers: list[WorkerStatus], missing: list[MissingWorker], unclaimed: Counts
) -> HostStatus:
    gpus: dict[str, GpuStatus] = {}
    stored = {"device": 0, "host": 0, "disk": 0}
    tasks = kept = children = restarts = 0
    # One loop, since this is most of what a large cluster's status costs.
    for worker in workers:
        for gpu in worker["gpus"]:
            if worker["state"] != "silent" or gpu["uuid"] not in gpus:
                gpus[gpu["uuid"]] = gpu
        for tier, size in worker["stored"].items():
            stored[tier] += size
        tasks += worker["running_tasks"]
        kept += worker["kept"] or 0
        children += worker["children"] or 0
        restarts += worker["restarts"] or 0
    totals = Totals(
        workers=len(workers),
        planned_workers=len(workers) + len(missing),
        gpus=sum(not gpu["is_lost"] for gpu in gpus.values()),
        planned_gpus=len({*gpus, *(gpu["uuid"] for gone in missing for gpu in gone["gpus"])}),
        running_tasks=tasks,
        stored=stored,
        received=_sum_by_key([unclaimed.received, *(each["received"] for each in workers)]),
        kept=kept,
        children=children,
        restarts=restarts + unclaimed.restarts,
    )
    return HostStatus(
        name=name, totals=totals, gpus=list(gpus.values()), workers=workers, missing=missing
    )


def _totals(hosts: list[Any], of_other_hosts: Iterable[Counts]) -> Totals:
    others = list(of_other_hosts)
    numbers = [key for key, kind in Totals.__annotations__.items() if kind is int]
    totals: Any = {key: sum(host[key] for host in hosts) for key in numbers}
    totals["restarts"] += sum(counts.restarts for counts in others)
    nothing = {"device": 0, "host": 0, "disk": 0}
    totals["stored"] = _sum_by_key([nothing, *(host["stored"] for host in hosts)])
    totals["received"] = _sum_by_key(
        [*(host["received"] for host in hosts), *(counts.received for counts in others)]
    )
    return cast(Totals, totals)


def _sum_by_key(parts: Iterable[Mapping[str, int] | None]) -> dict[str, int]:
    total: dict[str, int] = {}
    for part in filter(None, parts):
        for key, size in part.items():
            total[key] = total.get(key, 0) + size
    return total


def _activities(metadata: Any) -> dict[str, list[dict[str, Any]]]:
    """Any client can write there, so what has another shape is left out."""
    return {
        str(kind): [dict(each) for each in listed if isinstance(each, Mapping) and "text" in each]
        for kind, listed in (list(metadata.items()) if isinstance(metadata, Mapping) else ())
        if isinstance(listed, list | tuple)
    }
