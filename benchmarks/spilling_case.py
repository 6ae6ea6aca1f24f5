"""One spilling measurement, in a fresh process. spilling.py runs it under each interpreter."""

import json
import sys
import time

import numpy

case = json.loads(sys.argv[1])
MiB = 2**20
SIZE, COUNT = case["mebibytes"] * MiB, 24


def upload(host):
    if case["library"] == "cupy":
        import cupy

        return cupy.asarray(host)
    from numba import cuda

    return cuda.to_device(host)


def download(array):
    return array.get() if case["library"] == "cupy" else array.copy_to_host()


def make(seed):
    return upload(numpy.random.default_rng(seed).integers(0, 255, SIZE, dtype="u1"))


def touch(array, turn):
    return int(download(array[-1:])[0])


def read_in_turn(client):
    from distributed import wait

    arrays = []
    for seed in range(COUNT):
        arrays.append(client.submit(make, seed))
        wait(arrays[-1])
    started = time.perf_counter()
    turns = [[client.submit(touch, array, turn).result() for array in arrays] for turn in range(3)]
    assert turns[0] == turns[1] == turns[2]
    return {"speed": 3 * COUNT * SIZE / (time.perf_counter() - started) / 1e9}


def compute(client):
    """The simulator runs no kernels, so there each step does its arithmetic on the host."""
    import dask.array

    def step(block):
        return block * 2 + 1 if case["kernels"] else upload(download(block) * 2 + 1)

    def block_of(number):
        return numpy.random.default_rng(number).random(SIZE // 8)

    started = time.perf_counter()
    blocks = client.map(lambda number: upload(block_of(number)), range(12))
    stepped = client.map(step, blocks)
    parts = [
        dask.array.from_delayed(dask.delayed(download)(future), (SIZE // 8,), float)
        for future in (*blocks, *stepped)
    ]
    before, after = dask.array.concatenate(parts[:12]), dask.array.concatenate(parts[12:])
    result = (before * after).sum().compute()
    seconds = time.perf_counter() - started
    expected = sum((block * (block * 2 + 1)).sum() for block in map(block_of, range(12)))
    assert numpy.isclose(result, expected), (result, expected)
    return {"time": seconds}


def overlapped(client):
    """Each step is a kernel that takes as long as its array's copy, and makes another such."""
    import ctypes

    from distributed import wait

    def step(array, milliseconds):
        from numba import cuda

        result = cuda.device_array_like(array)
        assert not ctypes.CDLL("libcuda.so.1").gpusimKernel(milliseconds, None)
        cuda.synchronize()
        return result

    arrays = client.map(make, range(12))
    wait(arrays)
    started = time.perf_counter()
    for _ in range(3):
        arrays = client.map(step, arrays, milliseconds=case["kernel_ms"])
        wait(arrays)
    return {"time": time.perf_counter() - started}


def between_gpus(client):
    from distributed import wait

    source, target = client.nthreads()
    seconds = []
    for seed in range(6):
        wait(array := client.submit(make, seed, workers=[source]))
        started = time.perf_counter()
        found = client.submit(touch, array, seed, workers=[target]).result()
        seconds.append(time.perf_counter() - started)
        assert found == client.submit(touch, array, -1, workers=[source]).result()
    return {"speed": SIZE / numpy.median(seconds[1:]) / 1e9}


def bare_copies():
    """Pinned memory to the device and nothing else: what no store can beat."""
    from cuda.bindings import driver

    driver.cuInit(0)
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    hosts = [driver.cuMemHostAlloc(SIZE, 0)[1] for _ in range(4)]
    started = time.perf_counter()
    for number in range(3 * COUNT):
        device = driver.cuMemAlloc(SIZE)[1]
        assert not driver.cuMemcpyHtoD(device, hosts[number % 4], SIZE)[0]
        driver.cuMemFree(device)
    return {"speed": 3 * COUNT * SIZE / (time.perf_counter() - started) / 1e9}


def operations(count):
    """Microseconds per set, get and delete in a store whose values keep spilling."""
    import tempfile

    from dask_rig.store import Store
    from dask_rig.store.limits import Limits

    sys.path.insert(0, case["examples"])
    from custom_adapter import Memory, Vector

    from dask_rig.machine.cuda_driver import ensure_context

    ensure_context()
    memory = [Memory(512) for _ in range(500)]
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder, Limits(device=100 * 512))
        for key in range(count):
            store[key] = Vector(memory[key % 500])
            store.tiers.settle()
        started = time.perf_counter()
        for key in range(0, count, count // 2000):
            store[-key - 1] = Vector(memory[key % 500])
            assert store[key].size == 512
            del store[key]
            store.tiers.settle()
        return {"cost": (time.perf_counter() - started) / 2000 * 1e6}


def main():
    if case["tool"] == "bare":
        return bare_copies()
    if case["tool"] == "store":
        return operations(case["keys"])
    from distributed import Client

    module = __import__(case["tool"].replace("-", "_"))
    options = {"n_workers": 1, "device_memory_limit": 4 * SIZE, "dashboard_address": None}
    options.update(case.get("options", {}))
    works = {"read": read_in_turn, "compute": compute, "overlap": overlapped, "send": between_gpus}
    with module.LocalCUDACluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        return works[case["work"]](client)


if __name__ == "__main__":
    print(json.dumps(main()))
