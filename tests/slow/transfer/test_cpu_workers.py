"""A device value that has been on a CPU worker is a device value again on a GPU worker."""

import numpy
import pytest
from distributed import wait
from support.clusters import on, running, workers
from support.libraries import full, total
from support.monitoring import vector
from support.processes import wait_until
from support.simulator import MiB, simulated, use_first_gpu

from dask_rig import NoGpuError


def make(byte):
    return {"arrays": [full("numba", 2, byte)], "host": numpy.arange(3)}


def kind_and_sum(value):
    array = value["arrays"][0]
    on_host = array if type(array) is numpy.ndarray else array.copy_to_host()
    return type(array).__name__, int(on_host.sum()) // (2 * MiB), value["host"].tolist()


def update(value):
    value["arrays"][0][:] = 7
    value["host"] = numpy.array([9])


def to_disk(dask_worker):
    while dask_worker.data.fast:
        dask_worker.data.evict()


@pytest.mark.sim("one")
@pytest.mark.parametrize("jit_unspill", [False, True])
def test_by_every_way_there(jit_unspill):
    with running(cpu_workers=1, jit_unspill=jit_unspill, device_memory_limit="4MiB") as (
        cluster,
        client,
    ):
        use_first_gpu()
        client.amm.stop()
        gpu, cpu = (workers(client)[name]["address"] for name in ("gpu0", "cpu0"))
        read, replicated, drained = client.map(make, [1, 2, 3], workers=["gpu0"])
        assert on(client, "cpu0", kind_and_sum, read) == ("ndarray", 1, [0, 1, 2])
        client.replicate(replicated, n=2)
        [scattered] = client.scatter([make(4)], workers=["cpu0"], hash=False)
        [direct] = client.scatter([make(5)], workers=["cpu0"], hash=False, direct=True)
        wait(drained)
        client.retire_workers([gpu])
        wait_until(lambda: "gpu0" not in cluster.workers)
        values = [read, replicated, drained, scattered, direct]
        assert client.nbytes(summary=False)[direct.key] == pytest.approx(2 * MiB, abs=9999)
        on(client, "cpu0", lambda value: value.update(note="kept"), drained)
        client.run(to_disk, workers=[cpu])
        cluster.scale(2)
        client.wait_for_workers(2, timeout=60)
        for byte, value in enumerate(values, 1):
            assert on(client, "cpu0", kind_and_sum, value) == ("ndarray", byte, [0, 1, 2])
            assert on(client, "gpu0", kind_and_sum, value) == ("DeviceNDArray", byte, [0, 1, 2])
        assert on(client, "gpu0", lambda value: value["note"], drained) == "kept"


class NeedsItsGpu:
    def __init__(self):
        self.array = full("numba", 1)

    def __setstate__(self, state):
        self.array = state["array"]
        self.pointer = self.array.gpu_data


@pytest.mark.sim("two")
def test_what_a_cpu_worker_makes_or_cannot_use():
    class Summer:
        def total(self, array):
            return type(array), int(array.sum())

    with running(cpu_workers=1) as (cluster, client):
        client.amm.stop()
        use_first_gpu()
        array = client.submit(full, "numba", 1, workers=["gpu0"])
        made_there = client.submit(lambda x: x, array, workers=["cpu0"])
        assert on(client, "gpu1", type, made_there) is numpy.ndarray
        actor = client.submit(Summer, actor=True, workers=["cpu0"]).result()
        assert actor.total(full("numba", 1)).result() == (numpy.ndarray, MiB)

        for is_spilled in (False, True):
            state = client.submit(make, 1, workers=["gpu0"], pure=False)
            on(client, "cpu0", update, state)
            addresses = [workers(client)[name]["address"] for name in ("gpu0", "cpu0")]
            cluster.sync(cluster.scheduler.delete_worker_data, addresses[0], [state.key], "test")
            if is_spilled:
                client.run(to_disk, workers=addresses[1:])
            assert on(client, "gpu1", kind_and_sum, state) == ("DeviceNDArray", 7, [9])

        fussy = client.submit(NeedsItsGpu, workers=["gpu0"])
        with pytest.raises(NoGpuError, match="keep its tasks on GPU workers"):
            on(client, "cpu0", lambda value: value.array, fussy)
        client.retire_workers([cluster.workers["gpu0"].worker_address])
        assert on(client, "gpu1", lambda value: total("numba", value.array), fussy) == MiB


def test_a_client_with_no_gpu_gets_a_host_value_or_a_clear_error(commands, scheduler):
    env = simulated(commands.folder, "one")
    commands.worker(scheduler.scheduler.address, env=env).wait_for("all workers have joined")
    array = scheduler.submit(full, "numba", 1, 2).result()
    assert type(array) is numpy.ndarray and array.sum() == 2 * MiB
    with pytest.raises(NoGpuError, match="convert it to a host value"):
        scheduler.submit(vector, 1).result()
    assert scheduler.submit(abs, -1).result() == 1
