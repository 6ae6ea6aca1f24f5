"""What watching a worker's process tree costs: its keeper's CPU time while nothing happens."""

import os
import sys
import time
from pathlib import Path

import psutil
from distributed import Client
from harness import sized

from dask_rig import LocalRigCluster

SECONDS = sized(20, 0.5)


def hold(gibibytes, children):
    sys.held = b"x" * (gibibytes * 2**30)
    for _ in range(children):
        if os.fork() == 0:
            time.sleep(600)
            os._exit(0)


def cpu_seconds(process):
    return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9


def main():
    print("\nA keeper's share of one core")
    for gibibytes, children in sized([(0, 0), (4, 0), (1, 8)], [(0, 1)]):
        with (
            LocalRigCluster(1, gpus="none", dashboard_address=None) as cluster,
            Client(cluster) as client,
        ):
            client.submit(hold, gibibytes, children).result()
            keeper = psutil.Process(cluster.workers["cpu0"].pid).parent()
            time.sleep(sized(3, 0))
            before = cpu_seconds(keeper)
            time.sleep(SECONDS)
            share = (cpu_seconds(keeper) - before) / SECONDS
        print(
            f"  worker holding {gibibytes} GiB, with {children} children: {share:.2%}", flush=True
        )


if __name__ == "__main__":
    main()
