"""How much of an epoch a rank spends in its steps, rather than waiting for its shard."""

import functools
import time

import dask.array
from distributed import Client
from harness import medians, parse_arguments, print_table, sized

from dask_rig import LocalRigCluster, gang

STEP_SECONDS, BATCH = 0.005, 256
FEEDS = {
    "prefetch=0": lambda shard: shard.batches(BATCH, prefetch=0),
    "batches": lambda shard: shard.batches(BATCH),
    "shuffled": lambda shard: shard.batches(BATCH, shuffle=True),
    "loader": lambda shard: shard.loader(BATCH, shuffle=True),
    "loader, 1 worker": lambda shard: shard.loader(BATCH, shuffle=True, num_workers=1),
}


def epoch(feed):
    batches, busy = feed(gang.current().shard), 0.0
    began = time.perf_counter()
    for _ in batches:
        before = time.perf_counter()
        time.sleep(STEP_SECONDS)  # Stands for a GPU.
        busy += time.perf_counter() - before
    seconds = time.perf_counter() - began
    return {"epoch": seconds, "waiting": 100 * (1 - busy / seconds)}


def measure(client, data, feed):
    return gang.run(client, epoch, feed, data=data, size=1)[0]


if __name__ == "__main__":
    title, arguments = "Feeding a rank 512 MiB in 32 partitions", parse_arguments(__doc__)
    if arguments.only.lower() in title.lower():
        options = {"gpus": "none", "pre_import": "torch", "dashboard_address": None}
        with LocalRigCluster(1, **options) as cluster, Client(cluster) as client:
            generator = dask.array.random.default_rng(0)
            data = generator.random((sized(2**17, 2**13), 1024), "f4", chunks=(2**12, -1)).persist()
            contenders = {n: functools.partial(measure, client, data, f) for n, f in FEEDS.items()}
            print_table(
                title, medians(contenders, arguments.repeat), {"epoch": "s", "waiting": "%"}
            )
