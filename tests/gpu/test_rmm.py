"""RMM, whose wheel cannot run on the simulator."""

import csv

import pytest
from distributed import wait
from support.clusters import on, running
from support.libraries import full, needs, total
from support.processes import wait_until
from support.simulator import GiB, MiB, allocate, checked

from dask_rig import DeviceMemoryError, here

pytestmark = [pytest.mark.gpu, pytest.mark.kernels, pytest.mark.rmm]
# Enough that a share of a large card fits the host.
SHARERS = 8


@pytest.fixture(autouse=True)
def rmm_is_installed():
    needs("rmm")


def free_memory():
    from cuda.bindings import driver

    reply = driver.cuMemGetInfo()
    checked(reply)
    return reply[1]


def leave_free(size):
    allocate(free_memory() - size)


def buffer(mebibytes):
    import rmm

    return rmm.DeviceBuffer(size=mebibytes * MiB)


def size_of_buffer(mebibytes):
    return buffer(mebibytes).size


def test_a_resource_that_is_set_later_still_makes_room():
    def change(how):
        import rmm

        if how == "reinitialize":
            rmm.reinitialize()
        elif how == "per device":
            rmm.mr.set_per_device_resource(0, rmm.mr.CudaMemoryResource())
        else:
            # As cudf.pandas does: only on a plain resource, and on top of it.
            current = rmm.mr.get_current_device_resource()
            assert isinstance(current, rmm.mr.CudaMemoryResource)
            rmm.mr.set_current_device_resource(rmm.mr.PoolMemoryResource(current, 400 * MiB))
            assert rmm.mr.get_current_device_resource().pool_size() == 400 * MiB

    with running(n_workers=1, pre_import="rmm") as (_, client):
        client.run(leave_free, 448 * MiB)
        for how in ("reinitialize", "per device", "pool"):
            on(client, "gpu0", change, how)
            held = client.map(buffer, [32] * 9, pure=False)
            wait(held)
            assert on(client, "gpu0", size_of_buffer, 300) == 300 * MiB
            del held
            wait_until(lambda: not client.who_has())


def test_torch_on_rmm_carries_on_when_the_card_is_full():
    needs("torch")
    options = {"n_workers": 1, "rmm_pool_size": 400 * MiB, "rmm_maximum_pool_size": 400 * MiB}
    options |= {"rmm_allocator_external_lib_list": "torch"}
    with running(preload="import torch; model = torch.ones(9).cuda()", **options) as (_, client):
        held = client.map(full, ["torch"] * 9, [32] * 9, range(9))
        wait(held)
        assert on(client, "gpu0", lambda: len(full("torch", 300))) == 300 * MiB
        sums = client.gather(client.map(total, ["torch"] * 9, held))
        assert sums == [32 * MiB * n for n in range(9)]


@pytest.mark.parametrize("options", [{}, {"rmm_async": True}], ids=["plain", "async"])
def test_a_sharer_is_capped_when_cupy_is_moved_to_rmm_as_cudf_does(options):
    needs("cupy")

    def through_rmm(share):
        import cupy
        from rmm.allocators.cupy import rmm_cupy_allocator

        cupy.cuda.set_allocator(rmm_cupy_allocator)
        return cupy.empty(int(here().gpus[0].memory // SHARERS * share), "u1")

    with running(gpus=[0], workers_per_gpu=SHARERS, **options) as (_, client):
        held = client.submit(through_rmm, 0.6, workers=["gpu0-0"])
        wait(held)
        assert on(client, "gpu0-0", lambda: len(through_rmm(0.8))) > 0
        with pytest.raises(DeviceMemoryError):
            on(client, "gpu0-0", through_rmm, 1.2)


def test_the_async_pool_gives_memory_back():
    def kept_after_using_half():
        from cuda.bindings import driver

        before = free_memory()
        size_of_buffer(before // 2 // MiB)
        checked(driver.cuCtxSynchronize())
        return before - free_memory() - here().gpus[0].memory // 16

    with running(n_workers=1, rmm_async=True) as (_, client):
        assert on(client, "gpu0", kept_after_using_half) < GiB // 4


def test_the_log_has_the_allocations(tmp_path):
    def logged():
        with open(tmp_path / "logs" / "rmm_log_gpu0.dev0.txt") as log:
            return [(row["Action"], int(row["Size"]) // MiB) for row in csv.DictReader(log)]

    with running(n_workers=1, rmm_log_directory=tmp_path / "logs") as (_, client):
        on(client, "gpu0", size_of_buffer, 3)
        assert logged() == [("allocate", 3), ("free", 3)]
        client.run(size_of_buffer, 4)
    assert logged()[2:] == [("allocate", 4), ("free", 4)]
