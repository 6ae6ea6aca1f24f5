"""A computation with child processes, under seeded random faults. `make soak` runs it long.

Run it on a simulated machine with two GPUs. It prints its figures as JSON, and exits
non-zero if an answer is wrong, or anything hangs or is left behind.
"""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

import dask.config
import psutil
from distributed import Client
from support.processes import is_running, wait_until
from support.simulator import MiB, used_memory

from dask_rig import LocalRigCluster, here

WORKERS, PARTS, HANG_SECONDS = 4, 12, 90


def square(number):
    return number * number


def part(start):
    """Holds device memory, leaves a stubborn daemon, and does its sum in a pool."""
    from cuda.bindings import driver

    pointer = driver.cuMemAlloc(MiB)[1] if here().gpus else None
    subprocess.run(["setsid", "--fork", "sh", "-c", "trap '' TERM; exec sleep 8"], check=True)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        total = sum(pool.map(square, range(start, start + 100)))
    time.sleep(0.05)
    if pointer is not None:
        driver.cuMemFree(pointer)
    return total


class Run:
    def __init__(self, cluster, client, chance):
        self.cluster, self.client, self.chance = cluster, client, chance
        self.size = WORKERS
        self.slowest_cleanup = 0.0

    def settle(self):
        def settled():
            up = [
                n for n in list(self.cluster.workers.values()) if n.process and n.process.is_running
            ]
            scheduler = self.cluster.scheduler
            known = {n.worker_address for n in up} == set(scheduler.workers)
            return known and len(up) == len(scheduler.running) == self.size

        wait_until(settled, HANG_SECONDS, lambda: (self.size, self.cluster.workers))

    def victim(self):
        nanny = self.cluster.workers[self.chance.choice(sorted(self.cluster.workers))]
        return nanny, psutil.Process(nanny.pid)

    def end_tree(self, how):
        nanny, worker = self.victim()
        tree = worker.parent().children(recursive=True)
        started, old = time.monotonic(), nanny.process
        how(nanny, worker)
        wait_until(lambda: not any(map(is_running, tree)), HANG_SECONDS, lambda: tree)
        took = time.monotonic() - started
        wait_until(old.ended.is_set, HANG_SECONDS)
        return took

    def signal_tree(self, how):
        took = self.end_tree(lambda _, worker: how(worker))
        self.slowest_cleanup = max(self.slowest_cleanup, took)

    def kill_worker(self):
        self.signal_tree(lambda worker: worker.kill())

    def segfault(self):
        self.signal_tree(lambda worker: worker.send_signal(signal.SIGSEGV))

    def kill_keeper(self):
        self.signal_tree(lambda worker: worker.parent().kill())

    def terminate_worker(self):
        self.end_tree(lambda _, worker: worker.terminate())

    def restart_worker(self):
        self.end_tree(lambda nanny, _: self.client.restart_workers([nanny.worker_address]))

    def kill_template(self):
        for template in psutil.Process().children():
            template.kill()

    def scale(self):
        self.size = self.chance.choice([n for n in range(1, WORKERS + 1) if n != self.size])
        self.cluster.scale(self.size)

    def round(self, start, faults):
        parts = self.client.map(part, range(start, start + 100 * PARTS, 100))
        total = self.client.submit(sum, parts)
        for fault in faults:
            time.sleep(self.chance.uniform(0, 0.2))
            getattr(self, fault)()
            self.settle()
        expected = sum(map(square, range(start, start + 100 * PARTS)))
        assert total.result(timeout=HANG_SECONDS) == expected


FAULTS = [
    *("kill_worker", "segfault", "kill_keeper", "terminate_worker", "restart_worker"),
    *("kill_template", "scale"),
]


def tagged(tag):
    """Whatever this run started, wherever it has been reparented to."""
    found = []
    for process in psutil.process_iter():
        try:
            if process.pid != os.getpid() and process.environ().get("CHAOS_RUN") == tag:
                found.append(process)
        except psutil.Error:
            continue
    return list(filter(is_running, found))


def launcher_size(run):
    """At full size and at rest, so that two readings compare."""
    run.size = WORKERS
    run.cluster.scale(WORKERS)
    run.settle()
    run.client.restart()
    time.sleep(1)
    gc.collect()
    return psutil.Process().num_fds(), round(psutil.Process().memory_info().rss / MiB, 1)


def main(count, seed):
    chance, began = random.Random(seed), time.monotonic()
    tag = os.environ["CHAOS_RUN"] = uuid.uuid4().hex
    faults = []
    while len(faults) < count:
        faults += chance.sample(FAULTS, len(FAULTS))
    rounds = [faults[:count][at : at + 2] for at in range(0, count, 2)]
    # Every task is innocent here, and Dask's own logs must not pass for a leak.
    settings = {"scheduler.allowed-failures": 1000, "admin.low-level-log-length": 100}
    dask.config.set({f"distributed.{key}": value for key, value in settings.items()})
    logging.getLogger("dask_rig").setLevel(logging.ERROR)
    options = {"cpu_workers": 2, "nthreads": 1, "silence_logs": logging.CRITICAL}
    sizes = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        LocalRigCluster(local_directory=scratch, dashboard_address=None, **options) as cluster,
    ):
        with Client(cluster) as client:
            run = Run(cluster, client, chance)
            for number, own_faults in enumerate(rounds):
                run.round(number * 10_000, own_faults)
                if number in (len(rounds) // 5, len(rounds) - 1):
                    sizes.append(launcher_size(run))
        cluster.close()
        assert not list(Path(scratch).glob("*/worker-*")), "scratch folders are left"
    wait_until(lambda: not tagged(tag), 3, lambda: tagged(tag))
    assert used_memory() == 0, "device memory is held"
    (early_fds, early_rss), (late_fds, late_rss) = sizes
    figures = {
        "faults": dict(Counter(faults[:count])),
        "right answers": len(rounds),
        "seconds": round(time.monotonic() - began),
        "slowest clean-up, s": round(run.slowest_cleanup, 2),
        "launcher descriptors, early and late": [early_fds, late_fds],
        "launcher MiB, early and late": [early_rss, late_rss],
    }
    print(json.dumps(figures, indent=2))
    assert late_fds <= early_fds + 8 and late_rss <= early_rss + 15, "the launcher is growing"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=250)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    main(arguments.faults, arguments.seed)
