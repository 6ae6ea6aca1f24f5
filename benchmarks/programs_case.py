"""Programs on one cluster, in a fresh process. programs.py and tasks.py run it for each side."""

import json
import sys
import time

import dask.array as da
import dask.dataframe as dd
import numpy
import pandas
from distributed import wait
from measuring import metered_cluster

case = json.loads(sys.argv[1])
SHRINK = 16 if case["tiny"] else 1
PARTS, ROWS = 16 // min(SHRINK, 4), 1_000_000 // SHRINK


def persisted(collection):
    wait(collection := collection.persist())
    return collection


def lazy_ramp(shape, chunks):
    """Its values follow from their places, so that each answer is known exactly."""

    def block(block_info):
        place = block_info[None]["array-location"]
        rows, columns = (numpy.arange(*span, dtype=float) for span in place)
        return rows[:, None] % 8 + columns % 4

    shape = shape[0] // min(SHRINK, 4), shape[1] // SHRINK
    chunks = da.core.normalize_chunks(chunks, shape)
    return da.map_blocks(block, chunks=chunks, meta=numpy.empty((0, 0)))


def ramp(shape, chunks):
    return persisted(lazy_ramp(shape, chunks))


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


def mapped(client):
    count = 5000 // SHRINK

    def work():
        return sum(client.gather(client.map(abs, range(-count, 0), pure=False)))

    return work, count * (count + 1) // 2


def chunks(client):
    x = da.ones((side := 875 // min(SHRINK, 5), side), chunks=25)
    return ((x + x.T) - x.mean(axis=0)).sum().compute, side**2


def roots(client):
    """4 GiB in root tasks of 32 MiB, which would pile up if they ran ahead of their dependents."""
    u, longer = (lazy_ramp((rows, 8192), (512, 8192)) for rows in (32768, 32768 + 2048))
    v = longer[: len(u)]
    return ((u * v).mean() + (u * u).mean() + (v * v).mean()).compute, 3 * 31.5


def main():
    with metered_cluster(case) as meter:
        for name in case["only"]:
            work, right = globals()[name](meter.client)
            answer = meter.time(name, work)
            assert numpy.isclose(answer, right), (name, answer, right)
            del work
            meter.wait_until_empty()
        time.sleep(3 / SHRINK)
        return {**meter.figures, "peak": meter.peak, "rest": meter.memory()}


if __name__ == "__main__":
    print(json.dumps(main()))
