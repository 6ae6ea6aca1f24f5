"""Pipelines on a stock scheduler that checks its own state, with stock workers in this process."""

import asyncio
import contextlib
import ctypes
import os
import re
import threading
import time
import traceback
import weakref
from collections import Counter, defaultdict

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster, Scheduler, Worker, get_worker, wait
from support.processes import wait_until

from dask_rig import DeviceMemoryError, map_batches, write
from dask_rig.pipeline.batching import calls_under_way
from dask_rig.pipeline.scheduling import loading
from dask_rig.pipeline.scheduling.plugin import Steps

LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
GPU = {"GPU": 1}


class Seen:
    """What the tasks of one test have done."""

    def __init__(self):
        self.by_worker = defaultdict(Counter)
        self.made, self.alive = Counter(), weakref.WeakSet()
        self.most_ahead = Counter()
        self.lock, self.served, self.in_flight, self.most_in_flight = threading.Lock(), [], 0, 0
        self.may_run = threading.Event()
        self.may_run.set()

    def count(self, what):
        return sum(self.by_worker[what].copy().values())

    def kinds(self, what):
        return {name[:3] for name in self.by_worker[what]}


@pytest.fixture(autouse=True)
def _fresh_record(monkeypatch):
    global seen
    # On a busy host any model is slow to load, which would widen the windows that are checked here.
    monkeypatch.setattr(loading, "AHEAD_SECONDS", 0)
    seen = Seen()
    yield
    seen.may_run.set()


def note(value, what, ahead_of="step"):
    seen.by_worker[what][get_worker().name] += 1
    seen.most_ahead[what] = max(seen.most_ahead[what], seen.count(what) - seen.count(ahead_of))
    return value


class Model:
    def __init__(self, seconds=0, what="step"):
        self.seconds, self.what = seconds, what
        seen.made[get_worker().name] += 1
        seen.alive.add(self)

    def __call__(self, batch):
        assert seen.may_run.wait(60)
        time.sleep(self.seconds)
        return note(batch, self.what)


class Site:
    def __init__(self, client):
        self.client, self.scheduler, self.workers = client, client.cluster.scheduler, {}

    def add(self, name, resources=None, nthreads=1):
        async def start():
            settings = {**LOOPBACK, "resources": resources, "memory_limit": 0}
            return await Worker(self.scheduler.address, name=name, nthreads=nthreads, **settings)

        self.workers[name] = self.client.sync(start)
        wait_until(lambda: len(self.scheduler.running) == len(self.workers))

    def remove(self, *names):
        async def close(workers):
            await asyncio.gather(*(each.close(executor_wait=False) for each in workers))

        self.client.sync(close, [self.workers.pop(name) for name in names])
        wait_until(lambda: len(self.scheduler.workers) == len(self.workers))

    def steps(self):
        return self.client.get_metadata(["dask-rig-activities", "steps"], [])


@pytest.fixture(scope="module")
def running():
    checking = {"dashboard": False, "validate": True}
    with (
        LocalCluster(n_workers=0, scheduler_kwargs=checking, **LOOPBACK) as cluster,
        Client(cluster) as client,
    ):
        site = Site(client)
        yield site
        site.remove(*site.workers)


@pytest.fixture
def site(running, caplog):
    """One GPU worker and two CPU workers."""
    usual = {"gpu0": GPU, "cpu0": None, "cpu1": None}
    running.remove(*running.workers.keys() - usual.keys())
    for name in usual.keys() - running.workers.keys():
        running.add(name, usual[name])
    yield running
    seen.may_run.set()
    wait_until(lambda: not running.steps() and not seen.alive)
    running.client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.validate_state())
    assert not [r for r in caplog.get_records("call") if "Plugin failed" in r.getMessage()]


def bag(count, what="read"):
    return db.from_sequence(range(count), npartitions=count).map(note, what)


def frame(count):
    def read(number):
        return note(pd.DataFrame({"x": [2 * number, 2 * number + 1]}), "read")

    return dd.from_map(read, range(count), meta={"x": "int64"})


def array(count, what="read"):
    return da.arange(2 * count, chunks=2).map_blocks(note, what, meta=np.empty(0, int))


def assert_kept_apart(count):
    assert [seen.kinds(what) for what in ("read", "step", "after")] == [{"cpu"}, {"gpu"}, {"cpu"}]
    assert (seen.count("step"), seen.made) == (count, {"gpu0": 1})
    assert seen.most_ahead["read"] <= 7


@pytest.mark.parametrize("how", ["compute", "persist", "to_parquet", "shuffle", "to_delayed"])
def test_a_dataframe(site, how, tmp_path):
    data = frame(16)
    result = map_batches(data + 1, Model, meta=data).map_partitions(note, "after", meta=data)
    if how == "to_parquet":
        result.to_parquet(tmp_path)
        result = dd.read_parquet(tmp_path)
    elif how == "shuffle":
        result = result.shuffle("x").map_partitions(note, "shuffled", meta=data)
    elif how == "to_delayed":
        result = dd.from_delayed(result.to_delayed(), meta=data)
    values = (result.persist() if how == "persist" else result).x.compute().tolist()
    assert (sorted(values) if how == "shuffle" else values) == list(range(1, 33))
    assert_kept_apart(16)
    assert "gpu" not in seen.kinds("shuffled")


@pytest.mark.parametrize("count", [1, 16])
def test_an_array_even_if_optimised_twice(site, count):
    result = map_batches(array(count), Model, meta=int).map_blocks(
        note, "after", dtype=int, meta=np.empty(0, int)
    )
    assert dask.optimize(result)[0].compute().tolist() == list(range(2 * count))
    assert_kept_apart(count)


def test_a_bag(site):
    assert map_batches(bag(16), Model).map(note, "after").compute() == list(range(16))
    assert_kept_apart(16)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_xarray_to_zarr(site, tmp_path):
    data = xr.DataArray(array(16), dims="time", name="v")
    result = map_batches(data, Model, meta=data)
    result.data = result.data.map_blocks(note, "after", meta=np.empty(0, int))
    result.to_zarr(tmp_path / "out")
    assert xr.open_zarr(tmp_path / "out", chunks=None).v.values.tolist() == list(range(32))
    assert_kept_apart(16)


def test_nothing_runs_far_ahead_of_a_stalled_step(site):
    """Neither an earlier step, nor another reader of the input, nor the other side of a sum."""
    seen.may_run.clear()
    data = array(40)
    early = map_batches(data, Model, on="cpu", init_kwargs={"what": "early"}, meta=int)
    total = (map_batches(early, Model, meta=int) + array(40, "other")).sum() + data.sum()
    future = site.client.compute(total)
    wait_until(lambda: len(site.steps()) == 2 and seen.count("read"))
    seen.may_run.set()
    assert future.result(60) == 3 * sum(range(80))
    assert seen.kinds("early") == seen.kinds("other") == {"cpu"}
    assert max(seen.most_ahead[what] for what in ("read", "early", "other")) <= 12, seen.most_ahead


class SlowToLoad(Model):
    def __init__(self):
        time.sleep(2.5)
        seen.read_while_loading = seen.count("read")
        super().__init__()


@pytest.mark.parametrize(("size", "least", "most"), [(1, 8, 60), (32 << 20, 1, 12)])
def test_small_inputs_are_prepared_while_the_model_loads(site, monkeypatch, size, least, most):
    monkeypatch.setattr(loading, "AHEAD_SECONDS", 60)
    data = bag(60).map(lambda _: np.empty(size, "uint8"))
    assert map_batches(data, SlowToLoad).count().compute() == 60
    assert least <= seen.read_while_loading <= most


def test_a_slow_writer_slows_the_reader(site):
    def slowly(item):
        time.sleep(0.03)
        return note(item, "written")

    data = db.from_sequence(range(50), npartitions=50).map(note, "read", "written")
    assert map_batches(data, Model).map(slowly).sum().compute() == sum(range(50))
    assert seen.most_ahead["read"] <= 16


def test_a_step_whose_every_partition_needs_all_input(site):
    data = frame(12).shuffle("x")
    assert sorted(map_batches(data, Model, meta=data).x.compute()) == list(range(24))
    assert (seen.kinds("read"), seen.kinds("step")) == ({"cpu"}, {"gpu"})


def test_what_is_held_back_is_not_kept_from_others(site):
    seen.may_run.clear()
    parts = [dask.delayed(note)([n], "read") for n in range(20)]
    future = site.client.compute(map_batches(db.from_delayed(parts), Model).sum())
    wait_until(lambda: seen.count("read") == 7)
    assert site.client.compute(dask.delayed(len)(parts[::-1])).result(60) == 20
    seen.may_run.set()
    assert future.result(60) == sum(range(20))


def test_a_cancelled_step_lets_go_of_its_input_and_is_freed(site):
    seen.may_run.clear()
    data = array(20)
    stepped, plain = site.client.compute([map_batches(data, Model, meta=int).sum(), data.sum()])
    wait_until(lambda: seen.alive)
    stepped.cancel()
    assert plain.result(60) == sum(range(40))
    seen.may_run.set()
    wait_until(lambda: not seen.alive and not site.steps())


def test_one_model_is_freed_before_the_next_is_made(site):
    class Alone(Model):
        def __init__(self):
            assert not alive()
            super().__init__()

    first = map_batches(bag(2), Model).persist()
    wait(first)
    assert map_batches(first, Alone).compute() == [0, 1]


def alive():
    return list(seen.alive)


def test_workers_that_join_and_leave(site):
    site.remove("gpu0")
    result = map_batches(bag(60), Model, init_args=(0.02,)).persist()
    wait_until(lambda: any("no worker" in step["text"] for step in site.steps()))
    site.add("gpu1", GPU)
    wait_until(lambda: seen.count("step") > 2)
    seen.may_run.clear()
    site.add("gpu2", GPU)
    wait_until(lambda: seen.made["gpu2"])
    site.remove("gpu1", "cpu0", "cpu1")
    seen.may_run.set()
    assert result.compute() == list(range(60))
    assert seen.made == {"gpu1": 1, "gpu2": 1}
    assert seen.by_worker["step"]["gpu2"] == 60 and seen.by_worker["step"]["gpu1"] < 30
    assert seen.by_worker["read"]["gpu2"] and not seen.by_worker["read"]["gpu1"]


def test_resources_and_a_future_as_argument(site):
    site.add("tpu0", {"TPU": 1})
    what = site.client.scatter("special", hash=False)
    assert map_batches(bag(4), Model, on={"TPU": 0.5}, init_args=(0, what)).sum().compute() == 6
    assert seen.by_worker["special"] == {"tpu0": 4}


def test_an_error_reaches_the_client_with_its_traceback(site):
    def fussy(batch):
        if batch == [5]:
            raise ValueError("no fives")
        return batch

    with pytest.raises(ValueError, match=r"no fives \(in the step fussy, partition 5") as raised:
        map_batches(bag(30), fussy).compute()
    assert traceback.extract_tb(raised.tb)[-1].name == "fussy"
    wait_until(lambda: not site.steps())


def test_one_warning_for_halving_on_all_workers(site):
    def small(batch):
        if len(note(batch, "step")) > 2:
            raise RuntimeError("CUDA out of memory")
        time.sleep(0.02)
        return batch

    site.add("gpu1", GPU)
    with pytest.warns(RuntimeWarning, match="batch_size=2") as warned:
        assert map_batches(db.range(64, npartitions=8), small).compute() == list(range(64))
    assert (len(warned), len(seen.by_worker["step"])) == (1, 2)


@pytest.mark.parametrize(("read", "step", "bottleneck"), [(0, 0.2, "gpu"), (0.2, 0, "feed")])
def test_the_bottleneck_is_named(site, read, step, bottleneck):
    data = bag(200).map(lambda item: time.sleep(read) or item)
    future = site.client.compute(map_batches(data, Model, init_args=(step,)))
    (shown,) = wait_until(lambda: [s for s in site.steps() if s["bottleneck"] == bottleneck])
    assert (shown["name"], shown["partitions"], shown["workers"]) == ("Model", 200, 1)
    assert shown["rows_per_second"] > 0 and "rows/s" in shown["text"]
    future.cancel()


def test_an_adaptive_cluster_is_told_of_the_work_held_back(site):
    future = site.client.compute(map_batches(bag(200), Model, init_args=(0.1,)))
    wait_until(lambda: seen.count("step") > 1)
    target = site.client.sync(site.client.scheduler.adaptive_target, target_duration=1)
    for_kubernetes = site.client.run_on_scheduler(
        lambda dask_scheduler: dask_scheduler.adaptive_target(target_duration=1)
    )
    future.cancel()
    assert min(target, for_kubernetes) >= 12


def test_waiting_for_a_turn_is_not_waiting_for_a_worker(site, monkeypatch):
    monkeypatch.setattr(site.scheduler, "no_workers_timeout", 2)
    seen.may_run.clear()
    future = site.client.compute(map_batches(bag(12), Model))
    with contextlib.suppress(TimeoutError):
        future.result(3)
    seen.may_run.set()
    assert future.result(60) == list(range(12))


class Exclusive(Model):
    """Fails if two calls overlap."""

    def __init__(self, lock=None):
        super().__init__(0.02)
        self.lock = lock or Lock()

    def __call__(self, batch):
        assert self.lock.inner.acquire(blocking=False)
        try:
            return super().__call__(batch)
        finally:
            self.lock.inner.release()


class Lock:
    def __init__(self):
        self.inner = threading.Lock()

    def __reduce__(self):
        return Lock, ()


def test_calls_to_one_instance_never_overlap(site):
    site.add("gpu1", {"GPU": 1, "WIDE": 4}, nthreads=4)
    on_a_gpu = map_batches(bag(12), Exclusive, on={"GPU": 0.25, "WIDE": 1})
    assert (on_a_gpu.compute(), seen.made) == (list(range(12)), {"gpu1": 1})

    site.add("cpu2", {"CORE": 3}, nthreads=3)
    seen.may_run.clear()
    shared = site.client.scatter(Lock(), hash=False)
    future = site.client.compute(
        map_batches(bag(12), Exclusive, on={"CORE": 1}, init_args=[shared])
    )
    wait_until(lambda: seen.made["cpu2"] == 3)
    seen.may_run.set()
    assert (future.result(60), seen.made["cpu2"]) == (list(range(12)), 3)


class Large(Model):
    """A worker has room for 10."""

    def __init__(self, size, what):
        self.size, self.worker = size, get_worker().name
        if size + sum(each.size for each in alive() if each.worker == self.worker) > 10:
            raise RuntimeError("CUDA out of memory")
        super().__init__(0.01, what)


def chained(*sizes):
    data = bag(30)
    for number, size in enumerate(sizes):
        data = map_batches(data, Large, init_args=(size, f"step{number}"))
    return data


@pytest.mark.parametrize("sizes", [(6, 6), (4, 8, 4)])
def test_models_that_do_not_fit_together_get_separate_workers(site, sizes):
    site.add("gpu1", GPU)
    assert chained(*sizes).compute() == list(range(30))
    assert sum(seen.made.values()) <= 4 * len(sizes)


def test_models_that_cannot_be_separated_are_named(site):
    with pytest.raises(DeviceMemoryError, match="Large and Large do not fit together"):
        chained(6, 6).compute()
    site.add("gpu1", GPU)
    with pytest.raises(RuntimeError, match=r"out of memory \(while making the step"):
        chained(6, 11).compute()


def stall_at_the_end(batch):
    if np.asarray(batch).max() == 39:
        assert seen.may_run.wait(60)
    return note(batch, "step")


@pytest.mark.parametrize("writer", ["to_parquet", "to_csv", "to_zarr"])
def test_finished_writes_outlive_their_workers(site, writer, tmp_path):
    seen.may_run.clear()
    site.add("gpu1", GPU)
    data = array(20) if writer == "to_zarr" else frame(20)
    writes = getattr(map_batches(data, stall_at_the_end, meta=data), writer)(
        tmp_path / "out", compute=False
    )
    jobs = site.client.compute(list(dask.core.flatten([writes])))
    wait_until(lambda: seen.count("step") >= 17)
    kept = site.scheduler.plugins["dask-rig-steps"]._small_results._copies
    cpus = [each for each in site.scheduler.workers.values() if "cpu" in each.name]
    is_write = re.compile("toparquetdata|write_csv|store").search
    wait_until(lambda: sum(bool(is_write(str(task.key))) for task in list(kept)) >= 17)
    assert any(task in kept for each in cpus for task in list(each.has_what))
    site.remove("cpu0", "cpu1")
    seen.may_run.set()
    site.client.gather(jobs)
    if writer == "to_zarr":
        assert da.from_zarr(tmp_path / "out").compute().tolist() == list(range(40))
    else:
        read = (
            dd.read_csv(tmp_path / "out/*")
            if writer == "to_csv"
            else dd.read_parquet(tmp_path / "out")
        )
        assert read.x.compute().tolist() == list(range(40))
    assert seen.count("step") <= 23
    site.client.cancel(jobs)
    wait_until(lambda: not site.scheduler.tasks and not kept)


def recent(site):
    return site.client.get_metadata(["dask-rig-activities", "recent_pipelines"])[0]


def test_recent_pipelines_keep_their_outcomes(site):
    site.add("gpu1", GPU)
    seen.may_run.clear()
    finishing = site.client.compute(map_batches(bag(8), Model))
    wait_until(lambda: len(seen.made) == 2)
    site.remove("gpu1")
    seen.may_run.set()
    finishing.result(60)
    assert (recent(site)["outcome"], recent(site)["retries"]) == (
        "finished",
        ("worker gpu1 was lost",),
    )

    seen.may_run.clear()
    cancelled = site.client.compute(map_batches(bag(9), Model))
    wait_until(site.steps)
    cancelled.cancel()
    wait_until(lambda: recent(site)["outcome"] == "cancelled")
    assert re.fullmatch(r"Pipeline Model \(\w{8}\): cancelled after .*s", recent(site)["text"])


def test_a_hung_call_is_shown_with_its_stack(site, monkeypatch):
    monkeypatch.setattr("dask_rig.pipeline.scheduling.slow_calls._SECONDS", 1)
    seen.may_run.clear()
    with pytest.warns(
        RuntimeWarning, match=r"(?s)partition 19, rows 0 to 1, on gpu0.*may_run.wait"
    ):
        job = site.client.compute(map_batches(array(20), stall_at_the_end, meta=int))
        (step,) = wait_until(
            lambda: [s for s in site.steps() if s["slow_calls"] and s["waits_for"]]
        )
    assert "0 rows/s; it waits for a call for partition 19" in step["text"]
    assert (step["rows_per_second"], step["busy"]) == (0, 0)
    assert "in stall_at_the_end" in step["slow_calls"][0]["stack"]
    job.cancel()


def test_a_slow_call_in_a_process_of_its_own_is_shown_and_left_alone(site, monkeypatch, tmp_path):
    def nap(batch):
        (tmp_path / f"call {batch}").touch()
        if len(os.listdir(tmp_path)) == 3:
            while not (tmp_path / "go").exists():
                assert ctypes.CDLL(None).usleep(100_000) == 0, "a signal woke it"
        return batch

    monkeypatch.setattr("dask_rig.pipeline.scheduling.slow_calls._SECONDS", 1)
    with pytest.warns(RuntimeWarning, match=r"(?s)in one call.*in nap") as warned:
        job = site.client.compute(map_batches(db.range(4, 4), nap, timeout=120))
        wait_until(lambda: len(warned), 60)
    (tmp_path / "go").touch()
    assert job.result(60) == [0, 1, 2, 3]


def test_a_slow_writer_is_named(site):
    written = map_batches(bag(200), Model).map(lambda item: time.sleep(0.2))
    future = site.client.compute(written)
    (shown,) = wait_until(lambda: [s for s in site.steps() if s["bottleneck"] == "writer"])
    future.cancel()
    assert "writing" in shown["text"]


def test_a_shuffle_after_a_step_is_refilled_when_its_workers_are_lost(site):
    """Its transfers have small results too, and must not be taken for finished writes."""
    seen.may_run.clear()
    site.add("gpu1", GPU)
    data = frame(20)
    job = site.client.compute(map_batches(data, stall_at_the_end, meta=data).shuffle("x"))
    tasks = site.scheduler.tasks

    def transferred():
        return sum("transfer" in str(t.key) and t.state == "memory" for t in list(tasks.values()))

    wait_until(lambda: transferred() >= 17)
    time.sleep(0.5)  # Long enough for their results to be copied, were that done.
    site.remove("cpu0", "cpu1")
    seen.may_run.set()
    assert sorted(job.result(60).x) == list(range(40))


def with_its_size(batch):
    return {"label": batch.x.to_numpy() * 2, "size": [len(note(batch, "step"))] * len(batch)}


def small_files(count, rows=4):
    def read(number):
        return pd.DataFrame({"x": range(rows * number, rows * (number + 1))})

    return dd.from_map(read, range(count), meta={"x": "int64"})


@pytest.mark.parametrize("how", ["compute", "filtered", "write"])
def test_most_rows_arrive_in_full_batches(site, how, tmp_path, caplog):
    data = small_files(100)
    data = data[data.x % 7 < 2] if how == "filtered" else data
    result = map_batches(data, with_its_size, batch_size=16, meta={"label": int, "size": int})
    both = data.assign(label=result.label, size=result["size"])
    if how == "write":
        write(both, tmp_path)
        found = pd.read_parquet(tmp_path)
    else:
        kept = result.persist()  # The same tasks are then submitted a second time.
        found = both.compute()
        assert list(found.index) == list(found.x % 4) and len(kept) == len(found)
    assert list(found.x) == [x for x in range(400) if how != "filtered" or x % 7 < 2]
    assert list(found.label) == list(2 * found.x) and (found["size"] == 16).mean() > 0.8
    assert "different `run_spec`" not in caplog.text


def test_an_earlier_step_fills_its_batches_for_a_later_one(site):
    sizes = map_batches(db.range(120, 60), lambda b: [(n, len(b)) for n in b], batch_size=20)
    found = map_batches(sizes, Model, init_args=(0.005,)).compute()
    assert [n for n, _ in found] == list(range(120))
    assert sum(size == 20 for _, size in found) >= 100
    apart = map_batches(db.range(24, 12), lambda b: [len(b)], batch_size=20, span_partitions=False)
    assert apart.compute() == [2] * 12


def test_a_lost_partition_of_a_group_gets_the_same_rows(site):
    """Nothing shows which partition these items came from, so another group could differ."""
    items = map_batches(db.range(60, 30), lambda b: [n for n in b if n % 5], batch_size=8).persist()
    before = items.map_partitions(lambda part: [part]).compute()
    site.remove("cpu0")
    assert items.map_partitions(lambda part: [part]).compute() == before
    assert items.compute() == [n for n in range(60) if n % 5]


def test_the_first_batch_shows_meta_and_its_model_is_kept(site):
    first = map_batches(frame(6), Model, init_kwargs={"what": "first"}, batch_size=1)
    assert (seen.by_worker["first"], list(first.columns)) == ({"gpu0": 1}, ["x"])
    second = map_batches(first, Model, on="cpu", workers=1)
    time.sleep(1.2)  # A model with no work would be freed by now.
    assert second.x.compute().tolist() == list(range(12))
    assert seen.made == {"gpu0": 1, "cpu0": 1}


def test_kept_columns_stay_off_the_gpu_worker(site, tmp_path):
    table = pd.DataFrame({"x": range(8), "picture": [os.urandom(50_000).hex() for _ in range(8)]})
    data, worker = dd.from_pandas(table, 4), site.workers["gpu0"]
    meta, before = {"y": int}, worker.state.transfer_incoming_count_total
    result = map_batches(data, lambda b: {"y": -b.x}, columns="x", keep="picture", meta=meta)
    write(result, tmp_path)
    for found in result.compute(), pd.read_parquet(tmp_path):
        assert (list(found.picture), list(found.y)) == (list(table.picture), list(-table.x))
    count = worker.state.transfer_incoming_count_total - before
    assert 0 < sum(each["total"] for each in list(worker.transfer_incoming_log)[-count:]) < 100_000


def test_a_model_is_loaded_while_its_input_is_prepared(site):
    def read(item):
        wait_until(lambda: len(alive()))
        return item

    assert map_batches(db.range(2, 2).map(read), Model).compute() == [0, 1]


class Server:
    """Its calls return only once `concurrency` are in flight, and that of row 0 comes last."""

    def __init__(self):
        seen.alive.add(self)

    async def __call__(self, batch):
        return await serve(batch)


async def serve(batch):
    with seen.lock:
        seen.in_flight += 1
        seen.most_in_flight = max(seen.most_in_flight, seen.in_flight)
    while seen.most_in_flight < 12 or (batch == [0] and len(seen.served) < 89):
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.02)
    with seen.lock:
        seen.in_flight -= 1
        seen.served += batch
    return batch


@pytest.mark.parametrize(
    ("partitions", "options"),
    [(1, {"workers": 2}), (90, {"workers": 2}), (9, {"on": "gpu"}), (90, {"path": True})],
)
def test_concurrency_is_reached_and_never_passed(site, partitions, options, tmp_path):
    result = map_batches(
        db.range(90, partitions),
        Server,
        batch_size=1,
        concurrency=12,
        timeout=30,
        **{name: value for name, value in options.items() if name != "path"},
    )
    if "path" in options:
        write(result, tmp_path)
        result = db.read_text(tmp_path / "*.jsonl").map(int)
    assert result.compute() == list(range(90))
    assert seen.most_in_flight == 12


def test_a_failed_async_step_makes_no_more_calls(site):
    async def fussy(batch):
        note_call(batch)
        await asyncio.sleep(0.05)
        return [1 // (n - 3) for n in batch]

    with pytest.raises(ZeroDivisionError, match="step fussy, partition 0, rows 3 to 3"):
        map_batches(db.range(4000, 2), fussy, batch_size=1, concurrency=4).compute()
    wait_until(lambda: not calls_under_way())
    assert len(seen.served) < 200


def note_call(batch):
    seen.served += batch


def test_workers_limits_who_loads_a_step(site):
    for name in "gpu1", "gpu2":
        site.add(name, GPU)
    assert map_batches(bag(20), Model, init_args=(0.02,), workers=2).sum().compute() == 190
    assert seen.made == {"gpu0": 1, "gpu1": 1}


def test_chained_steps_divide_the_gpus_by_cost(site, monkeypatch):
    def without_stalls(steps, stage, report, input_bytes, usual=Steps._note_report):
        """These workers share one GIL, so a busy host would add to the first calls' times."""
        slept = 0.05 if stage is next(iter(steps._backpressure.stages), None) else 0.15
        usual(steps, stage, report._replace(seconds=min(report.seconds, slept)), input_bytes)

    monkeypatch.setattr(Steps, "_note_report", without_stalls)
    for name in "gpu1", "gpu2", "gpu3":
        site.add(name, GPU)
    light = map_batches(bag(400), Model, init_args=(0.05, "light"))
    job = site.client.compute(map_batches(light, Model, init_args=(0.15, "heavy")))
    wait_until(lambda: len(seen.by_worker["heavy"]) == 3 and seen.count("heavy") > 20)
    first, second = wait_until(lambda: (s := site.steps())[1]["workers"] == 3 and s)
    job.cancel()
    assert "on GPU (gpu0):" in first["text"] and "(gpu1, gpu2, gpu3)" in second["text"]
    assert (set(seen.by_worker["light"]), sum(seen.made.values())) == ({"gpu0"}, 4)


def test_a_write_submits_a_window_and_computes_what_is_shared_once(site, tmp_path):
    def most_tasks(part, offset):
        return part.assign(x=part.x + offset, known=scheduler_tasks())

    offset = dask.delayed(note)(1000, "shared")
    data = small_files(600, 1).map_partitions(most_tasks, offset, meta={"x": int, "known": int})
    report = write(map_batches(data, Model, meta=data), tmp_path)
    found = pd.read_parquet(tmp_path)
    assert list(found.x) == list(range(1000, 1600)) and found.known.max() < 100
    assert (seen.count("shared"), seen.count("step"), seen.made) == (1, 600, {"gpu0": 1})
    assert report.finished == 600 and len(list(tmp_path.glob("*.parquet"))) < 100
    assert recent(site)["name"] == f"write to {tmp_path}"


def scheduler_tasks():
    return max(len(each.tasks) for each in Scheduler._instances)
