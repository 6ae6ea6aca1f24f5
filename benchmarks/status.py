"""What looking at a large cluster costs: one real GPU worker, copied in a real scheduler."""

import copy
import statistics
import subprocess
import sys
import time
import urllib.request

from distributed import Client
from distributed.scheduler import WorkerState
from harness import sized

from dask_rig import LocalRigCluster

GPUS_PER_HOST = 8
REPEAT, WORKERS = sized((7, 1000), (1, 10))


def add_copies(dask_scheduler, count):
    (real,) = dask_scheduler.workers.values()
    same = ("status", "pid", "nthreads", "memory_limit", "local_directory", "nanny", "services")
    for number in range(1, count):
        extra = copy.deepcopy(real.extra)
        extra["rig"]["hostname"] = f"node{number // GPUS_PER_HOST}"
        metrics = copy.deepcopy(real.metrics)
        for gpu in extra["rig"]["gpus"]:
            readings = metrics["gpu"]["by-uuid"]
            readings[f"GPU-{number:036}"] = readings.pop(gpu["uuid"])
            gpu["uuid"] = f"GPU-{number:036}"
        worker = WorkerState(
            address=f"tcp://127.0.0.2:{number}",
            name=f"worker-{number}",
            server_id=str(number),
            extra=extra,
            scheduler=dask_scheduler,
            **{name: getattr(real, name) for name in same},
        )
        worker.metrics = metrics
        dask_scheduler.workers[worker.address] = worker


def remove_copies(dask_scheduler):
    for address in [at for at in dask_scheduler.workers if "127.0.0.2" in at]:
        del dask_scheduler.workers[address]


def median_ms(action):
    times = []
    for _ in range(REPEAT):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def measure(cluster, client):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    site = cluster.dashboard_link.removesuffix("status")
    command = [sys.executable, "-m", "dask_rig", "status", cluster.scheduler_address]
    quietly = {"stdout": subprocess.DEVNULL, "check": True, "timeout": 60}
    actions = {
        "dask-rig status, start to exit": lambda: subprocess.run(command, **quietly),
        "dask-rig status --json": lambda: subprocess.run([*command, "--json"], **quietly),
        "its request": lambda: client.sync(client.scheduler.rig_status),
        "an update of the page": lambda: opener.open(f"{site}rig/live", timeout=60).read(),
        "/metrics": lambda: opener.open(f"{site}metrics", timeout=60).read(),
        "a sample for the plots": cluster.scheduler.periodic_callbacks["dask-rig-page"].callback,
    }
    return {name: median_ms(action) for name, action in actions.items()}


def main():
    with LocalRigCluster(1, dashboard_address=None) as cluster, Client(cluster) as client:
        small = measure(cluster, client)
        client.run_on_scheduler(add_copies, count=WORKERS)
        try:
            large = measure(cluster, client)
        finally:
            client.run_on_scheduler(remove_copies)
    print(f"\n{'Milliseconds':34}{'1 worker':>10}{WORKERS:10,}")
    for name in small:
        print(f"  {name:32}{small[name]:10.1f}{large[name]:10.1f}")


if __name__ == "__main__":
    main()
