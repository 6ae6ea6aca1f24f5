"""`dask-rig stacks`, on ranks and steps that are stuck, with and without the GIL."""

import ctypes
import os
import re
import threading
import time

import dask.bag as db
import psutil
from support.clusters import running, workers
from support.gangs import introduce, introduced
from support.monitoring import invoke
from support.processes import wait_until

from dask_rig import gang, map_batches
from dask_rig.cli.stacks import main


def stacks(client, *flags):
    done = invoke(main, client.scheduler.address, *flags)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_a_scheduler_without_dask_rig_has_none(scheduler):
    assert stacks(scheduler) == "No rank or step is running.\n"


def test_ranks_and_steps_are_shown_and_not_disturbed(tmp_path):
    def upload():
        time.sleep(600)

    def train():
        threading.Thread(target=upload, name="saver", daemon=True).start()
        introduce()
        time.sleep(600)

    def stuck_step(name, library):
        def step(batch):
            (tmp_path / f"{name}-{os.getpid()}").touch()
            library(None).sleep(600)
            (tmp_path / "disturbed").touch()

        step.__name__ = step.__qualname__ = name
        return step

    with running(n_workers=4) as (_, client):
        handle = gang.submit(client, train, size=2, workers=["cpu0", "cpu1"])
        frozen = psutil.Process(introduced(handle)[1]["pid"])
        frozen.suspend()
        steps = [
            (stuck_step("waiting", ctypes.CDLL), 2, {}),
            (stuck_step("apart", ctypes.PyDLL), 1, {"timeout": 600}),
        ]
        futures = []
        for step, count, options in steps:
            futures += [
                client.compute(map_batches(db.range(count, count), step, on="cpu", **options))
            ]
            wait_until(lambda: len(list(tmp_path.glob(f"{step.__name__}-*"))) == count, 60)  # noqa: B023
        text = stacks(client, "--all-threads")
        assert re.search(
            r"Rank 0 of 2, on \S+:\n.*in train\n.*\n +Thread saver:\n.*in upload", text
        )
        assert re.search(rf"Rank 1 of 2, on \S+:\n.*its process \({frozen.pid}\) is stopped", text)
        assert re.search(r"Step waiting:\n  2 calls of 2; the longest is for .*\n.*in step\n", text)
        assert re.search(r"Step apart:\n  1 call of 1 for .*\n.*holds the GIL(?s:.*)in step", text)
        handle.cancel()

        busy = client.processing()
        (idle,) = (name for name, worker in workers(client).items() if not busy[worker["address"]])
        holder = client.submit(stuck_step("task", ctypes.PyDLL), [], workers=[idle])
        wait_until(lambda: list(tmp_path.glob("task-*")), 60)
        text = stacks(client)
        assert re.search(rf"Worker {idle}:\n.*holds the GIL.\n  A thread:\n.*in step", text)
        assert not (tmp_path / "disturbed").exists() and not holder.done()
