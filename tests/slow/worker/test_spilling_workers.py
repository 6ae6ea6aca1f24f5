"""The store in real workers, on the simulated driver."""

import errno
import functools
import gc
import os
import shutil
import time
import urllib.request
import weakref

import dask.config
import numpy
import pytest
from custom_adapter import Vector
from distributed import Future, Worker, get_worker, wait
from support.clusters import events, on, running, workers
from support.processes import wait_until
from support.shared_machine import machine_fixture
from support.simulator import MiB, current_uuid, use_first_gpu, used_memory
from support.stores import ask, spill_to_disk

from dask_rig import DeviceMemoryError, NoGpuError, RigError, here

pytestmark = pytest.mark.shared_sim("two", "--memory", "512MiB")


@machine_fixture
def shared_client():
    use_first_gpu()  # So the tests that measure a card use the other.
    with running(cpu_workers=1) as (_, client):
        client.amm.stop()  # It would drop a sender's copy.
        yield client


@pytest.fixture
def client(shared_client):
    yield shared_client
    if shared_client is not None:
        empty(shared_client, "gpu1")


def empty(client, name):
    """A failed test's traceback, or an expected error's, would keep its futures."""
    client.cancel([Future(key, client) for key in client.who_has()])
    wait_until(lambda: not ask(client, name, len))
    ask(client, name, lambda store: store.tiers.spill_from_device())  # For the libraries' caches.


def card(machine="one", size="512MiB"):
    return pytest.mark.sim(machine, "--memory", size)


def ones(mebibytes, byte=1):
    from numba import cuda

    array = cuda.device_array(mebibytes * MiB, "u1")
    array.gpu_data.memset(byte)
    return array


def vector(mebibytes, byte=1):
    return Vector.full(mebibytes * MiB, byte)


def total(array):
    return int((array.to_numpy() if isinstance(array, Vector) else array.copy_to_host()).sum())


def tier(client, name, future):
    return ask(client, name, lambda store, key: store.tier_of(key), future.key)


def moves(client, name, activity):
    return ask(client, name, lambda store: store.cumulative_metrics.get((activity, "count"), 0))


@card(size="256MiB")
def test_work_larger_than_the_card_and_what_dask_is_told():
    class Own(Worker):
        flavour = "mint"

    options = {"device_memory_limit": "64MiB", "memory_limit": "1GiB", "worker_class": Own}
    settings = {"target": 0.125, "spill-compression": False}
    with (
        dask.config.set({f"distributed.worker.memory.{k}": v for k, v in settings.items()}),
        running(log_spilling=True, **options) as (_, client),
    ):
        assert on(client, "gpu0", lambda: get_worker().flavour) == "mint"
        arrays = [client.submit(vector, 16, n) for n in range(36)]
        wait(arrays)
        assert client.gather(client.map(total, arrays)) == [16 * MiB * n for n in range(36)]
        assert client.nbytes(summary=False)[arrays[0].key] == pytest.approx(16 * MiB, abs=999)

        wait_until(lambda: ask(client, "gpu0", len) == len(arrays))  # The sums have been released.

        def is_reported():
            info = workers(client)["gpu0"]
            usage, memory = info["metrics"]["rig"], client.cluster.scheduler.memory
            settled = usage == ask(client, "gpu0", lambda store: store.usage())
            return settled and memory.spilled > 350 * MiB and memory.managed < 129 * MiB and usage

        usage = wait_until(is_reported)
        assert 0 < usage["device"] <= 64 * MiB and used_memory() <= 128 * MiB
        port = workers(client)["gpu0"]["services"]["dashboard"]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        page = opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30).read().decode()
        figures = dict(line.rsplit(" ", 1) for line in page.splitlines() if line[0] != "#")
        assert float(figures['dask_worker_memory_bytes{type="spilled"}']) == usage["disk"]
        assert float(figures['dask_worker_memory_bytes{type="managed"}']) == usage["host"]
        assert (
            float(figures['dask_worker_spill_bytes_total{activity="device-to-host"}']) > 500 * MiB
        )
        (log,) = client.get_worker_logs().values()
        assert any(f"device-to-host: {arrays[0].key}" in line for _, line in log)


def test_only_the_oversized_task_fails(client):
    def oversized():
        first = ones(300)
        return first, ones(300)

    submit = functools.partial(client.submit, workers=["gpu1"])
    held = submit(ones, 100)
    wait(held)
    failed = submit(oversized)
    with pytest.raises(DeviceMemoryError, match=r"results held 100.00 MiB.*retry_on_oom=True"):
        failed.result()
    assert "CUDA_ERROR_OUT_OF_MEMORY" in str(failed.exception())
    assert used_memory(1) == 64 * MiB
    assert submit(total, submit(ones, 300)).result() == 300 * MiB

    def fails_holding_an_array():
        array = vector(400)
        raise KeyError(array.size)

    failed = submit(fails_holding_an_array)
    assert isinstance(failed.exception(), KeyError)
    assert submit(total, submit(vector, 400)).result() == 400 * MiB


@card()
def test_held_results_make_way_for_a_big_task():
    """The first library's allocator has a hook, and the second's task is run again."""
    with running(retry_on_oom=True) as (_, client):
        for make, attempts in [(vector, 1), (ones, 2)]:
            check_that_results_make_way(client, make, attempts)
            empty(client, "gpu0")


def check_that_results_make_way(client, make, attempts):
    def big():
        counts = vars(get_worker()).setdefault("attempts", [])
        counts.append(make.__name__)
        return total(make(300)), counts.count(make.__name__)

    held = [client.submit(make, 32, n) for n in range(10)]
    wait(held)
    assert used_memory() == (64 + 320) * MiB
    assert client.submit(big).result() == (300 * MiB, attempts)
    assert client.gather(client.map(total, held)) == [32 * MiB * n for n in range(10)]
    with pytest.raises(DeviceMemoryError, match="retry_on_oom"):
        client.submit(make, 600).result()
    more = [client.submit(make, 100, n) for n in range(2)]
    with pytest.raises(DeviceMemoryError, match=r"inputs do not fit.*jit_unspill"):
        client.submit(len, [*held, *more]).result(timeout=60)


def test_values_travel_to_other_gpus_and_to_processes_without_one(client):
    def describe(value):
        array = value["arrays"][0]
        return type(array).__name__, total(array), current_uuid() == here().gpus[0].uuid[4:]

    loads, told = moves(client, "gpu0", "host-to-device"), client.get_events("dask-rig")
    for step in ("device", "host", "disk"):
        nested = client.submit(lambda: {"arrays": [ones(9, 3)]}, workers=["gpu0"], pure=False)
        wait(nested)
        if step != "device":
            leave = spill_to_disk if step == "disk" else lambda s: s.tiers.spill_from_device()
            ask(client, "gpu0", leave)
        assert on(client, "gpu1", describe, nested) == ("DeviceNDArray", 27 * MiB, True)
        assert tier(client, "gpu0", nested) == step
    assert moves(client, "gpu0", "host-to-device") == loads
    on_cpu = on(client, "cpu0", lambda value: (type(a := value["arrays"][0]), a.sum()), nested)
    assert on_cpu == (numpy.ndarray, 27 * MiB)

    # This library has no host stand-in.
    own = client.submit(vector, 1, workers=["gpu0"])
    with pytest.raises(NoGpuError, match="has no GPU"):
        on(client, "cpu0", lambda value: value.to_numpy(), own)
    assert on(client, "gpu1", total, client.submit(lambda x: x, own, workers=["cpu0"])) == MiB

    assert total(own.result()) == MiB
    scattered = client.scatter(vector(2, 5), workers=["gpu1"], hash=False)
    assert on(client, "gpu1", total, scattered) == 10 * MiB
    assert client.nbytes(summary=False)[scattered.key] >= 2 * MiB
    assert client.get_events("dask-rig") == told


def test_a_load_that_fails_is_recomputed_or_an_error(client):
    arrays = [client.submit(vector, 1, n, workers=["gpu0"]) for n in (1, 2, 3)]
    wait(arrays)
    scattered = client.scatter(vector(1), workers=["gpu0"], hash=False)
    ask(client, "gpu0", spill_to_disk)
    shutil.rmtree(os.path.join(workers(client)["gpu0"]["local_directory"], "storage"))
    assert on(client, "gpu0", total, arrays[0]) == MiB
    assert on(client, "gpu1", total, arrays[1]) == 2 * MiB
    assert total(arrays[2].result(timeout=60)) == 3 * MiB
    for name in ("gpu1", "gpu0"):
        with pytest.raises(RigError, match="it is lost"):
            on(client, name, lambda _: None, scattered)
    with pytest.raises(RigError, match="it is lost"):
        scattered.result(timeout=30)
    wait_until(lambda: len(events(client, "result-lost")) == 4)


def test_a_passing_shortage_only_delays_a_transfer(client):
    def short_of_descriptors(store):
        read, refusals = store.tiers.disk.read, iter(range(3))

        def unreliable(file):
            if next(refusals, None) is not None:
                raise OSError(errno.EMFILE, "Too many open files")
            return read(file)

        store.tiers.disk.read = unreliable

    scattered = client.scatter(numpy.ones(9), workers=["gpu0"])
    ask(client, "gpu0", spill_to_disk)
    ask(client, "gpu0", short_of_descriptors)
    assert on(client, "gpu1", numpy.sum, scattered) == 9


class SlowToMove:
    """Each move to or from disk takes 3 s."""

    def __reduce__(self):
        time.sleep(3)
        return self.rebuild, ()

    @classmethod
    def rebuild(cls):
        time.sleep(3)
        return cls()

    def __sizeof__(self):
        return 2**30


@card()
def test_heartbeats_flow_while_values_move():
    with running(memory_limit="1.2GiB") as (cluster, client):
        (state,) = cluster.scheduler.workers.values()
        slow, beats = client.submit(SlowToMove), set()

        def listen_until(condition):
            beats.clear()
            wait_until(lambda: beats.add(state.last_seen) or condition())
            assert len(beats) >= 4

        listen_until(lambda: slow.done() and tier(client, "gpu0", slow) == "disk")
        used = client.submit(lambda value: type(value).__name__, slow)
        listen_until(used.done)
        assert used.result() == "SlowToMove"


@card()
def test_memory_that_dask_cannot_size_is_spilled_under_pressure():
    class Opaque:
        def __init__(self):
            self.data = os.urandom(50 * MiB)

    with running(memory_limit="500MiB") as (_, client):
        held = []
        for _ in range(12):
            held.append(client.submit(Opaque, pure=False))
            wait(held, timeout=60)
        assert tier(client, "gpu0", held[0]) == "disk" and not client.get_events("dask-rig")


@card("two")
def test_jit_unspill_sums_a_list_larger_than_the_card_and_passes_its_files():
    with dask.config.set({"jit-unspill": True}), running(shared_filesystem=True) as (_, client):
        check_that_files_are_passed(client)
        arrays = [client.submit(ones, 50, n, workers=["gpu0"]) for n in range(12)]
        as_list = client.submit(list, arrays, workers=["gpu0"])
        wait(as_list)
        del arrays
        before = moves(client, "gpu0", "host-to-device")
        assert on(client, "gpu0", lambda arrays: total(arrays[1]), as_list) == 50 * MiB
        assert moves(client, "gpu0", "host-to-device") <= before + 1
        for name in ("gpu0", "gpu1"):
            assert on(client, name, lambda arrays: sum(map(total, arrays)), as_list) == 3300 * MiB


def check_that_files_are_passed(client):
    """The smaller list is a plain one, and the larger is lazy."""

    def sent():
        return sum(entry["total"] for entry in get_worker().transfer_outgoing_log)

    sizes = [(4, 1), (120, 2)]
    on_disk = [client.submit(lambda n: [vector(*n)], size, workers=["gpu0"]) for size in sizes]
    wait(on_disk)
    ask(client, "gpu0", spill_to_disk)
    live = client.submit(vector, 1, workers=["gpu0"])
    together = on(client, "gpu1", lambda a, b, c: sum(map(total, [*a, *b, c])), *on_disk, live)
    assert together == 245 * MiB
    assert MiB <= on(client, "gpu0", sent) < 2 * MiB


def test_a_released_result_frees_its_memory_without_a_collection(client):
    def watched():
        gc.disable()
        value = vector(8)
        get_worker().watched = weakref.ref(value)
        return [value]

    submit = functools.partial(client.submit, workers=["gpu1"])
    future = submit(watched)
    wait(future)
    ask(client, "gpu1", lambda store: store.tiers.evict_from_device())
    assert on(client, "gpu1", lambda: get_worker().watched() is None)
    assert on(client, "gpu1", lambda value: total(value[0]), future) == 8 * MiB
    del future
    wait_until(lambda: used_memory(1) == 64 * MiB)
    client.run(gc.enable)
