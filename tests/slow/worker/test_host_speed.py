"""Freed memory that is kept for reuse, and shuffles that stay in memory."""

import ctypes
import multiprocessing
import os
import resource
import time
from pathlib import Path

import dask.array as da
import dask.config
import dask.dataframe as dd
import numpy
import pandas
import psutil
import pyarrow
import pytest
from distributed import get_worker
from support.clusters import events, on, on_each, running
from support.processes import wait_until
from support.simulator import MiB

from dask_rig import plan
from dask_rig.launch.spare_memory import spare_memory
from dask_rig.machine.description import machine_from
from dask_rig.process import heap


def resident():
    return psutil.Process().memory_info().rss


def left_by_a_temporary():
    before = resident()
    b"x" * (48 * MiB)  # Not in a Python function's frame, which Dask's profiler may hold.
    return resident() - before


@pytest.fixture(scope="module")
def client():
    own = [{}, {"env": {"MALLOC_ARENA_MAX": "2"}}, {"keep_freed_memory": False}]
    with running(workers=own, gpus="none", nthreads=1, memory_limit="800MiB") as (_, client):
        yield client


def test_freed_memory_is_reused_and_then_given_back(client):
    def faults():
        assert left_by_a_temporary() > 40 * MiB
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        bytearray(40 * MiB)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    worker = psutil.Process(on(client, "cpu0", lambda: psutil.Process().pid))
    at_rest = worker.memory_info().rss
    assert on(client, "cpu0", faults) < 1000
    wait_until(lambda: worker.memory_info().rss < at_rest + 20 * MiB)
    held = client.submit(numpy.ones, 64 * MiB, "u1", workers=["cpu0"])
    wait_until(lambda: worker.memory_info().rss > at_rest + 60 * MiB)
    time.sleep(1.5)  # So that it is freed in a worker that has gone idle.
    del held
    wait_until(lambda: worker.memory_info().rss < at_rest + 20 * MiB)


@pytest.mark.parametrize("name", ["cpu1", "cpu2"], ids=["the user's variable", "the switch"])
def test_what_turns_it_off(client, name):
    assert on(client, name, left_by_a_temporary) < 8 * MiB


def test_arrow_shares_the_freed_memory(client):
    pools = on_each(client, lambda: pyarrow.default_memory_pool().backend_name)
    assert [name for name in pools if pools[name] == "system"] == ["cpu0"]


def test_other_allocators_and_tunables_are_left_alone():
    assert heap.is_ours_to_tune({"MALLOC_TRIM_THRESHOLD_": "65536"})
    assert not heap.is_ours_to_tune({"MALLOC_TRIM_THRESHOLD_": "0"})
    assert not heap.is_ours_to_tune({"GLIBC_TUNABLES": "glibc.malloc.arena_max=4"})


@pytest.mark.parametrize("library", [ctypes.CDLL, ctypes.PyDLL], ids=["free", "holding the GIL"])
def test_a_task_that_fits_only_if_freed_memory_goes_back(client, library):
    def task():
        libc, size = library(None), 520 * MiB
        libc.malloc.restype = ctypes.c_void_p
        pieces = [numpy.ones(40 * MiB, "u1") for _ in range(7)]
        del pieces
        block = ctypes.c_void_p(libc.malloc(size))
        libc.memset(block, 1, size)
        libc.sleep(1)
        libc.free(block)

    on(client, "cpu0", task)
    assert not events(client, "worker-restarting")


def test_a_fork_does_not_hold_on_to_freed_memory(client):
    def task():
        pieces = [numpy.ones(40 * MiB, "u1") for _ in range(5)]
        before = resident()
        del pieces
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return before - psutil.Process(pool.apply(os.getpid)).memory_info().rss

    assert on(client, "cpu0", task) > 150 * MiB


def test_a_task_that_fits_only_with_fresh_pages_runs_on_a_later_attempt():
    def task():
        pieces = [numpy.ones(40 * MiB, "u1") for _ in range(6)]
        del pieces[:-1]
        untouched = [numpy.zeros(39 * MiB, "u1") for _ in range(5)]
        used = numpy.ones(380 * MiB, "u1")
        time.sleep(1.5)
        return len(untouched) + int(used[-1])

    with running(n_workers=2, memory_limit="640MiB") as (_, client):
        assert client.submit(task, workers=["cpu0"], allow_other_workers=True).result(60) == 6
        assert on(client, "cpu1", left_by_a_temporary) < 8 * MiB


def rechunked(mebibytes):
    rows = da.arange(mebibytes * 32, chunks=256)
    array = rows[:, None] + da.zeros(4096, chunks=-1, dtype=int)
    with dask.config.set({"array.chunk-size": "8MiB"}):  # Or Dask first joins the inputs.
        return array.rechunk((-1, 128), method="p2p")


def shuffled(mebibytes):
    def part(_):
        return pandas.DataFrame({"key": numpy.arange(2**19), "n": 1})

    return dd.from_map(part, range(mebibytes // 8)).shuffle("key", shuffle_method="p2p")


BUFFERS = {f"distributed.p2p.{kind}.buffer": "16MiB" for kind in ("comm", "storage")}


def test_shards_take_no_memory_from_a_task_that_holds_the_gil():
    def hungry(_):
        worker = get_worker()
        if vars(worker).pop("is_first", False):
            (run,) = worker.plugins["shuffle"].heartbeat().values()
            heap.trim()
            room = int(0.88 * worker.memory_manager.memory_limit) - resident()
            workspace = b"x" * (room + run["disk"]["total"])
            ctypes.PyDLL(None).usleep(1_200_000)
            del workspace
        return numpy.ones((1, 1))

    with running(n_workers=1, memory_limit="700MiB", config=BUFFERS) as (_, client):
        for blocks in (
            rechunked(96).map_blocks(hungry, chunks=(1, 1), meta=numpy.ones((0, 0))),
            shuffled(48).map_partitions(hungry, meta=numpy.ones((0, 0))),
        ):
            client.run(lambda dask_worker: setattr(dask_worker, "is_first", True))
            assert blocks.compute().all()
        assert not any(client.run(written_by_shuffles).values())
        assert not events(client, "worker-restarting")


def test_spare_memory_is_what_no_limit_covers():
    def spare(limit, count):
        machine = machine_from({"version": 1, "cpus": "0-7", "memory": "100GiB"})
        slots = plan(machine, n_workers=count, memory_limit=limit)
        return spare_memory(slots[0], slots, 100 * 2**30, dask.config.config) / 2**30

    assert spare("10GiB", 2) == 4
    assert spare("20GiB", 4) == 3
    assert spare("auto", 2) == spare(0, 2) == pytest.approx(1.25)


def test_borrowed_memory_goes_back_when_the_worker_grows_in_the_middle_of_the_reading():
    def grow(block):
        worker = get_worker()
        if vars(worker).pop("is_first", False):
            assert not written_by_shuffles(worker)
            heap.trim()
            room = 0.75 * worker.memory_manager.memory_limit - worker.monitor.get_process_memory()
            workspace = b"x" * int(room)
            wait_until(lambda: written_by_shuffles(worker))
            del workspace
        return block

    # Nothing is spare if a worker may grow without bound.
    config = {**BUFFERS, "distributed.worker.memory.terminate": 1e6}
    with running(n_workers=1, memory_limit="700MiB", config=config) as (_, client):
        client.run(lambda dask_worker: setattr(dask_worker, "is_first", True))
        blocks = rechunked(48).map_blocks(grow, meta=numpy.ones((0, 0), int))
        assert (numpy.arange(48 * 32) == blocks.compute().T).all()
        assert all(client.run(written_by_shuffles).values())


def written_by_shuffles(dask_worker):
    totals = dask_worker.digests_total.items()
    return sum(n for key, n in totals if key[0] == "p2p" and key[-2:] == ("disk-write", "count"))


def test_a_shuffle_stays_in_memory_until_its_budget_is_used():
    frame = pandas.DataFrame({"key": numpy.arange(5000) % 37, "n": range(5000)})
    with running(n_workers=1, memory_limit="600MiB", config=BUFFERS) as (_, client):
        assert (numpy.arange(512) == rechunked(16).compute().T).all()
        result = dd.from_pandas(frame, 4).shuffle("key", shuffle_method="p2p").compute()
        pandas.testing.assert_frame_equal(result.sort_index(), frame)
        assert not any(client.run(written_by_shuffles).values())

        count = 640 * 32
        assert rechunked(640).sum().compute() == 4096 * count * (count - 1) // 2
        assert all(client.run(written_by_shuffles).values())
        assert not events(client, "worker-restarting")
        folders = client.run(lambda dask_worker: dask_worker.local_directory).values()
        wait_until(lambda: not any(list(Path(folder).glob("shuffle-*")) for folder in folders))
