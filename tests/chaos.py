"""A computation and scattered data, under seeded random faults. `make soak` runs it long.

Run it on a simulated machine with two linked GPUs. Every fourth round adds a broadcast, a P2P
rechunk and device values that change GPU, so that each way of moving data is under way.
Two of the four workers also have short lifetimes, so their drains overlap everything else.
It prints its figures as JSON, and exits non-zero if an answer is wrong, a value that was only
ever drained is lost, another loss is not reported, or anything hangs or is left behind.
"""

import argparse
import contextlib
import ctypes
import functools
import gc
import json
import logging
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
import uuid
import warnings
from collections import Counter
from pathlib import Path

import dask.array
import dask.config
import numpy
import psutil
from distributed import Client
from support.holdings import Holdings
from support.processes import is_running, wait_until
from support.simulator import MiB, pids_by_gpu
from support.stalls import showing_waits

from dask_rig import LocalRigCluster, here
from dask_rig.process import heap

WORKERS, PARTS, HANG_SECONDS = 4, 6, 90
FULL_AT = 16 * 1024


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


def on_device(number):
    values = numpy.arange(MiB // 8) + number
    if not here().gpus:
        return values
    from numba import cuda  # Slow, and each worker lives for seconds.

    return cuda.to_device(values)


def checksum(values, table):
    host = values.copy_to_host() if hasattr(values, "copy_to_host") else values
    return int(table[host].sum())


def traffic(client, start):
    """Futures, and their right answers. The workers are only preferred, since any may be away."""

    def on(name, *call):
        return client.submit(*call, workers=[name], allow_other_workers=True, pure=False)

    number, size = start // 10_000, MiB // 8
    table = on("cpu0", numpy.arange, 33 * size)
    sums = [
        on(reader, checksum, on(maker, on_device, number), table)
        for maker, reader in [("gpu0", "gpu1"), ("gpu1", "gpu0"), ("gpu0", "cpu1")]
    ]
    grid = dask.array.arange(number, number + 8 * size, chunks=4 * size).reshape(-1, 1024)
    columns = client.compute(grid.rechunk((-1, 512), method="p2p").sum())
    right = [sum(range(number, number + size))] * 3 + [sum(range(number, number + 8 * size))]
    return [*sums, columns], right


def break_context():
    ctypes.CDLL("libcuda.so.1").gpusimIllegalAccess()


class Run:
    def __init__(self, cluster, client, chance):
        self.cluster, self.client, self.chance = cluster, client, chance
        self.holdings = Holdings(client)
        self.size = WORKERS
        self.slowest_cleanup = 0.0
        self.received = {}

    def serving(self):
        """Each worker that takes tasks: its nanny, its life and its process."""
        running = {worker.address for worker in list(self.cluster.scheduler.running)}
        found = []
        for _, nanny in sorted(self.cluster.workers.items()):
            life = nanny.process
            if life and life.worker_address in running and (pid := life.is_running and life.pid):
                with contextlib.suppress(psutil.NoSuchProcess):
                    found.append((nanny, life, psutil.Process(pid)))
        return found

    def settle(self):
        def settled():
            serving = self.serving()
            return len(serving) == len(self.cluster.scheduler.workers) == self.size and serving

        return wait_until(settled, HANG_SECONDS, lambda: (self.size, self.cluster.workers))

    def end_trees(self, victims, how):
        """Returns how long their processes took to go. One may reach its lifetime first."""
        trees = []
        started = time.monotonic()
        for nanny, _, worker in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                keeper = worker.parent()
                trees += keeper.children(recursive=True) if keeper else []
                how(nanny, worker, keeper)
        wait_until(lambda: not any(map(is_running, trees)), HANG_SECONDS, lambda: trees)
        took = time.monotonic() - started
        wait_until(lambda: all(life.ended.is_set() for _, life, _ in victims), HANG_SECONDS)
        return took

    def some(self, count, among=None):
        serving = among or self.settle()
        return self.chance.sample(serving, min(count, len(serving)))

    def signal_tree(self, how):
        took = self.end_trees(self.some(1), lambda _, worker, keeper: how(worker, keeper))
        self.slowest_cleanup = max(self.slowest_cleanup, took)

    def terminate(self, count, longest_gap=0.0):
        def how(_, worker, __):
            worker.terminate()
            time.sleep(self.chance.uniform(0, longest_gap))

        self.end_trees(self.some(count), how)

    def kill_worker(self):
        self.signal_tree(lambda worker, _: worker.kill())

    def segfault(self):
        self.signal_tree(lambda worker, _: worker.send_signal(signal.SIGSEGV))

    def kill_keeper(self):
        self.signal_tree(lambda _, keeper: keeper and keeper.kill())

    def terminate_worker(self):
        self.terminate(1)

    def terminate_all(self):
        self.terminate(WORKERS)

    def overlapping_drains(self):
        self.terminate(self.chance.randint(2, WORKERS), longest_gap=0.4)

    def full_disk(self):
        """No file may grow, for the workers or for the launcher that holds their data."""
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        for process in (psutil.Process(), *(worker for _, _, worker in self.settle())):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_FSIZE, (FULL_AT, usual[1]))
        try:
            self.terminate(WORKERS, longest_gap=0.3)
        finally:
            # Whatever has started since has inherited the limit.
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.rlimit(resource.RLIMIT_FSIZE, usual)

    def broken_context(self):
        def how(nanny, *_):
            with contextlib.suppress(OSError):
                self.client.run(break_context, workers=[life.worker_address])

        if not any(nanny.slot.gpus for nanny, _, _ in self.settle()):
            self.size = WORKERS
            self.cluster.scale(WORKERS)
        victims = self.some(1, [each for each in self.settle() if each[0].slot.gpus])
        life = victims[0][1]
        self.end_trees(victims, how)

    def cut_connection(self):
        def how(*_):
            if stream := self.cluster.scheduler.stream_comms.get(life.worker_address):
                self.cluster.loop.add_callback(stream.comm.abort)

        victims = self.some(1)
        life = victims[0][1]
        self.end_trees(victims, how)

    def restart_worker(self):
        def how(*_):
            self.client.sync(restart, workers=[life.worker_address], wait_for_workers=False)

        stimulus = f"chaos-{time.time()}"
        restart = functools.partial(self.client.scheduler.restart_workers, stimulus_id=stimulus)
        victims = self.some(1)
        life = victims[0][1]
        self.end_trees(victims, how)

    def kill_template(self):
        for template in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                template.kill()

    def scale(self):
        self.size = self.chance.choice([n for n in range(1, WORKERS + 1) if n != self.size])
        self.cluster.scale(self.size)

    def unfinished(self):
        tasks = list(self.cluster.scheduler.tasks.values())
        return [
            (task.key, task.state, task.processing_on, task.worker_restrictions)
            for task in tasks
            if task.state not in ("memory", "released")
        ]

    def round(self, start, faults, has_traffic):
        self.holdings.top_up()
        parts = self.client.map(part, range(start, start + 100 * PARTS, 100))
        total = self.client.submit(sum, parts)
        moving, right = traffic(self.client, start) if has_traffic else ([], [])
        for fault in faults:
            time.sleep(self.chance.uniform(0, 0.2))
            getattr(self, fault)()
            self.settle()
            self.holdings.check(fault, FAULTS[fault])
        expected = sum(map(square, range(start, start + 100 * PARTS)))
        assert total.result(timeout=HANG_SECONDS) == expected
        wait_until(lambda: all(future.done() for future in moving), HANG_SECONDS, self.unfinished)
        for future, answer in zip(moving, right, strict=True):
            error = future.exception()
            if "broken_context" in faults and "ILLEGAL_ADDRESS" in str(error):
                self.holdings.tally["tasks under which the context broke"] += 1
            else:
                assert future.result(HANG_SECONDS) == answer
        for worker in list(self.cluster.scheduler.workers.values()):
            self.received[worker.address] = worker.metrics.get("rig_worker", {}).get("received", {})


#: What each may lose.
FAULTS = {
    **dict.fromkeys(["kill_worker", "segfault", "kill_keeper"], "anything"),
    **dict.fromkeys(["restart_worker", "cut_connection"], "anything"),
    "broken_context": "device values",
    **dict.fromkeys(["terminate_worker", "terminate_all", "overlapping_drains"], "nothing"),
    **dict.fromkeys(["full_disk", "kill_template", "scale"], "nothing"),
}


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
    time.sleep(1)
    run.settle()
    gc.collect()
    return {
        "descriptors": psutil.Process().num_fds(),
        "Python's blocks": sys.getallocatedblocks(),
        "MiB in use on the heap": round(heap.in_use() / MiB, 1),
        # This also has what glibc keeps free, after large values have passed through.
        "MiB resident": round(psutil.Process().memory_info().rss / MiB, 1),
    }


def main(count, seed):
    chance, began = random.Random(seed), time.monotonic()
    tag = os.environ["CHAOS_RUN"] = uuid.uuid4().hex
    faults = []
    while len(faults) < count:
        faults += chance.sample(list(FAULTS), len(FAULTS))
    rounds = [faults[:count][at : at + 2] for at in range(0, count, 2)]
    settings = {
        "scheduler.allowed-failures": 1000,  # Every task is innocent here.
        # Dask's own records take hours to reach their limits, and would pass for a leak.
        "admin.log-length": 100,
        "admin.low-level-log-length": 100,
        "scheduler.events-cleanup-delay": "10s",
        "diagnostics.computations.max-history": 5,
    }
    dask.config.set({f"distributed.{key}": value for key, value in settings.items()})
    logging.getLogger("dask_rig").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*scatter")
    brief = {"lifetime": "6s", "lifetime_stagger": "3s", "lifetime_restart": True}
    # So that some of the values are on each of the device, the host and the disk.
    tight = {"config": {"distributed.worker.memory.target": 0.001}}
    options = {
        "workers": [
            {"gpus": "0", "device_memory_limit": "1200KiB", **brief, **tight},
            {"gpus": "none"},
            {"gpus": "1"},
            {"gpus": "none", **brief, **tight},
        ],
        "visibility": "all",
        "nthreads": 1,
        "memory_limit": "1GB",
        # A worker that is killed, or cut off, every few seconds would pass for a crash loop.
        "restart_limit": 1000,
        "silence_logs": logging.CRITICAL,
    }
    sizes = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        LocalRigCluster(local_directory=scratch, dashboard_address=None, **options) as cluster,
    ):
        with Client(cluster) as client, showing_waits(client):
            run = Run(cluster, client, chance)
            for number, own_faults in enumerate(rounds):
                run.round(number * 10_000, own_faults, has_traffic=number % 4 == 0)
                if number in (len(rounds) // 5, len(rounds) - 1):
                    sizes.append(launcher_size(run))
        cluster.close()
        assert not list(Path(scratch).glob("*/worker-*")), "scratch folders are left"
    wait_until(lambda: not tagged(tag), 3, lambda: tagged(tag))
    assert set().union(*pids_by_gpu().values()) <= {os.getpid()}, "device memory is held"
    growth = {name: round(sizes[1][name] - early, 1) for name, early in sizes[0].items()}
    figures = {
        "faults": dict(Counter(faults[:count])),
        "right answers": len(rounds),
        **run.holdings.tally,
        "MiB by route, at least": {
            route: size // MiB
            for route, size in sum(map(Counter, run.received.values()), Counter()).items()
        },
        "seconds": round(time.monotonic() - began),
        "slowest clean-up, s": round(run.slowest_cleanup, 2),
        "the launcher's growth": growth,
    }
    print(json.dumps(figures, indent=2))
    assert growth["descriptors"] <= 24 and growth["MiB in use on the heap"] <= 15
    # Dask keeps a record of every task group, span and worker that there has been.
    assert growth["Python's blocks"] <= 30_000 + 400 * count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=250)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    main(arguments.faults, arguments.seed)
