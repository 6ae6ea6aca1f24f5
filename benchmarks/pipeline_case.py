"""One program of pipeline.py: two CPU workers decode and write, and one more runs the step."""

import functools
import json
import sys
from pathlib import Path

from pipeline_work import RESULT, Step, decode, decode_to_frame

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def with_to_parquet(*case):
    with_dask_rig(lambda results, out: results.to_parquet(out, write_index=False), *case)


def with_write(*case):
    import dask_rig

    with_dask_rig(lambda results, out: dask_rig.write(results, out), *case)


def with_dask_rig(save, paths, rows, seconds, out):
    from dask_rig import LocalRigCluster, map_batches  # isort: skip

    import dask
    import dask.dataframe as dd
    from distributed import Client

    dask.config.set({"dataframe.convert-string": False})  # Or the images would become text.
    parts = [paths[start : start + rows] for start in range(0, len(paths), rows)]
    images = dd.from_map(decode_to_frame, parts, meta={"image": object, "decoded": float})
    workers = [{"resources": {"GPU": 1}}, {}, {}]
    settings = {"gpus": "none", "nthreads": 1, "dashboard_address": None}
    with LocalRigCluster(workers=workers, **settings) as cluster, Client(cluster):
        results = map_batches(images, Step, init_args=(seconds,), meta=RESULT)
        save(results, out)


@functools.cache
def cached_step(seconds):
    return Step(seconds)


def infer(batch, seconds):
    return cached_step(seconds)(batch)


def write(result, path):
    import pandas as pd

    pd.DataFrame(result).to_parquet(path)


def with_plain_dask(paths, rows, seconds, out):
    """Futures, with resources, a cached model and a window of eight, all by hand."""
    import pipeline_case as importable  # A cache in __main__ would not last from task to task.
    from distributed import Client, Nanny, Scheduler, SpecCluster, as_completed

    Path(out).mkdir()
    workers = {
        name: {"cls": Nanny, "options": {"nthreads": 1, "resources": {name[:3]: 1}, **LOOPBACK}}
        for name in ("GPU0", "CPU0", "CPU1")
    }
    scheduler = {"cls": Scheduler, "options": {"dashboard": False, "port": 0, **LOOPBACK}}
    with SpecCluster(workers, scheduler) as cluster, Client(cluster) as client:
        window = as_completed(with_results=True)
        for start in range(0, len(paths), rows):
            if window.count() >= 8:
                next(window)
            on_cpu = {"resources": {"CPU": 1}, "pure": False}
            batch = client.submit(decode, paths[start : start + rows], **on_cpu)
            result = client.submit(importable.infer, batch, seconds, resources={"GPU": 1})
            window.add(client.submit(write, result, f"{out}/{start}.parquet", **on_cpu))
            del batch, result
        list(window)


def with_ray_data(paths, rows, seconds, out):
    import ray

    ray.init(num_cpus=2, num_gpus=1, include_dashboard=False, _temp_dir=f"{Path(out).parent}/r")
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # Its fastest setting on two cores: by default it decodes too slowly to feed the step.
    context.op_resource_reservation_enabled = False
    parts = [{"paths": paths[start : start + rows]} for start in range(0, len(paths), rows)]
    files = ray.data.from_items(parts, override_num_blocks=len(parts))
    images = files.map_batches(lambda part: decode(part["paths"][0]), batch_size=None)
    results = images.map_batches(
        Step,
        fn_constructor_args=(seconds,),
        batch_size=rows,
        compute=ray.data.ActorPoolStrategy(size=1, max_tasks_in_flight_per_actor=8),
        num_gpus=1,
        num_cpus=0,
    )
    results.write_parquet(out)
    ray.shutdown()


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    files = sorted(map(str, Path(case["images"]).iterdir()))
    wanted = [files[n % len(files)] for n in range(case["partitions"] * case["rows"])]
    globals()[case["program"]](wanted, case["rows"], case["seconds"], case["out"])
