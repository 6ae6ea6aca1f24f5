"""Estimate pi on this machine's GPUs, or its CPUs, and show where the work ran."""

from collections import Counter

from distributed import Client

from dask_rig import LocalRigCluster, here

TASKS, POINTS = 64, 500_000


def array_library():
    """CuPy or torch if this worker has a GPU and one of them can use it, else NumPy."""
    if here().gpus:
        for name in ("cupy", "torch"):
            try:
                library = __import__(name)
                if library.cuda.is_available():
                    return name
            except (ImportError, RuntimeError):
                continue
    return "numpy"


def count_hits(seed):
    name = array_library()
    library = __import__(name)
    if name == "torch":
        library.manual_seed(seed)
        x, y = library.rand(2, POINTS, device="cuda")
    else:
        x, y = library.random.default_rng(seed).random((2, POINTS))
    slot = here()
    if name != "numpy":
        place = f"{name} on {slot.gpus[0].name}"
    else:
        place = "NumPy on the CPU" + (
            " (install CuPy or torch to use its GPU)" if slot.gpus else ""
        )
    return int((x * x + y * y <= 1).sum()), slot.name, place


with LocalRigCluster(dashboard_address=None) as cluster, Client(cluster) as client:
    results = client.gather(client.map(count_hits, range(TASKS)))

for (worker, place), tasks in sorted(Counter(result[1:] for result in results).items()):
    print(f"{worker}: {tasks} tasks, {place}")
print(f"pi is about {4 * sum(hits for hits, *_ in results) / (TASKS * POINTS):.4f}")
