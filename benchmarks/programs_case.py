"""Eight ordinary programs on one cluster, in a fresh process. programs.py runs it for each side."""

import gc
import json
import sys
import threading
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy
import pandas
import psutil
from distributed import Client, wait

case = json.loads(sys.argv[1])
MiB = 2**20
SHRINK = 16 if case["tiny"] else 1
PARTS, ROWS = 16 // min(SHRINK, 4), 1_000_000 // SHRINK


def persisted(collection):
    wait(collection := collection.persist())
    return collection


def ramp(shape, chunks):
    """Its values follow from their places, so that each answer is known exactly."""

    def block(block_info):
        place = block_info[None]["array-location"]
        rows, columns = (numpy.arange(*span, dtype=float) for span in place)
        return rows[:, None] % 8 + columns % 4

    shape = shape[0] // min(SHRINK, 4), shape[1] // SHRINK
    chunks = da.core.normalize_chunks(chunks, shape)
    return persisted(da.map_blocks(block, chunks=chunks, meta=numpy.empty((0, 0))))


def table():
    def part(number):
        chance = numpy.random.default_rng(number)
        columns = {name: chance.random(ROWS) for name in "xyz"}
        return pandas.DataFrame({"key": chance.integers(0, 1000, ROWS), **columns})

    return persisted(dd.from_map(part, range(PARTS), meta=part(0)[:0])), map(part, range(PARTS))


# Each sets its data up, and returns the work to time and the right answer.


def anomaly(client):
    x = ramp((2048, 65536), (64, 65536))
    steps = numpy.arange(8)
    return abs((x - x.mean(axis=0)) / x.std(axis=0)).mean().compute, (
        abs(steps - steps.mean()).mean() / steps.std()
    )


def stencil(client):
    def laplace(a):
        out = -4 * a
        out[1:-1, 1:-1] += a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]
        return out

    x = ramp((12288, 8192), 2048)
    tile = numpy.pad(x[:8, :4].compute(), 1, "wrap")
    work = abs(x.map_overlap(laplace, depth=1, boundary="periodic", dtype=float)).mean().compute
    return work, abs(laplace(tile)[1:-1, 1:-1]).mean()


def reversal(client):
    x = ramp((16384, 8192), (512, 8192))
    tile = x[:8, :4].compute()
    return ((x + x[::-1]) * x - x[::-1]).mean().compute, (
        (tile + tile[::-1]) * tile - tile[::-1]
    ).mean()


def rechunk(client):
    x = ramp((16384, 8192), (512, 8192))
    return x.rechunk((-1, 256), method="p2p").mean().compute, 5.0


def groupby(client):
    frame, parts = table()

    def total(f):
        return f[f.x > 0.25].groupby("key")[["y", "z"]].sum().sum().sum()

    return total(frame).compute, sum(map(total, parts))


def shuffle(client):
    frame, parts = table()

    def total(f):
        return (f.x + f.y * f.z).groupby(f.key).max()

    shuffled = frame.shuffle("key", shuffle_method="p2p").map_partitions(total)
    right = pandas.concat(map(total, parts)).groupby(level=0).max().sum()
    return shuffled.sum().compute, right


def broadcast(client):
    array = numpy.arange(2**26 // SHRINK, dtype=float)

    def work():
        copy = client.scatter(array, broadcast=True, hash=False)
        parts = [client.submit(lambda a, n: a[n::8] * 2, copy, n) for n in range(8)]
        return sum(part.sum() for part in client.gather(parts))

    return work, 2 * array.sum()


def tiny(client):
    count = 1500 // SHRINK

    def work():
        return sum(client.gather(client.map(abs, range(-count, 0), pure=False)))

    return work, count * (count + 1) // 2


PROGRAMS = anomaly, stencil, reversal, rechunk, groupby, shuffle, broadcast, tiny


class Memory(threading.Thread):
    """The workers' resident bytes. Their PSS would take longer to read than a peak lasts."""

    def __init__(self, pids):
        super().__init__(daemon=True)
        self.workers, self.peak = list(map(psutil.Process, pids)), 0

    def now(self):
        return sum(worker.memory_info().rss for worker in self.workers) / MiB

    def run(self):
        while True:
            self.peak = max(self.peak, self.now())
            time.sleep(0.05)


def main():
    if case["tool"] == "dask-rig":
        from dask_rig import LocalRigCluster as Cluster
    else:
        from distributed import LocalCluster as Cluster
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "6GiB", **case["options"]}
    figures = {}
    with (
        Cluster(host="127.0.0.1", dashboard_address=None, **options) as cluster,
        Client(cluster) as client,
    ):
        memory = Memory(client.run(lambda: psutil.Process().pid).values())
        memory.start()
        client.run(exec, "import dask.array, dask.dataframe", {})
        for program in PROGRAMS:
            if case["only"] and program.__name__ not in case["only"]:
                continue
            work, right = program(client)
            started = time.perf_counter()
            answer = work()
            figures[program.__name__] = time.perf_counter() - started
            assert numpy.isclose(answer, right), (program.__name__, answer, right)
            del work
            gc.collect()
            while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
                time.sleep(0.02)
        time.sleep(5 / SHRINK)
        return {**figures, "peak": memory.peak, "rest": memory.now()}


if __name__ == "__main__":
    usual = dask.config.get(key := "distributed.nanny.pre-spawn-environ")
    with dask.config.set({key: {**usual, **case["environ"]}}):
        print(json.dumps(main()))
