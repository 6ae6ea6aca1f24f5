"""The store with the libraries that cannot run on the simulator."""

import numpy
import pytest
from distributed import get_worker, wait
from support.clusters import on, running, workers
from support.simulator import GiB

from dask_rig import DeviceMemoryError, here

pytestmark = pytest.mark.gpu
SPILL_EVERYTHING = {"device_memory_limit": "1KiB", "gpus": [0], "workers_per_gpu": 2}


def cupy_values():
    import cupy

    base = cupy.arange(3_000_000, dtype="f4").reshape(1000, 3000)
    with cupy.cuda.Stream(non_blocking=True):
        late = cupy.zeros(10**7)
        for _ in range(200):
            late += 1
    return [base, base.T, base[:, 3], base[::-1], base[:0], {"late": late}]


def torch_values():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(512, 512, device="cuda")
    model(torch.ones(2, 512, device="cuda")).sum().backward()
    base = torch.arange(10_000.0, device="cuda")
    return [base.bfloat16(), base[::7], base.clone().requires_grad_(), {"model": model}]


def numba_values():
    from numba import cuda

    return [cuda.to_device(numpy.arange(10**6))]


def rmm_values():
    import rmm

    return [rmm.DeviceBuffer.to_device(bytes(range(256)) * 4096)]


def cudf_values():
    import cudf

    frame = cudf.DataFrame({"a": range(10**5), "b": ["x", None] * 50_000})
    return [frame, frame.iloc[10:20], frame.a]


def summary(value):
    """Type, device, and content, in host terms."""
    if isinstance(value, list | dict):
        return [summary(item) for item in (value.values() if isinstance(value, dict) else value)]
    kind = type(value).__name__
    if hasattr(value, "weight"):
        return kind, summary([value.weight, value.weight.grad])
    if hasattr(value, "requires_grad"):
        return kind, value.is_cuda, str(value.dtype), value.requires_grad, value.tolist()
    if hasattr(value, "to_arrow"):
        return kind, value.to_pandas().to_json()
    if kind == "ndarray":
        import cupy

        cupy.cuda.Device().synchronize()
    host = value.get() if kind == "ndarray" else value.copy_to_host()
    return kind, host.shape, str(host.dtype), hash(host.tobytes())


@pytest.mark.parametrize("library", ["cupy", "torch", "numba", "rmm", "cudf"])
def test_values_spill_travel_and_come_back_equal(library):
    pytest.importorskip("numba.cuda" if library == "numba" else library)
    make = globals()[f"{library}_values"]
    with running(**SPILL_EVERYTHING) as (_, client):
        first, second = workers(client)
        expected = on(client, first, lambda: summary(make()))
        value = client.submit(make, workers=[first])
        wait(value)
        assert on(client, first, summary, value) == on(client, second, summary, value) == expected
        moved = on(client, first, lambda: get_worker().data.cumulative_metrics)
        assert moved["device-to-host", "count"] == 1
        scattered = client.scatter([value.result()], workers=[second], hash=False)[0]
        assert on(client, second, summary, scattered) == expected


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_sharers_cap_holds_and_results_make_way(library):
    pytest.importorskip(library)

    def make(share):
        size = int(here().gpus[0].memory // 16 * share)
        module = __import__(library)
        place = {"device": "cuda"} if library == "torch" else {}
        return module.zeros(size, dtype=module.uint8, **place)

    options = {"gpus": [0], "workers_per_gpu": 16, "retry_on_oom": library == "torch"}
    with running(memory_limit=0, **options) as (_, client):
        name = next(iter(workers(client)))
        held = client.submit(make, 0.6, workers=[name])
        wait(held)
        assert on(client, name, lambda: len(make(0.7))) > 0
        with pytest.raises(DeviceMemoryError):
            on(client, name, make, 1.2)


def test_jit_handles_work_with_cupy():
    pytest.importorskip("cupy")

    def add_up(arrays):
        import cupy

        return float(sum(cupy.sum(array) + (2 * array).max() for array in arrays))

    with running(n_workers=1, jit_unspill=True, device_memory_limit="1KiB") as (_, client):
        arrays = client.submit(lambda: [__import__("cupy").ones(1000) for _ in range(3)])
        assert client.submit(add_up, arrays).result() == 3006


def test_an_rmm_pool_serves_cupy():
    pytest.importorskip("rmm")
    pytest.importorskip("cupy")

    def allocated():
        import cupy
        import rmm

        array = cupy.ones(2**20, "u1")
        return (
            rmm.mr.get_current_device_resource().upstream_mr.get_allocated_bytes() >= array.nbytes
        )

    options = {"rmm_pool_size": GiB, "rmm_track_allocations": True}
    with running(n_workers=1, rmm_allocator_external_lib_list="cupy", **options) as (_, client):
        assert client.submit(allocated).result()
