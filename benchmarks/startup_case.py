"""One measurement, in a fresh process. startup.py runs it under each interpreter."""

import json
import sys
import time

case = json.loads(sys.argv[1])
if case.get("distributed_first"):
    import distributed  # noqa: F401

if case["tool"] == "dask-cuda":
    from dask_cuda import LocalCUDACluster as Cluster
elif case["tool"] == "dask-rig":
    from dask_rig import LocalCUDACluster as Cluster
elif case["tool"] == "dask-rig-cpu":
    from dask_rig import LocalRigCluster as Cluster
else:
    from distributed import LocalCluster as Cluster

import psutil  # noqa: E402
from distributed import Client  # noqa: E402


def result_from_all(client, expected):
    import os

    workers = list(client.nthreads())
    futures = [client.submit(os.getpid, workers=[worker], pure=False) for worker in workers]
    assert len(set(client.gather(futures))) == expected


def launched_pss():
    return sum(p.memory_full_info().pss for p in psutil.Process().children(recursive=True))


def main():
    figures = {}
    with Cluster(host="127.0.0.1", **case["options"]) as cluster, Client(cluster) as client:
        result_from_all(client, case["workers"])
        figures["start"] = time.time() - case["launched_at"]
        time.sleep(1.5)
        figures["memory"] = launched_pss() / 2**20
        if case.get("restart"):
            started = time.perf_counter()
            client.restart(timeout=120)
            result_from_all(client, case["workers"])
            figures["restart"] = time.perf_counter() - started
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
