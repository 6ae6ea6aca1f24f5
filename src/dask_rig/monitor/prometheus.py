"""A status in Prometheus's text format."""

from collections import defaultdict
from collections.abc import Iterator

from dask_rig.monitor.status import Status

_HELP = {
    "gpu_utilization_ratio": "How busy the GPU is, from 0 to 1",
    "gpu_memory_used_bytes": "GPU memory in use, by any process",
    "gpu_memory_capacity_bytes": "The GPU's size",
    "worker_gpu_info": "Which GPUs a worker has",
    "worker_stored_bytes": "Results in each tier",
    "worker_moved_bytes_total": "Results moved between tiers",
    "worker_child_processes": "Processes under the worker, ranks included",
    "worker_restarts_total": "How often the worker has been replaced",
    "gangs": "Gangs that are running",
    "gang_ranks": "Ranks in running gangs of that function",
}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def exposition(status: Status, namespace: str | None) -> str:
    prefix = f"{namespace}_rig" if namespace else "rig"
    samples = defaultdict(list)
    for name, labels, value in _samples(status):
        if value is not None:
            samples[name].append(f"{prefix}_{name}{labels and f'{{{labels}}}'} {value}")
    lines = []
    for name, own in samples.items():
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP {prefix}_{name} {_HELP[name]}", f"# TYPE {prefix}_{name} {kind}", *own]
    return "\n".join(lines) + "\n"


def _labels(**labels: str) -> str:
    return ",".join(f'{name}="{text.translate(_ESCAPES)}"' for name, text in labels.items())


def _samples(status: Status) -> Iterator[tuple[str, str, float | None]]:
    for host in status["hosts"]:
        for gpu in host["gpus"]:
            labels = _labels(
                host=host["name"], gpu=gpu["label"], uuid=gpu["uuid"], model=gpu["name"]
            )
            rate = gpu["utilization"]
            yield "gpu_utilization_ratio", labels, None if rate is None else rate / 100
            yield "gpu_memory_used_bytes", labels, gpu["memory_used"]
            yield "gpu_memory_capacity_bytes", labels, gpu["memory_total"]
        for worker in host["workers"]:
            labels = _labels(host=host["name"], worker=worker["name"])
            for gpu in worker["gpus"]:
                yield (
                    "worker_gpu_info",
                    f"{labels},{_labels(gpu=gpu['label'], uuid=gpu['uuid'])}",
                    1,
                )
            for tier, size in worker["stored"].items():
                yield "worker_stored_bytes", f'{labels},tier="{tier}"', size
            for move, size in worker["moved"].items():
                yield "worker_moved_bytes_total", f'{labels},activity="{move}"', size
            yield "worker_child_processes", labels, worker["children"]
            yield "worker_restarts_total", labels, worker["restarts"]
    yield "gangs", "", len(status["gangs"])
    ranks: defaultdict[str, int] = defaultdict(int)
    for gang in status["gangs"]:
        ranks[gang["name"]] += gang["size"]
    for name, count in ranks.items():
        yield "gang_ranks", _labels(function=name), count
