"""Queued tasks go to workers early only while that is safe."""

import collections
import os
import time

import dask
import numpy
import pytest
from distributed import KilledWorker, SchedulerPlugin, get_worker, wait
from support.clusters import running
from support.processes import wait_until
from support.simulator import MiB

SHORT = 400


class Peaks(SchedulerPlugin):
    name = "peaks"

    def start(self, scheduler):
        self.workers, self.tasks, self.bytes = scheduler.workers, 0, 0

    def transition(self, *_, **__):
        self.tasks = max([self.tasks, *(len(each.processing) for each in self.workers.values())])
        self.bytes = max(self.bytes, sum(each.nbytes for each in self.workers.values()))


@pytest.fixture(scope="module")
def shared():
    with running(n_workers=2, gpus="none") as (cluster, client):
        yield cluster.scheduler, client


@pytest.fixture
def client(shared):
    scheduler, client = shared
    wait_until(lambda: not scheduler.tasks)
    client.register_plugin(Peaks())
    yield client
    client.unregister_scheduler_plugin(Peaks.name)


def peaks(client):
    return client.cluster.scheduler.plugins["peaks"]


def in_order(client, *functions):
    """Each number goes through the functions in turn, and lower numbers come first."""
    numbers = range(SHORT + 40)
    graph = {("step0", n): (functions[0], n) for n in numbers}
    for step, function in enumerate(functions[1:], 1):
        graph |= {(f"step{step}", n): (function, (f"step{step - 1}", n)) for n in numbers}
    keys = [(f"step{len(functions) - 1}", n) for n in numbers]
    with dask.annotate(priority=lambda key: -key[1]):
        layer = dask.highlevelgraph.HighLevelGraph.from_collections("steps", graph)
        return client.get(layer, keys, sync=False)


@pytest.mark.parametrize("first", [(), (abs,)], ids=["roots", "the roots' dependents"])
def test_large_results_after_small_ones_do_not_pile_up(client, first):
    def load(n):
        time.sleep(0.02 * (n >= SHORT))
        return numpy.ones(1 if n < SHORT else 16 * MiB, "u1")

    sizes = client.gather(in_order(client, *first, load, len))
    assert sizes == [1] * SHORT + [16 * MiB] * 40
    assert peaks(client).tasks > 20
    assert peaks(client).bytes < 10 * 16 * MiB


def test_long_tasks_after_short_ones_are_shared_and_run_once(client, tmp_path):
    def work(n):
        with open(tmp_path / "calls", "a") as file:
            file.write(f"{n}\n")
        time.sleep(0.1 * (n >= SHORT))
        return get_worker().name

    places = client.gather(in_order(client, work))
    assert peaks(client).tasks > 20
    assert max(collections.Counter(places[SHORT:]).values()) < 28
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == list(range(SHORT + 40))


def test_a_task_that_kills_its_worker_fails_no_task_that_was_sent_early(client):
    futures = in_order(client, lambda n: os._exit(1) if n == SHORT // 2 else n)
    wait(futures, timeout=90)
    failed = [future for future in futures if future.status != "finished"]
    assert isinstance(futures[SHORT // 2].exception(), KilledWorker)
    # Dask itself gives a worker of one thread two tasks.
    assert len(failed) <= 2


def test_a_saturation_that_the_user_set_is_kept():
    saturation = dask.config.set({"distributed.scheduler.worker-saturation": 3})
    with saturation, running(n_workers=1, gpus="none") as (_, client):
        client.register_plugin(Peaks())
        wait(client.map(abs, range(200)))
        assert peaks(client).tasks == 3
