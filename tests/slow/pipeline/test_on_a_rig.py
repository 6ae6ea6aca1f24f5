"""Pipelines and resources on dask-rig's own clusters."""

import os
import re
import signal
import time

import dask.bag as db
import pytest
from support.clusters import events, running
from support.monitoring import fetch, status
from support.processes import wait_until
from support.simulator import MiB, allocate

from dask_rig import DeviceMemoryError, Options, RigWorker, extension, here, map_batches, monitor
from dask_rig.launch.draining_part import Draining
from dask_rig.pipeline import missing_resources


class Hungry:
    """Takes 64 MiB of the card for each row. It dies once, if the file exists."""

    def __init__(self, fuse):
        self.fuse, self.pid = fuse, os.getpid()

    def __call__(self, batch):
        from cuda.bindings import driver

        driver.cuMemFree(allocate(len(batch) * 64 * MiB))
        if batch[0][0] == 40 and self.fuse.exists():
            self.fuse.unlink()
            os.kill(self.pid, signal.SIGKILL)
        return [(*item, here().name, self.pid) for item in batch]


def missing(client):
    return [event["message"] for event in events(client, "resource-missing")]


@pytest.mark.sim("one", "--memory", "256MiB", "--context-memory", "32MiB")
def test_a_pipeline_outlives_a_full_card_and_a_killed_worker(tmp_path):
    (fuse := tmp_path / "fuse").touch()
    with running(cpu_workers=1) as (_, client):
        assert client.submit(here, resources={"CPU": 1}).result().name == "cpu0"
        mistyped = client.submit(abs, -1, resources={"gpu": 1})
        data = db.range(80, npartitions=10).map(lambda n: (n, here().name))
        with pytest.warns(RuntimeWarning, match="batch of 8 rows.*batch_size=2"):
            rows = map_batches(data, Hungry, init_args=(fuse,)).compute()
        assert [row[:3] for row in rows] == [(n, "cpu0", "gpu0") for n in range(80)]
        assert not fuse.exists() and len(events(client, "batch-halved")) == 1

        with pytest.raises(DeviceMemoryError, match="partition 0, rows 0 to 0"):
            map_batches(db.range(4, npartitions=1), lambda batch: allocate(512 * MiB)).compute()
        (said,) = wait_until(lambda: missing(client))
        assert "CPU=" in said and "write 'GPU' for 'gpu'" in said and not mistyped.done()


def test_a_pipeline_is_shown_and_goes_on_from_a_handover_store(scheduler, tmp_path):
    client, inner, calls = scheduler, scheduler.cluster.scheduler, tmp_path / "calls"
    client.run_on_scheduler(monitor.dask_setup)
    client.sync(extension.ensure_installed, client.scheduler, Draining)
    client.sync(client.scheduler.rig_allow_stores, folder=str(tmp_path))
    unlike = [{"resources": {"GPU": 1}}, {}]
    options = {"workers": unlike, "gpus": "none", "nthreads": 1, "host": "127.0.0.1"}

    def model(batch):
        time.sleep(0 if (tmp_path / "hurry").exists() else 0.4)
        with calls.open("a") as log:
            print(*batch, file=log)
        return batch

    with RigWorker(inner.address, name="first", dashboard=False, **options) as first:
        future = client.compute(map_batches(db.range(100, npartitions=100).map(abs), model))
        line = r"model on GPU: \d+ of 100 partitions, [\d.]+ rows/s.*the GPU is the bottleneck"
        wait_until(lambda: re.search(line, " ".join(status(inner.address).stdout.split())))
        wait_until(lambda: re.search(line, fetch(client.dashboard_link, "rig")))
        first.drain()
    wait_until(lambda: "no worker can run it" in fetch(client.dashboard_link, "rig"))
    (store,) = inner.workers.values()
    assert store.name.startswith("parked-") and store.has_what and not store.processing
    assert client.sync(client.scheduler.adaptive_target, target_duration=1000) == 1
    (tmp_path / "hurry").touch()
    with RigWorker(inner.address, name="second", dashboard=False, **options):
        assert future.result(60) == list(range(100))
    assert calls.read_text().split().count("0") == 1


@pytest.mark.filterwarnings("ignore:the step")
def test_only_what_scaling_cannot_bring_is_warned_of():
    unlike = [{"gpus": "none"}, {"gpus": "none", "resources": {"SSD": 1}}]
    with running(workers=unlike, nthreads=1) as (cluster, client):
        cluster.scale(0)
        wait_until(lambda: not cluster.scheduler.workers)
        data = db.range(2, npartitions=1)
        possible = client.compute(map_batches(data, list.copy, on={"SSD": 1}))
        impossible = client.compute(map_batches(data, sorted))
        wait_until(lambda: missing(client))
        time.sleep(1.1)
        (said,) = missing(client)
        assert said.startswith("the step sorted is waiting for GPU=1") and "SSD=1" in said
        impossible.cancel()
        cluster.adapt(interval="50ms")
        assert possible.result(90) == [0, 1]


def test_a_guess_stands_in_for_workers_that_have_yet_to_come(scheduler):
    scheduler.sync(
        extension.ensure_installed, scheduler.scheduler, missing_resources.MissingResources
    )
    options = Options(resources={"SSD": 1})
    scheduler.sync(
        missing_resources.announce_guess, scheduler.scheduler, options, may_have_gpus=False
    )
    needs = [{"SSD": 1, "CPU": 8}, {"GPU": 1}]
    with pytest.warns(RuntimeWarning, match="waiting for GPU=1.*offer CPU SSD=1") as warned:
        tasks = [scheduler.submit(abs, n, resources=need) for n, need in enumerate(needs)]
        wait_until(lambda: len(warned))
    assert len(missing(scheduler)) == 1 and not any(task.done() for task in tasks)
