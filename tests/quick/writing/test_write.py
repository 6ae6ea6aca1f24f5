"""`write` with no cluster: the formats, continuing a run, and what it refuses."""

import json
import os
import threading
import time

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
import zarr

import dask_rig
from dask_rig import OptionError, WriteError, map_batches, read_report, write
from dask_rig.writing import lease

TABLE = pd.DataFrame({"x": np.arange(24), "name": [f"n{n}" for n in range(24)]})


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dask.config.set(scheduler="sync"):
        yield


def noted(batch):
    """It fails on rows that the file "fail" lists, and logs its calls."""
    first = int(np.asarray(batch["x"] if hasattr(batch, "columns") else batch).flat[0])
    if os.path.exists("fail") and first in json.loads(read("fail")):
        raise ValueError(f"no {first}")
    with open("calls", "a") as log:
        print(first, file=log)
    return batch


def read(name):
    with open(name) as file:
        return file.read()


def fail_on(*rows):
    with open("fail", "w") as file:
        json.dump(rows, file)


def calls():
    made = list(map(int, read("calls").split()))
    os.remove("calls")
    return sorted(made)


def interrupted(collection, *rows, **options):
    fail_on(*rows)
    with pytest.raises(ValueError, match="no "):
        write(collection, "out", **options)
    os.remove("fail")
    report = read_report("out")
    assert not report.complete and "ValueError" in report.error
    return report


KINDS = {
    "frame": (lambda: dd.from_pandas(TABLE, 12), lambda: pd.read_parquet("out").x),
    "bag": (lambda: db.range(24, 12), lambda: db.read_text("out/*.jsonl").map(json.loads)),
    "array": (lambda: da.arange(24, chunks=2), lambda: zarr.open_array("out")[:]),
    "xarray": (
        lambda: xr.DataArray(da.arange(24, chunks=2), dims="t", name="v"),
        lambda: xr.open_zarr("out").v.values,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_run_computes_only_what_is_missing(kind):
    make, read_back = KINDS[kind]

    def pipeline():
        return map_batches(make(), noted, meta=make())

    before = interrupted(pipeline(), 10, 12)
    done = calls()
    report = write(pipeline(), "out")
    again = calls()
    assert 0 < report.resumed == before.finished == 12 - len(again) >= len(done) - 1
    assert (report.rows, report.partitions, report.bad_rows, report.complete) == (24, 12, 0, True)
    assert list(read_back()) == list(range(24)) and report.steps["noted"] > 0
    assert read_report("out") == report
    assert write(pipeline(), "out").resumed == 12 and not os.path.exists("calls")


def test_every_reader_gets_the_rows_in_order():
    table = TABLE.assign(
        when=pd.date_range("2020", periods=24, tz="UTC"),
        kind=pd.Categorical(["a", "b"] * 12),
        maybe=pd.array([1, None] * 12, "Int64"),
    )
    frame = dd.from_pandas(table, 12)
    frame = frame.assign(late=frame.name.astype("category"))[frame.x > 1]
    meta = {"vector": pd.ArrowDtype(pa.list_(pa.float32()))}
    vectors = map_batches(frame, lambda b: {"vector": np.ones((len(b), 3))}, meta=meta)
    write(frame.assign(vector=vectors.vector), "out")
    expected = table[2:].reset_index(drop=True)
    found = pd.read_parquet("out")
    pd.testing.assert_frame_equal(found[list(table)], expected, check_dtype=False)
    assert np.stack(found.vector).dtype == "float32" and list(found.late) == list(expected.name)
    assert list(dd.read_parquet("out").x.compute()) == list(expected.x)
    assert duckdb.sql("select x from 'out/*.parquet'").fetchall() == [(x,) for x in expected.x]


def test_an_index_with_a_meaning_is_written():
    frame = dd.from_pandas(TABLE.set_index("name").sort_index(), 3)
    write(frame.x, "named")
    pd.testing.assert_frame_equal(pd.read_parquet("named"), frame.compute(), check_index_type=False)
    write(dd.from_pandas(TABLE[5:], 3), "numbered", write_index=True)
    assert list(pd.read_parquet("numbered").index) == list(range(5, 24))


def test_a_column_that_does_not_fit_names_its_schema():
    def listed(part):
        return pd.DataFrame({"tags": [[x] for x in part.x], "half": part.x / 2})

    frame = dd.from_pandas(TABLE, 2).map_partitions(listed, meta={"tags": object, "half": int})
    with pytest.raises(WriteError, match=r"schema=\{'tags': pa.list_\(pa.int64\(\)\)\}"):
        write(frame, "out")
    with pytest.raises(WriteError, match="'half' does not fit its Parquet type int64"):
        write(frame, "out", schema={"tags": pa.list_(pa.int64())})
    write(frame, "out", schema={"tags": pa.list_(pa.int64()), "half": pa.float32()})
    assert pd.read_parquet("out").half.tolist() == list(TABLE.x / 2)


def test_records_as_json_lines():
    items = [{"n": np.int8(n), "v": np.ones(2), "at": pd.Timestamp("2020")} for n in range(4)]
    write(db.from_sequence(items, 1).filter(lambda item: item["n"]), "out")
    found = duckdb.sql("select n, v from 'out/*.jsonl'").fetchall()
    assert found == [(n, [1, 1]) for n in (1, 2, 3)]
    with pytest.raises(WriteError, match="has a bytes"):
        write(db.from_sequence([b"x"]), "other")


def test_ragged_chunks_and_chunks_of_zeros():
    values = np.arange(70.0).reshape(10, 7) * (np.arange(10) > 4)[:, None]
    array = da.from_array(values, chunks=((2, 5, 3), (3, 4)))
    assert write(array, "out").rows == 10
    np.testing.assert_array_equal(zarr.open_array("out"), values)
    assert write(array, "out").resumed == 4
    names = da.from_array(np.array(["cat", "cormorant"], object), chunks=1)
    write(names, "names")
    assert zarr.open_array("names")[:].tolist() == ["cat", "cormorant"]


@pytest.mark.filterwarnings("error")
def test_a_dataset_keeps_its_labels_and_times():
    times = pd.date_range("2020", periods=6)
    dataset = xr.Dataset(
        {"light": (("time", "band"), np.arange(12.0).reshape(6, 2)), "seen": ("time", times)},
        {"time": times, "band": [4, 5]},
        {"site": "a"},
    )
    write(dataset.chunk(time=4), "out")
    xr.testing.assert_identical(xr.open_zarr("out").compute(), dataset)
    with pytest.raises(WriteError, match="the coordinates"):
        write(dataset.assign_coords(band=[6, 7]).chunk(time=4), "out")
    write(dataset[["light"]].chunk(time=4), "out", if_changed="restart")
    assert sorted(os.listdir("out")) == ["_dask_rig", "band", "light", "time", "zarr.json"]


def test_a_part_that_was_removed_or_cut_short_is_written_again():
    frame = dd.from_pandas(TABLE, 4).map_partitions(noted, meta=TABLE)
    write(frame, "out")
    calls()
    os.remove("out/part-00001.parquet")
    os.truncate("out/part-00002.parquet", 10)
    assert (write(frame, "out").rows, calls()) == (24, [6, 12])


class Add:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, batch):
        return noted(batch).assign(x=batch.x + self.amount)


def added(amount, frame=None, **options):
    frame = dd.from_pandas(TABLE, 12) if frame is None else frame
    return map_batches(frame, Add, init_args=[amount], meta=frame, **options)


def test_the_ways_out_after_a_change():
    kept = interrupted(added(100), 10, 12).finished
    with pytest.raises(WriteError, match=r"the step Add or its arguments.*'restart'.*'keep'"):
        write(added(200), "out")
    assert write(added(200), "out", if_changed="keep").resumed == kept
    found = pd.read_parquet("out").x
    assert list(found % 100) == list(range(24)) and (found < 200).sum() == 2 * kept
    assert write(added(200, batch_size=1, on="cpu"), "out").resumed == 12

    other_rows = added(200, dd.from_pandas(TABLE[::-1].reset_index(drop=True), 12))
    with pytest.raises(WriteError, match="cannot be kept"):
        write(other_rows, "out", if_changed="keep")
    assert write(added(300, dd.from_pandas(TABLE, 2)), "out", if_changed="restart").resumed == 0
    assert list(pd.read_parquet("out").x) == list(range(300, 324))


def test_a_run_that_finished_nothing_may_change():
    interrupted(added(1), *range(24))
    assert write(added(2), "out").complete


def from_files(names):
    return db.from_sequence(names, 1).map(read)


@pytest.mark.parametrize("reader", ["parquet", "csv", "paths", "zarr"])
def test_a_changed_input_file_is_named(reader):
    def make(value):
        table = pd.DataFrame({"x": [value] * 2})
        if reader == "zarr":
            zarr.save_array("in", table.x.to_numpy())
        else:
            os.makedirs("in", exist_ok=True)
            getattr(table, "to_parquet" if reader == "parquet" else "to_csv")(f"in/b.{reader}")

    def collection():
        if reader == "paths":
            return from_files(["in/b.paths"])
        if reader == "zarr":
            return da.from_zarr("in")
        return getattr(dd, f"read_{reader}")(f"in/*.{reader}")[["x"]]

    make(1)
    write(collection(), "out")
    assert write(collection(), "out").resumed == 1
    make(2) if reader != "zarr" else zarr.open_array("in").set_basic_selection(..., 2)
    with pytest.raises(WriteError, match=r"the size or time of \S+/in/\S+ has changed"):
        write(collection(), "out")


def test_a_models_file_counts_and_a_log_does_not():
    def collection():
        return db.range(4, 2).map(lambda n, *_: n, "./weights.bin", "./run.log")

    for name in "weights.bin", "run.log":
        np.ones(4).tofile(name)
    write(collection(), "out")
    with open("run.log", "a") as log:
        log.write("more")
    assert write(collection(), "out").resumed == 2
    np.zeros(4).tofile("weights.bin")
    with pytest.raises(WriteError, match=r"weights\.bin has changed"):
        write(collection(), "out")


def test_a_sample_needs_a_seed():
    frame = dd.from_pandas(TABLE, 4)
    write(frame.sample(frac=0.5, random_state=1), "seeded")
    assert write(frame.sample(frac=0.5, random_state=1), "seeded").resumed == 4
    write(frame.sample(frac=0.5), "out")
    with pytest.raises(WriteError, match=r"arguments of sample changed.*cannot be reproduced"):
        write(frame.sample(frac=0.5), "out")


def mixed(part):
    return part.sample(frac=1).reset_index(drop=True)


@pytest.mark.parametrize("regroup", ["shuffle", "split"])
def test_random_rows_are_not_regrouped_differently(regroup):
    def collection(change):
        frame = dd.from_pandas(TABLE, 2).clear_divisions().map_partitions(change, meta=TABLE)
        if regroup == "split":
            return frame.repartition(npartitions=4)
        return frame.assign(key=frame.x * 0 + frame.index).shuffle(
            "key", npartitions=4, shuffle_method="tasks"
        )

    for name, change in ("same", pd.DataFrame.copy), ("random", mixed):
        write(collection(change), name)
        os.remove(f"{name}/part-00001.parquet")
    assert write(collection(pd.DataFrame.copy), "same").resumed == 3
    assert sorted(pd.read_parquet("same").x) == list(range(24))
    with pytest.raises(WriteError, match="cannot be reproduced"):
        write(collection(mixed), "random")


def test_other_data_is_left_alone():
    frame = dd.from_pandas(TABLE, 2)
    frame.to_parquet("theirs")
    for path, said in ("theirs", "part.0.parquet"), ("theirs/part.0.parquet", "is a file"):
        with pytest.raises(WriteError, match=said):
            write(frame, path, if_changed="restart")
    assert sorted(os.listdir("theirs")) == ["part.0.parquet", "part.1.parquet"]
    write(frame, "out")
    with pytest.raises(WriteError, match="in the folder that it writes"):
        write(dd.read_parquet("out"), "out", if_changed="restart")
    with open("out/_dask_rig/manifest.json", "w") as file:
        json.dump({"version": 2}, file)
    with pytest.raises(WriteError, match="format version 2"):
        write(frame, "out", if_changed="restart")


def wait_for_go(item):
    open("started", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.02)
    return item


def test_one_writer_at_a_time(monkeypatch):
    bag = db.range(2, 2).map(wait_for_go)
    first = threading.Thread(target=write, args=(bag, "out"))
    first.start()
    try:
        while first.is_alive() and not os.path.exists("started"):
            time.sleep(0.02)
        holder = json.loads(read("out/_dask_rig/writer.json"))
        with pytest.raises(WriteError, match=f"process {os.getpid()} on .* is writing"):
            write(bag, "out")
    finally:
        open("go", "w").close()
        first.join()
    with open("out/_dask_rig/writer.json", "w") as file:
        json.dump({**holder, "host": "one that has died"}, file)
    monkeypatch.setattr(lease, "_SILENCE_SECONDS", 0.3)
    assert write(bag, "out").resumed == 2

    # On this host a silent writer, such as one stopped with Ctrl-Z, is known to be alive.
    with open("out/_dask_rig/writer.json", "w") as file:
        json.dump({**holder, "pid": os.getppid(), "started": lease._start_of(os.getppid())}, file)
    with pytest.raises(WriteError, match="is writing"):
        write(bag, "out")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"collection": TABLE}, "not a pandas.DataFrame"),
        ({"collection": xr.DataArray([1])}, "chunked xarray"),
        ({"collection": dd.from_pandas(pd.DataFrame([[1]]), 1)}, "text name"),
        ({"collection": dd.from_pandas(TABLE, 1).values}, "compute_chunk_sizes"),
        ({"if_changed": "overwrite"}, "bad if_changed"),
        ({"overwrite": True}, "no option 'overwrite'"),
        ({"schema": {"y": pa.int8()}}, "schema names"),
        ({"schema": {"x": "int8"}}, "bad schema"),
        ({"compression": "zip"}, "cannot be written"),
        ({"path": "nowhere://x"}, "bad path"),
        ({"path": ""}, "bad path"),
    ],
)
def test_bad_arguments_leave_nothing(arguments, said):
    with pytest.raises(OptionError, match=said):
        write(**{"collection": dd.from_pandas(TABLE, 2), "path": "out", **arguments})
    assert not os.listdir()


def test_only_an_output_has_a_report_and_bad_rows():
    for ask in read_report, dask_rig.bad_rows:
        with pytest.raises(WriteError, match="was not written by"):
            ask(".")
