"""A status in Prometheus's text format."""

from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from dask_rig.monitor.status import HostStatus, MissingWorker, Status, WorkerStatus

#: A name, its labels, and its value if that is known.
Sample = tuple[str, dict[str, str], float | None]

_HELP = {
    "gpu_utilization_ratio": "How busy the GPU is, from 0 to 1",
    "gpu_memory_used_bytes": "GPU memory in use, by any process",
    "gpu_memory_capacity_bytes": "The GPU's size",
    "workers": "Workers that have joined, not counting handover stores",
    "workers_planned": "Workers that have joined, and those that are missing after a fault",
    "worker_up": "0 if the worker is missing or silent, or its GPU is lost",
    "worker_gpu_info": "Which GPUs a worker has",
    "worker_stored_bytes": "Results in each tier",
    "worker_moved_bytes_total": "Results moved between tiers",
    "worker_received_bytes_total": "Results received from other workers, by route",
    "worker_kept_bytes": "Freed memory that is held for reuse",
    "worker_child_processes": "Processes under the worker, ranks included",
    "worker_restarts_total": "How often the worker has been replaced",
    "restarts_total": "Restarts of all workers, those that have left included",
    "faults_total": "Faults since the scheduler started",
    "parked_bytes": "Results that handover stores hold until workers join",
    "gangs": "Gangs that are running",
    "gang_ranks": "Ranks in running gangs of that function",
}


def exposition(status: Status, namespace: str | None) -> str:
    # Late, since every cluster imports this module, and few are scraped.
    from prometheus_client import Metric, generate_latest

    prefix = f"{namespace}_rig" if namespace else "rig"
    metrics: dict[str, Metric] = {}
    for name, labels, value in _samples(status):
        if value is None:
            continue
        if name not in metrics:
            family = name.removesuffix("_total")
            kind = "gauge" if family == name else "counter"
            metrics[name] = Metric(f"{prefix}_{family}", _HELP[name], kind)
        metrics[name].add_sample(f"{prefix}_{name}", labels, value)
    # Not the process's registry, which all its schedulers would share.
    collector: Any = SimpleNamespace(collect=metrics.values)
    return generate_latest(collector).decode()


def _samples(status: Status) -> Iterator[Sample]:
    for host in status["hosts"]:
        yield from _of_gpus(host)
        yield from _of_workers(host)
    totals = status["totals"]
    yield "workers", {}, totals["workers"]
    yield "workers_planned", {}, totals["planned_workers"]
    yield "restarts_total", {}, totals["restarts"]
    for kind, count in status["fault_counts"].items():
        yield "faults_total", {"kind": kind}, count
    yield "parked_bytes", {}, sum(store["bytes"] for store in status["parked"])
    yield "gangs", {}, len(status["gangs"])
    ranks: defaultdict[str, int] = defaultdict(int)
    for gang in status["gangs"]:
        ranks[gang["name"]] += gang["size"]
    for name, count in ranks.items():
        yield "gang_ranks", {"function": name}, count


def _of_gpus(host: HostStatus) -> Iterator[Sample]:
    for gpu in host["gpus"]:
        labels = {
            "host": host["name"],
            "gpu": gpu["label"],
            "uuid": gpu["uuid"],
            "model": gpu["name"],
        }
        rate = gpu["utilization"]
        yield "gpu_utilization_ratio", labels, None if rate is None else rate / 100
        yield "gpu_memory_used_bytes", labels, gpu["memory_used"]
        yield "gpu_memory_capacity_bytes", labels, gpu["memory_total"]


def _of_workers(host: HostStatus) -> Iterator[Sample]:
    for worker in host["workers"]:
        labels = {"host": host["name"], "worker": worker["name"]}
        is_down = worker["state"] == "silent" or any(gpu["is_lost"] for gpu in worker["gpus"])
        yield from _of_slot(worker, labels, is_down)
        for tier, size in worker["stored"].items():
            yield "worker_stored_bytes", {**labels, "tier": tier}, size
        for move, moved in worker["moved"].items():
            yield "worker_moved_bytes_total", {**labels, "activity": move}, moved
        for route, size in (worker["received"] or {}).items():
            yield "worker_received_bytes_total", {**labels, "route": route}, size
        yield "worker_kept_bytes", labels, worker["kept"]
        yield "worker_child_processes", labels, worker["children"]
    for gone in host["missing"]:
        yield from _of_slot(gone, {"host": host["name"], "worker": gone["name"]}, is_down=True)


def _of_slot(
    worker: WorkerStatus | MissingWorker, labels: dict[str, str], is_down: bool
) -> Iterator[Sample]:
    yield "worker_up", labels, int(not is_down)
    yield "worker_restarts_total", labels, worker["restarts"]
    for gpu in worker["gpus"]:
        yield "worker_gpu_info", {**labels, "gpu": gpu["label"], "uuid": gpu["uuid"]}, 1
