"""`write` and bad rows on real workers, and what the scheduler shows of them."""

import ctypes
import gc
import json
import os
import time

import dask.bag as db
import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import wait
from support.clusters import events, running, workers

from dask_rig import TooManyBadRowsError, bad_rows, map_batches, write

pytestmark = pytest.mark.filterwarnings("ignore:the step")
TABLE = pd.DataFrame({"x": range(60)})


@pytest.fixture(scope="module")
def client():
    with running(n_workers=2, memory_limit="1.5GiB", host="127.0.0.1") as (_, client):
        yield client


def shown(client, kind):
    return client.get_metadata(["dask-rig-activities", kind], [])


def hostile(batch):
    if 7 in batch.x.array:
        ctypes.PyDLL(None).sleep(600)
    if 31 in batch.x.array:
        os.abort()
    return batch.assign(x=[n + 0 // (n - 50) for n in batch.x.tolist()])


def test_hangs_and_crashes_leave_the_workers_alone(client, tmp_path):
    frame, before = dd.from_pandas(TABLE, 6), client.run(os.getpid)
    result = map_batches(
        frame, hostile, on="cpu", batch_size=2, meta=frame, max_bad_rows=0.1, timeout=5
    )
    report = write(result.shuffle("x"), tmp_path)
    assert sorted(pd.read_parquet(tmp_path).x) == [n for n in range(60) if n not in (7, 31, 50)]
    assert (report.rows, report.bad_rows, client.run(os.getpid)) == (57, 3, before)
    assert report.steps["hostile"] > 5 and "3 bad rows" in events(client, "bad-rows")[-1]["message"]
    assert [row for row in bad_rows() if row.step == "hostile"] == bad_rows(tmp_path)
    (latest, *_) = shown(client, "recent_pipelines")
    assert (latest["outcome"], latest["bad_rows"], latest["name"]) == (
        "finished",
        3,
        f"write to {tmp_path}",
    )

    # The shuffle needs every partition again, and the known bad rows are not tried again.
    os.remove(tmp_path / "part-00002.parquet")
    again = write(result.shuffle("x"), tmp_path)
    assert (again.rows, again.resumed, again.bad_rows) == (57, 5, 3) and again.steps[
        "hostile"
    ] < report.steps["hostile"]
    assert sorted(pd.read_parquet(tmp_path).x) == [n for n in range(60) if n not in (7, 31, 50)]


def test_the_scheduler_keeps_nothing_for_each_finished_partition(client, tmp_path):
    def tasks_alive():
        gc.collect()
        return sum(type(each).__name__ == "Task" for each in gc.get_objects())

    before = client.run_on_scheduler(tasks_alive)
    write(map_batches(db.range(3000, 3000), sorted, on="cpu"), tmp_path)
    assert client.run_on_scheduler(tasks_alive) - before < 1000


def inflate(batch):
    held = []
    while 2 in batch:
        held.append(b"x" * 2**23)
        time.sleep(0.01)
    return batch


def test_a_row_that_takes_all_memory_does_not_take_its_worker(client):
    before = client.run(os.getpid)
    result = map_batches(db.range(4, 1), inflate, on="cpu", batch_size=1, max_bad_rows=1)
    assert (result.compute(), client.run(os.getpid)) == ([0, 1, 3], before)
    assert "close to its memory limit" in bad_rows()[-1].exception


def inverse(batch):
    return [1 / (n % 10) for n in batch]


def test_the_limit_is_for_the_whole_cluster(client, tmp_path):
    with pytest.raises(TooManyBadRowsError, match="max_bad_rows=5"):
        map_batches(db.range(60, 6), inverse, on="cpu", max_bad_rows=5).compute()
    (latest, *_) = shown(client, "recent_pipelines")
    assert latest["outcome"] == "failed" and "max_bad_rows=5" in latest["error"]

    result = map_batches(db.range(60, 6), inverse, on="cpu", max_bad_rows=6)
    with pytest.warns(RuntimeWarning, match="set aside 6 bad rows"):
        wait(kept := result.persist())
    assert kept.count().compute() == 54
    assert write(result, tmp_path).bad_rows == 6


def test_a_write_is_shown_with_or_without_a_step(client, tmp_path, capsys):
    def slowly(number):
        # The last waits until the others have been shown.
        from distributed import get_client

        while number == 3 and not any(w["done"] == 3 for w in shown(get_client(), "writes")):
            time.sleep(0.05)
        return [shown(get_client(), "writes")] if number == 3 else number

    write(db.range(4, 4).map(slowly), tmp_path)
    [[seen]] = json.loads((tmp_path / "part-00003.jsonl").read_text())
    assert "3 of 4 partitions" in seen["text"] and "rows/s" in seen["text"] and seen["seconds_left"]
    assert "4 rows in 4 of 4 partitions" in capsys.readouterr().err
    assert not shown(client, "writes") and len(workers(client)) == 2
