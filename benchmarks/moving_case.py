"""One measurement of moving an array, in a fresh process. moving.py runs it for each side."""

import json
import statistics
import sys
import time

import numpy
import psutil

case = json.loads(sys.argv[1])
SIZE = 2**24 if case["tiny"] else 2**28
WORKERS = 2 if case["work"] == "send" or case["tiny"] else 8


def make(number):
    return numpy.full(SIZE // 8, float(number))


def look(array):
    """At each page, so that a mapping pays for itself too."""
    return array[::512].mean()


def memory():
    return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))


class Dask:
    def __init__(self):
        from distributed import Client, LocalCluster

        from dask_rig import LocalRigCluster

        cls = LocalRigCluster if case["tool"] == "dask-rig" else LocalCluster
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        self.client = Client(cls(n_workers=WORKERS, **options))
        self.client.amm.stop()  # It would drop the spare copies before they are measured.
        self.workers = list(self.client.nthreads())

    def on(self, worker, function, argument):
        return self.client.submit(function, argument, workers=[self.workers[worker]], pure=False)

    def get(self, futures):
        return self.client.gather(futures)

    def put(self, array):
        return self.client.scatter(array, broadcast=True, hash=False)

    def close(self):
        cluster = self.client.cluster
        self.client.close()
        cluster.close()


class Ray:
    """Its results go to a shared store as they are made, so that copy counts as sending."""

    def __init__(self):
        import ray

        class Worker:
            def call(self, function, argument):
                return function(argument)

            def keep(self, number):
                self.kept = make(number)

            def give(self):
                return self.kept

        ray.init(
            address="local",
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            num_cpus=WORKERS,
            num_gpus=0,
            object_store_memory=8 * SIZE,
            log_to_driver=False,
        )
        self.workers = [ray.remote(Worker).remote() for _ in range(WORKERS)]
        self.get, self.put, self.close = ray.get, ray.put, ray.shutdown

    def on(self, worker, function, argument):
        return self.workers[worker].call.remote(function, argument)


def send(side):
    seconds = []
    for number in range(8):
        if isinstance(side, Ray):
            side.get(side.workers[0].keep.remote(number))
            started = time.perf_counter()
            array = side.workers[0].give.remote()
        else:
            side.get(side.on(0, look, array := side.on(0, make, number)))
            started = time.perf_counter()
        assert side.get(side.on(1, look, array)) == number
        seconds.append(time.perf_counter() - started)
        del array
    return {"speed": SIZE / statistics.median(seconds[1:]) / 1e9}


def broadcast(side):
    side.get([side.on(worker, look, numpy.ones(8)) for worker in range(WORKERS)])
    array, before, started = make(3), memory(), time.perf_counter()
    shared = side.put(array)
    assert side.get([side.on(worker, look, shared) for worker in range(WORKERS)]) == [3] * WORKERS
    seconds = time.perf_counter() - started
    time.sleep(0.1 if case["tiny"] else 3)
    return {"copies": (memory() - before) / SIZE, "time": seconds}


def plain_copy():
    array, seconds = make(1), []
    for _ in range(7):
        started = time.perf_counter()
        array.copy()
        seconds.append(time.perf_counter() - started)
    return {"speed": SIZE / statistics.median(seconds) / 1e9}


def main():
    if case["tool"] == "a plain copy":
        return plain_copy()
    side = Ray() if case["tool"] == "Ray" else Dask()
    try:
        return {"send": send, "broadcast": broadcast}[case["work"]](side)
    finally:
        side.close()


if __name__ == "__main__":
    print(json.dumps(main()))
