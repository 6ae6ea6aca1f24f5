"""Device values from GPU to GPU, on the simulated driver."""

import os
import signal

import numpy
import pytest
from distributed import wait
from support.clusters import on, running, wait_replaced, workers
from support.simulator import MiB
from support.stores import ask, moves

from dask_rig.transfer import cuda_ipc, traffic

PATTERN = numpy.arange(3 * MiB, dtype="u4")


LINKED = {"count": 3, "memory": "256MiB", "nvlinks": 2}


def made(offset):
    from numba import cuda

    whole = cuda.to_device(PATTERN + offset)
    return {"whole": whole, "view": whole[5:9], "other": cuda.to_device(PATTERN[:7]), "text": "a"}


def check(value, offset):
    assert (value["whole"].copy_to_host() == PATTERN + offset).all()
    assert (value["other"].copy_to_host() == PATTERN[:7]).all() and value["text"] == "a"
    start, inner = (value[name].gpu_data.device_pointer_value for name in ("whole", "view"))
    assert inner - start == 20
    return traffic.received["cuda_ipc"]


def send(client, source, target, offset):
    """How much has come by IPC, and whether the source copied anything to its host."""
    value = client.submit(made, offset, workers=[source], pure=False)
    by_ipc = on(client, target, check, value, offset)
    return by_ipc // MiB, bool(ask(client, source, moves, "device-to-host"))


@pytest.mark.sim({"gpus": [LINKED]})
def test_a_value_larger_than_the_buffer_never_touches_the_host():
    def kill_midway(pid):
        copy = cuda_ipc.copy_on_device

        def after_one_batch(moves):
            cuda_ipc.copy_on_device = copy
            os.kill(pid, signal.SIGKILL)
            copy(moves)

        cuda_ipc.copy_on_device = after_one_batch

    own = [{"gpus": "0"}, {"gpus": "1"}, {"gpus": "2", "visibility": "own"}]
    with running(workers=own, visibility="all") as (_, client):
        assert send(client, "gpu0", "gpu1", 1) == send(client, "gpu1", "gpu0", 2) == (12, False)

        address = workers(client)["gpu0"]["address"]
        wait(value := client.submit(made, 3, workers=["gpu0"], allow_other_workers=True))
        on(client, "gpu1", kill_midway, on(client, "gpu0", os.getpid))
        on(client, "gpu1", check, value, 3)
        wait_replaced(client, "gpu0", address)

        assert send(client, "gpu1", "gpu2", 4) == (0, True)


@pytest.mark.sim({"gpus": [LINKED, {"memory": "256MiB"}]})
def test_the_host_takes_over_where_it_does_not_work():
    with running(visibility="all") as (_, client):
        addresses = {name: info["address"] for name, info in workers(client).items()}
        for name, fault in [("gpu1", "loses_writes"), ("gpu2", "unsupported")]:
            client.run(os.putenv, "GPUSIM_IPC", fault, workers=[addresses[name]])
        for source, target in [("gpu1", "gpu0"), ("gpu0", "gpu2"), ("gpu3", "gpu0")]:
            assert send(client, source, target, 1) == send(client, source, target, 2) == (0, True)
            agreed = client.run(lambda dask_worker: dict(dask_worker._rig_transfers.agreed))
            assert agreed[addresses[target]][addresses[source]] == []
