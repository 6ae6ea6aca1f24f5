"""Pure-Python tasks on one host, started as a cloud VM starts it: one worker, or `auto`."""

import json
import logging
import os
import subprocess
import sys
import time

from distributed import Client, LocalCluster
from harness import medians, print_table, sized

CORES = len(os.sched_getaffinity(0))
TASKS = sized(16, 1) * CORES


def count_primes(below):
    return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(2, below))


def seconds_with(cls, options, workers):
    settings = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(silence_logs=logging.ERROR, **settings) as cluster, Client(cluster) as client:
        spec = json.dumps({"cls": cls, "opts": {"host": "127.0.0.1", **options}})
        command = [sys.executable, "-m", "distributed.cli.dask_spec", cluster.scheduler_address]
        with subprocess.Popen([*command, "--spec", spec], stderr=subprocess.DEVNULL) as host:
            try:
                client.wait_for_workers(workers, timeout=60)
                started = time.monotonic()
                counts = client.gather(client.map(count_primes, [100_000] * TASKS, pure=False))
                assert counts == [9592] * TASKS
                return {"time": time.monotonic() - started}
            finally:
                host.terminate()


if __name__ == "__main__":
    from dask_rig import plan, probe

    auto = {"nprocs": "auto", "gpus": "none"}
    count = len(plan(probe(), auto))
    contenders = {
        f"one worker of {CORES} threads": lambda: seconds_with("distributed.Nanny", {}, 1),
        f"auto: {count} workers": lambda: seconds_with("dask_rig.RigWorker", auto, count),
    }
    print_table(f"{TASKS} pure-Python tasks", medians(contenders, sized(3, 1)), {"time": "s"})
