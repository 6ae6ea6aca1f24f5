"""`write` to SeaweedFS, a real S3 server, on loopback."""

import os
import shutil
import socket
import subprocess

import dask.array as da
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.clusters import running
from support.processes import free_ports, wait_until

from dask_rig import WriteError, bad_rows, map_batches, read_report, write


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS, from conda-forge")
    folder, first = tmp_path_factory.mktemp("s3"), free_ports(8)
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    for at, part in enumerate(["s3", "master", "volume", "filer"]):
        command += [f"-{part}.port={first + at}", f"-{part}.port.grpc={first + 4 + at}"]
    command += ["-master.volumeSizeLimitMB=16", "-master.telemetry=false", "-s3.port.iceberg=0"]
    keys = {"AWS_ACCESS_KEY_ID": "writer", "AWS_SECRET_ACCESS_KEY": "a-test-secret"}
    with open(folder / "log", "w") as log:
        server = subprocess.Popen(command, env={**os.environ, **keys}, stdout=log, stderr=log)
    try:
        given = dict(zip(["key", "secret"], keys.values(), strict=True))
        given["endpoint_url"] = f"http://127.0.0.1:{first}"

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", first)) == 0

        wait_until(listens, 90, (folder / "log").read_text)
        fsspec.filesystem("s3", **given).mkdir("bucket")
        with running(n_workers=2, host="127.0.0.1"):
            yield given
    finally:
        server.kill()
        server.wait(30)


def halve(batch):
    assert 7 not in batch.x.array
    return batch // 2


@pytest.mark.filterwarnings("ignore:the step")
def test_parquet_from_and_to_a_bucket(options):
    fs, out = fsspec.filesystem("s3", use_listings_cache=False, **options), "s3://bucket/out"
    table = pd.DataFrame({"x": range(40)})
    dd.from_pandas(table, 8).to_parquet(
        "s3://bucket/in", write_index=False, storage_options=options
    )

    def run(**more):
        frame = dd.read_parquet("s3://bucket/in", storage_options=options)
        result = map_batches(frame, halve, on="cpu", meta=frame, max_bad_rows=1)
        return write(result, out, storage_options=options, **more)

    assert run().rows == 39
    fs.rm([f"{out}/part-00001.parquet", f"{out}/part-00002.parquet"])
    report = run()
    assert (report.resumed, report.bad_rows, read_report(out, options)) == (6, 1, report)
    assert list(pd.read_parquet(out, storage_options=options).x) == list(table.drop(7).x // 2)
    assert [row.input for row in bad_rows(out, options)] == [{"x": 7}]
    assert not any(options["secret"].encode() in fs.cat(name) for name in fs.find(out))

    (table[:5] + 100).to_parquet("s3://bucket/in/part.0.parquet", storage_options=options)
    with pytest.raises(WriteError, match=r"s3://bucket/in/part\.0\.parquet has changed"):
        run()
    assert run(if_changed="restart").resumed == 0
    with pytest.raises(WriteError, match="did not write"):
        write(dd.from_pandas(table, 1), "s3://bucket/in", storage_options=options)


def test_zarr_to_a_bucket(options):
    values = np.arange(48.0).reshape(8, 6)
    array = da.from_array(values, chunks=3)
    dataset = xr.Dataset({"v": (("a", "b"), array)}, {"a": range(8)})
    for name, data in ("array", array), ("dataset", dataset):
        assert write(data, f"s3://bucket/{name}", storage_options=options).resumed == 0
        assert write(data, f"s3://bucket/{name}", storage_options=options).resumed == 6
    again = da.from_zarr("s3://bucket/array", storage_options=options)
    assert write(again + 1, "s3://bucket/more", storage_options=options).rows == 8
    np.testing.assert_array_equal(
        da.from_zarr("s3://bucket/more", storage_options=options), values + 1
    )
    found = xr.open_zarr("s3://bucket/dataset", storage_options=options)
    xr.testing.assert_equal(found.compute(), dataset.compute())
