"""One program of pipeline.py.

For pictures, every core decodes and writes, and one more process or thread runs the step, as it
would on a GPU. For text, every core runs the model.
"""

import contextlib
import functools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from pipeline_work import LABELS, TIMES, Classify, Embed, decode, decode_to_frame, one_step

CORES = len(os.sched_getaffinity(0))


def paths_of(case):
    """A list for each partition."""
    files = sorted(map(str, Path(case.source).iterdir()))
    wanted = [files[n % len(files)] for n in range(case.partitions * case.rows)]
    return [wanted[start : start + case.rows] for start in range(0, len(wanted), case.rows)]


def with_to_parquet(case):
    with_dask_rig(case, lambda results: results.to_parquet(case.out, write_index=False))


def with_write(case):
    import dask_rig

    with_dask_rig(case, lambda results: dask_rig.write(results, case.out))


def with_dask_rig(case, save):
    from dask_rig import LocalRigCluster, map_batches  # isort: skip

    import dask
    import dask.dataframe as dd
    import pyarrow as pa

    workers = {"gpus": "none", "n_workers": CORES}
    if case.is_on_gpu:
        workers = {"n_workers": 1, "cpu_workers": CORES - 1}
    elif not case.is_text:
        workers = {"gpus": "none", "workers": [{"resources": {"GPU": 1}}, *[{}] * CORES]}
    cluster = LocalRigCluster(**workers, nthreads=1, dashboard_address=None)
    with cluster, cluster.get_client():
        if case.is_text:
            meta = {"id": "int64", "embedding": pa.list_(pa.float32()), **TIMES}
            texts, settings = dd.read_parquet(case.source), {"batch_size": case.rows, "meta": meta}
            save(map_batches(texts, Embed, init_args=[case.model], on="cpu", **settings))
        else:
            dask.config.set({"dataframe.convert-string": False})  # Or pictures would become text.
            meta = {"image": object, "decoded": float}
            images = dd.from_map(decode_to_frame, paths_of(case), side=case.side, meta=meta)
            save(map_batches(images, Classify, init_args=[case.model], meta=LABELS))


def with_loop(case):
    """The limit: no scheduler, no data between processes, and one file from each."""
    import multiprocessing

    Path(case.out).mkdir()
    lock = multiprocessing.Lock() if isinstance(case.model, float) else contextlib.nullcontext()
    cores = range(1 if case.is_on_gpu else CORES)
    loaded = multiprocessing.Barrier(len(cores))
    arguments = [(case, core, len(cores), lock, loaded) for core in cores]
    processes = [multiprocessing.Process(target=loop, args=each) for each in arguments]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(max(abs(process.exitcode) for process in processes))


def loop(case, core, cores, lock, loaded):
    import pyarrow as pa
    import pyarrow.parquet as pq

    step, results = (Embed if case.is_text else Classify)(case.model), []
    loaded.wait(300)
    if case.is_text:
        files = sorted(Path(case.source).iterdir())[core::cores]
        batches = (pq.read_table(file).to_pydict() for file in files)
    else:
        decoding = functools.partial(decode, side=case.side)
        batches = ThreadPoolExecutor(1).map(decoding, paths_of(case)[core::cores])
    for batch in batches:
        with lock:  # There is one GPU.
            results.append(step(batch))
    columns = {name: np.concatenate([each[name] for each in results]) for name in results[0]}
    table = pa.table({name: list(c) if c.ndim > 1 else c for name, c in columns.items()})
    pq.write_table(table, f"{case.out}/{core}.parquet")


def with_ray_data(case):
    import ray

    scratch = f"{Path(case.out).parent}/r"
    ray.init(num_cpus=CORES, num_gpus=1, include_dashboard=False, _temp_dir=scratch)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # By default it decodes too slowly to feed the step on two cores.
    context.op_resource_reservation_enabled = False
    settings = {"fn_constructor_args": [case.model], "batch_size": case.rows, "num_cpus": 0}
    if case.is_text:
        pool = ray.data.ActorPoolStrategy(size=CORES)
        results = ray.data.read_parquet(case.source).map_batches(Embed, compute=pool, **settings)
    else:
        parts = [{"paths": paths} for paths in paths_of(case)]
        files = ray.data.from_items(parts, override_num_blocks=len(parts))
        images = files.map_batches(
            lambda part: decode(part["paths"][0], case.side), batch_size=None
        )
        pool = ray.data.ActorPoolStrategy(size=1, max_tasks_in_flight_per_actor=8)
        results = images.map_batches(Classify, compute=pool, num_gpus=1, **settings)
    results.write_parquet(case.out)
    ray.shutdown()


def with_daft(case):
    import daft
    import pyarrow as pa
    from daft import DataType

    def as_struct(columns):
        arrays = [
            pa.FixedSizeListArray.from_arrays(c.ravel(), c[0].size) if c.ndim > 1 else c
            for c in columns.values()
        ]
        return pa.StructArray.from_arrays(arrays, list(columns))

    def returning(**types):
        return {"return_dtype": DataType.struct(types), "unnest": True, "batch_size": case.rows}

    times, shape = dict.fromkeys(TIMES, DataType.float64()), (-1, case.side, case.side, 3)
    pixels = DataType.fixed_size_list(DataType.uint8(), 3 * case.side**2)
    vectors = DataType.fixed_size_list(DataType.float32(), 384)

    @daft.func.batch(**returning(image=pixels, decoded=DataType.float64()))
    def decoded(paths):
        return as_struct(decode(paths.to_pylist(), case.side))

    # In threads. With processes, from `max_concurrency`, it is no faster for text, and else slower.
    @daft.cls
    class Step:
        def __init__(self):
            self.step, self.lock = one_step(case.model, case.is_text)

        @daft.method.batch(**returning(id=DataType.int64(), embedding=vectors, **times))
        def embed(self, ids, texts):
            return as_struct(self.step({"id": ids.to_arrow(), "text": texts.to_pylist()}))

        @daft.method.batch(**returning(label=DataType.int64(), decoded=DataType.float64(), **times))
        def classify(self, images, at):
            images = images.to_arrow().flatten().to_numpy().reshape(shape)
            with self.lock:
                result = self.step({"image": images, "decoded": at.to_arrow()})
            return as_struct(result)

    if case.is_text:
        texts = daft.read_parquet(case.source)
        results = texts.select(Step().embed(texts["id"], texts["text"]))
    else:
        files = daft.from_pydict({"path": [path for part in paths_of(case) for path in part]})
        images = files.into_batches(case.rows).select(decoded(files["path"]))
        results = images.select(Step().classify(images["image"], images["decoded"]))
    results.write_parquet(case.out)


if __name__ == "__main__":
    given = SimpleNamespace(**json.loads(sys.argv[1]))
    globals()[given.program](given)
