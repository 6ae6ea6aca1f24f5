"""One pipeline, for any cluster that has one GPU worker and some CPU workers."""

import os

import numpy as np

from dask_rig import here, map_batches, write


def check_full_batches_are_written(folder):
    import dask.dataframe as dd
    import pandas as pd

    class Model:
        def __init__(self):
            with open(folder / "loads", "a") as file:
                print(os.getpid(), file=file)

        def __call__(self, batch):
            vectors = np.outer(batch.x, [1, 2]).astype("float32")
            return pd.DataFrame({"vector": list(vectors), "size": len(batch)}).assign(
                gpus=len(here().gpus), fed_by=batch.gpus.to_numpy()
            )

    table = dd.from_pandas(pd.DataFrame({"id": range(1600), "x": range(1600)}), chunksize=8)
    meta = dict.fromkeys(["id", "x", "gpus"], "int64")
    table = table.map_partitions(lambda rows: rows.assign(gpus=len(here().gpus)), meta=meta)
    report = write(map_batches(table, Model, batch_size=64, keep="id"), folder / "out")

    found, loads = pd.read_parquet(folder / "out"), (folder / "loads").read_text().split()
    assert report.rows == 1600 and found.id.tolist() == list(range(1600))
    np.testing.assert_array_equal(np.stack(found.vector), np.outer(range(1600), [1, 2]))
    assert (found["size"] == 64).mean() > 0.7, found["size"].value_counts()
    assert (set(found.gpus), set(found.fed_by), len(loads)) == ({1}, {0}, 1)
