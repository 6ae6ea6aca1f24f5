"""The store with each library, on an NVIDIA GPU. tests/cuda has more, on a small simulated one."""

import sys
from pathlib import Path

import numpy
import pytest
from distributed import get_worker, wait
from support.clusters import on, running, workers
from support.libraries import full, needs
from support.processes import wait_until
from support.simulator import GiB, allocate
from support.stores import ask

from dask_rig import DeviceMemoryError, here

pytestmark = pytest.mark.gpu
# Enough that a share of a large card soon spills, and fits the host.
SHARERS = 8
SPILL_EVERYTHING = {"device_memory_limit": "1KiB", "gpus": [0], "workers_per_gpu": 2}


def is_spilled(store, key):
    return store.tier_of(key) != "device"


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


def jax_values():
    import jax.numpy

    base = jax.numpy.arange(10**6, dtype="float32").reshape(1000, 1000)
    return [base, base.T.astype("bfloat16"), {"weak": jax.numpy.full(9, 1.0)}]


def cudf_values():
    import cudf

    frame = cudf.DataFrame({"a": range(10**5), "b": ["x", None] * 50_000})
    return [frame, frame.iloc[10:20], frame.a, frame.set_index(["a", "b"], drop=False)]


def summary(value):
    """Type, device, and content, in host handshake."""
    if isinstance(value, list | dict):
        return [summary(item) for item in (value.values() if isinstance(value, dict) else value)]
    kind = type(value).__name__
    if hasattr(value, "weight"):
        return kind, summary([value.weight, value.weight.grad])
    if hasattr(value, "requires_grad"):
        return kind, value.is_cuda, str(value.dtype), value.requires_grad, value.tolist()
    if hasattr(value, "to_arrow"):
        return kind, list(value.index.names), value.to_pandas().to_json(orient="split")
    if hasattr(value, "weak_type"):
        where = {device.platform for device in value.devices()}
        return kind, where, value.weak_type, str(value.dtype), hash(numpy.asarray(value).tobytes())
    if kind == "ndarray":
        import cupy

        cupy.cuda.Device().synchronize()
    host = value.get() if kind == "ndarray" else value.copy_to_host()
    return kind, host.shape, str(host.dtype), hash(host.tobytes())


@pytest.mark.parametrize(
    "library",
    [
        "numba",
        pytest.param("rmm", marks=pytest.mark.rmm),
        *(pytest.param(n, marks=pytest.mark.kernels) for n in ("cupy", "torch", "jax", "cudf")),
    ],
)
def test_values_spill_travel_and_come_back_equal(library, monkeypatch):
    needs(library)
    # This process takes a value in too, and later tests need the card.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    make = globals()[f"{library}_values"]
    with running(**SPILL_EVERYTHING) as (_, client):
        first, second = workers(client)
        expected = on(client, first, lambda: summary(make()))
        value = client.submit(make, workers=[first])
        wait_until(lambda: value.done() and ask(client, first, is_spilled, value.key))
        assert on(client, first, summary, value) == on(client, second, summary, value) == expected
        moved = on(client, first, lambda: get_worker().data.cumulative_metrics)
        assert moved["host-to-device", "count"] >= 1
        scattered = client.scatter([value.result()], workers=[second], hash=False)[0]
        assert on(client, second, summary, scattered) == expected


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_sharers_cap_holds_and_results_make_way(library):
    needs(library)

    def make(share):
        size = int(here().gpus[0].memory // SHARERS * share)
        module = __import__(library)
        place = {"device": "cuda"} if library == "torch" else {}
        return module.empty(size, dtype=module.uint8, **place)

    options = {"gpus": [0], "workers_per_gpu": SHARERS, "retry_on_oom": library == "torch"}
    with running(**options) as (_, client):
        name = next(iter(workers(client)))
        held = client.submit(make, 0.6, workers=[name])
        wait(held)
        assert on(client, name, lambda: len(make(0.7))) > 0
        with pytest.raises(DeviceMemoryError):
            on(client, name, make, 1.2)


@pytest.mark.kernels
def test_jit_unspill_works_with_cupy_and_torch():
    needs("cupy", "torch")

    def add_up(arrays):
        import cupy
        import torch

        ones, tensors = arrays["cupy"], arrays["torch"]
        products = cupy.dot(ones[0], ones[1]) + cupy.matmul(ones[1], ones[2])
        return float(products + cupy.concatenate(ones).sum()), float(torch.cat(tensors).sum())

    def make():
        import cupy
        import torch

        tensors = [torch.ones(9, device="cuda") for _ in range(2)]
        return {"cupy": [cupy.ones(1000) for _ in range(3)], "torch": tensors}

    with running(n_workers=1, jit_unspill=True, device_memory_limit="1KiB") as (_, client):
        assert client.submit(add_up, client.submit(make)).result() == (5000, 18)


@pytest.mark.rmm
def test_an_rmm_pool_serves_cupy():
    needs("rmm", "cupy")

    def allocated():
        import cupy
        import rmm

        array = cupy.empty(2**20, "u1")
        return (
            rmm.mr.get_current_device_resource().upstream_mr.get_allocated_bytes() >= array.nbytes
        )

    options = {"rmm_pool_size": GiB, "rmm_track_allocations": True}
    with running(n_workers=1, rmm_allocator_external_lib_list="cupy", **options) as (_, client):
        assert client.submit(allocated).result()


def test_torch_results_of_mixed_sizes_fill_what_is_left_of_the_card():
    """With default options, so that the driver's own rounding and context count."""
    needs("torch")

    def leave_a_gibibyte():
        import torch

        allocate(torch.cuda.mem_get_info()[0] - GiB)

    with running(n_workers=1, pre_import="torch") as (_, client):
        client.run(leave_a_gibibyte)
        sizes = [0.5, 6.9, 6.9, 10.1, 45, 80] * 14
        tensors = [client.submit(full, "torch", size, n) for n, size in enumerate(sizes)]
        wait(tensors)
        assert client.gather(client.map(lambda t: int(t[-1:].cpu()), tensors)) == [*range(84)]


@pytest.mark.kernels
@pytest.mark.parametrize("library", ["torch", "cupy", "cupy-rmm"])
def test_the_main_job_with_kernels(commands, library):
    needs(*library.split("-"))
    example = Path(__file__).parents[2] / "examples" / "larger_than_the_card.py"
    job = commands.start(sys.executable, example, library, "--card", "1GiB")
    assert job.wait(170) == 0 and "with kernels" in job.output, job.output


@pytest.mark.kernels
def test_doctor_tries_each_library():
    from dask_rig.doctor import examine

    tried = [found for found in examine({"gpus": [0]}, timeout=150) if found.check == "library"]
    assert tried and {found.level for found in tried} == {"ok"}, tried
