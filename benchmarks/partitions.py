"""`write` of 2,000 partitions and of 200,000: the first result, the memory, and the time for each.

Memory is the peak of the process that has the client and the scheduler, less the list of inputs.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from harness import contender, environment, medians, parse_arguments, print_table, sized

UNITS = {"first result": "s", "memory": "MiB", "each": "ms"}


def read(number):
    import pandas as pd

    return pd.DataFrame({"x": range(4 * number, 4 * number + 4)})


def double(batch):
    return {"x": 2 * batch.x.to_numpy()}


def measure(partitions, kind, folder):
    import dask.bag as db
    import dask.dataframe as dd
    import pandas as pd
    import psutil

    from dask_rig import LocalRigCluster, map_batches, write

    with LocalRigCluster(2, gpus="none", dashboard_address=None) as cluster, cluster.get_client():
        before = psutil.Process().memory_info().rss
        if kind == "bag":
            data = db.from_sequence(range(4 * partitions), 4)
        else:
            data = dd.from_map(read, range(partitions), meta={"x": "int64"})
        listing, began = psutil.Process().memory_info().rss - before, time.time()
        step, meta = (sorted, None) if kind == "bag" else (double, data)
        result = map_batches(data, step, on="cpu", batch_size=64, meta=meta)
        report = write(result, folder, progress=False)
        seconds, peak = time.time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert report.rows == 4 * partitions
    assert kind == "bag" or pd.read_parquet(folder).x.tolist() == list(range(0, 8 * partitions, 2))
    first = min(part.stat().st_mtime for part in Path(folder).glob("part-*")) - began
    memory = (1024 * peak - listing) / 2**20
    return {"first result": first, "memory": memory, "each": 1e3 * seconds / partitions}


def main():
    arguments = parse_arguments(__doc__)
    for kind in (each for each in ("dataframe", "bag") if arguments.only in each):
        cases = {
            f"{n:,} partitions": contender(
                "partitions.py", sys.executable, {"partitions": n, "kind": kind}, environment()
            )
            for n in sized((2_000, 200_000), (20,))
        }
        print_table(f"A {kind}", medians(cases, arguments.repeat, warm_up=False), UNITS)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("{"):
        case = json.loads(sys.argv[1])
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(measure(case["partitions"], case["kind"], scratch)))
    else:
        main()
