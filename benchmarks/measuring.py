"""What the cases that run beside `LocalCluster` share: their cluster, and its time and memory."""

import contextlib
import gc
import os
import threading
import time

import psutil
from distributed import Client

MiB = 2**20


class Meter(threading.Thread):
    def __init__(self, client):
        super().__init__(daemon=True)
        self.client = client
        self.workers = list(map(psutil.Process, client.run(os.getpid).values()))
        self.figures, self.peak = {}, 0
        self.start()

    def memory(self):
        """The workers' resident MiB. Their PSS would take longer to read than a peak lasts."""
        return sum(worker.memory_info().rss for worker in self.workers) / MiB

    def cpu_seconds(self):
        return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in self.workers)

    def run(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            while True:
                self.peak = max(self.peak, self.memory())
                time.sleep(0.05)

    def time(self, name, work):
        started, used = time.perf_counter(), self.cpu_seconds()
        answer = work()
        self.figures[name] = time.perf_counter() - started
        self.figures["cpu"] = self.figures.pop("cpu", 0) + self.cpu_seconds() - used
        return answer

    def wait_until_empty(self):
        gc.collect()
        while self.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            time.sleep(0.02)


@contextlib.contextmanager
def metered_cluster(case):
    """Two workers of one thread, and otherwise the defaults."""
    if case["tool"] == "dask-rig":
        from dask_rig import LocalRigCluster as Cluster
    else:
        from distributed import LocalCluster as Cluster
    options = {"n_workers": 2, "threads_per_worker": 1, **case["options"]}
    with (
        Cluster(host="127.0.0.1", dashboard_address=None, **options) as cluster,
        Client(cluster) as client,
    ):
        client.run(exec, "import dask.array, dask.dataframe", {})
        yield Meter(client)
