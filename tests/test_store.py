"""The store alone, on the simulated driver."""

import collections
import contextlib
import dataclasses
import gc
import os
import random
import resource
import signal
import threading

import numpy
import pytest
from custom_adapter import Memory, Vector, VectorAdapter, checked
from distributed.protocol import deserialize, serialize
from support.processes import wait_until
from support.simulator import MiB, use_first_gpu, used_memory

from dask_rig.store import Store, register_adapter, unwrap
from dask_rig.store.pinned import CHUNK
from dask_rig.store.tiers import Limits

SMALL_CARD = pytest.mark.sim("one", "--memory", "128MiB", "--context-memory", "1MiB")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Labelled:
    label: str
    data: object


@pytest.fixture
def make_store(tmp_path):
    stores = []

    def make(compression=None, jit_unspill=False, **limits):
        use_first_gpu()
        folder = tmp_path / str(len(stores))
        options = {"compression": compression, "jit_unspill": jit_unspill}
        stores.append(Store(folder, Limits(**limits), **options))
        return stores[-1]

    yield make
    for store in stores:
        store.close()


def tiers(store):
    store.tiers.settle()
    return {key: store.tier_of(key) for key in store}


def moves(store, activity):
    return store.cumulative_metrics.get((activity, "count"), 0)


def is_full_of(vector, byte):
    return bool((vector.to_numpy() == byte).all())


@SMALL_CARD
def test_values_sink_in_order_of_use_and_are_copied_out_once(make_store):
    store = make_store(device=20 * MiB, host=45 * MiB, pinned=32 * MiB)
    for n in range(4):
        store[n] = Vector.full(8 * MiB, n)
        store[0]
        store.tiers.settle()
    assert tiers(store) == {0: "device", 1: "host", 2: "host", 3: "device"}
    assert used_memory() == 17 * MiB
    assert 1 in store and len(store) == 4 and moves(store, "host-to-device") == 0

    for n in [*range(4)] * 3:
        assert is_full_of(store[n], n)
    assert moves(store, "device-to-host") == 4

    for n in range(4, 12):
        store[n] = Vector.full(8 * MiB, n)
        store.tiers.settle()
    assert tiers(store)[0] == "disk" and len(store.slow) == 5
    usage = store.usage()
    assert usage["device"] == 16 * MiB and usage["host"] <= 45 * MiB
    assert usage["pinned"] <= 32 * MiB
    assert store.spilled_total.disk == usage["disk"] > 40 * MiB
    assert all(is_full_of(store[n], n) for n in range(12))

    store.clear()
    wait_until(lambda: not os.listdir(store.tiers.disk.folder))
    assert {**store.usage(), "pinned": 0} == {"device": 0, "host": 0, "disk": 0, "pinned": 0}
    assert used_memory() == 1 * MiB


@SMALL_CARD
def test_copies_wait_for_the_stream_that_produces_the_data(make_store):
    from cuda.bindings import driver

    for pinned in (0, 64 * MiB):
        store, stream = make_store(device=0, pinned=pinned), checked(driver.cuStreamCreate(1))
        vector = Vector.full(3 * CHUNK + 5, 0)
        pattern = (numpy.arange(vector.size) % 251).astype("u1")
        checked(driver.cuMemcpyHtoD(vector.pointer, pattern, vector.size))
        checked(driver.cuMemsetD8Async(vector.pointer + 3, 255, CHUNK, stream))
        assert vector.to_numpy()[3] == 3, "the simulator should defer the fill"
        pattern[3 : 3 + CHUNK] = 255
        store["key"] = vector
        del vector
        assert tiers(store) == {"key": "host"}
        assert (store["key"].to_numpy() == pattern).all()


@SMALL_CARD
def test_views_count_once_and_stay_views(make_store):
    store = make_store()
    whole = Vector.full(4 * MiB, 1)
    halves = [Vector(whole.memory, offset, 2 * MiB) for offset in (0, 2 * MiB)]
    store["nested"] = {"whole": whole, "halves": halves, "again": whole}
    store["half"] = halves[1]
    assert store.usage()["device"] == 4 * MiB
    del whole, halves
    assert store.tiers.evict_from_device() and store.usage()["device"] == 4 * MiB
    assert store.tiers.evict_from_device() and used_memory() == 1 * MiB
    assert 6 * MiB < store.usage()["host"] < 6.1 * MiB
    back = store["nested"]
    assert back["again"] is back["whole"]
    assert back["halves"][1].pointer == back["whole"].pointer + 2 * MiB


@SMALL_CARD
def test_numba_arrays_come_back_as_they_were(make_store):
    from numba import cuda

    store = make_store(device=0, host=0, compression="lz4")
    matrix = numpy.arange(120_000.0).reshape(300, 400)
    records = numpy.array([(1, 2.5)], dtype=[("a", "i4"), ("b", "f8")])
    for name, host in {"c": matrix, "f": matrix.T, "rec": records, "none": matrix[:0]}.items():
        store[name] = cuda.to_device(host)
        while store.tiers.evict_from_device():  # An empty array is over no limit.
            pass
        assert tiers(store)[name] == "disk"
        back = store[name]
        assert type(back) is cuda.devicearray.DeviceNDArray
        assert (back.shape, back.dtype) == (host.shape, host.dtype)
        assert numpy.array_equal(back.copy_to_host(), host)
    device = cuda.to_device(matrix)
    host_part = numpy.zeros(MiB)
    store["mixed"] = [1, Pair(device[2:], {"k": (Labelled("row", device[1]), host_part)})]
    assert store.size_of("mixed") == pytest.approx(matrix.nbytes + host_part.nbytes, abs=2000)
    del device, back
    assert tiers(store)["mixed"] == "disk" and used_memory() == 1 * MiB
    assert store.usage()["disk"] < host_part.nbytes / 2, "it should be compressed"
    one, (rows, inner) = store["mixed"]
    labelled, zeros = inner["k"]
    assert (one, labelled.label, zeros.shape, zeros.flags.writeable) == (1, "row", (MiB,), True)
    assert (rows.copy_to_host() == matrix[2:]).all()
    assert (labelled.data.copy_to_host() == matrix[1]).all()


@SMALL_CARD
def test_the_torch_adapter_on_host_tensors(make_store):
    """torch's CUDA half cannot run here, but the driver copies any address alike."""
    import torch

    from dask_rig.store.adapters.torch import TorchAdapter
    from dask_rig.store.packing import unpack_on_host

    class OnHost(TorchAdapter):
        device_type = "cpu"

    register_adapter(OnHost)
    store = make_store(device=0, host=0)
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)
    )
    model[2].weight = model[0].weight
    model(torch.rand(4, 8)).square().sum().backward()
    base = torch.arange(600.0).reshape(20, 30)
    tensors = {
        "bfloat16": base.bfloat16(),
        "transposed": base.T,
        "column": base[:, 3],
        "as bytes": base.view(torch.uint8)[0, 1:],
        "needs grad": base.clone().requires_grad_(),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 3),
    }
    store["all"] = (model, tensors)
    assert tiers(store) == {"all": "disk"}
    on_host = unpack_on_host(store.tiers.host_form(store._records["all"].entry))
    for own_model, own_tensors in (store["all"], on_host):
        for name, tensor in tensors.items():
            back = own_tensors[name]
            assert back is not tensor and torch.equal(back, tensor), name
            assert (back.dtype, back.requires_grad) == (tensor.dtype, tensor.requires_grad)
        assert own_model[2].weight is own_model[0].weight
        assert type(own_model[0].weight) is torch.nn.Parameter
        assert torch.equal(own_model[0].weight.grad, model[0].weight.grad)
        assert torch.equal(own_model.eval()(base[:, :8]), model.eval()(base[:, :8]))


def test_host_tensors_have_sizes_and_bfloat16_travels():
    import torch
    from dask.sizeof import sizeof

    tensor = torch.ones(1000, dtype=torch.bfloat16)
    assert sizeof(tensor) == 2000
    assert torch.equal(deserialize(*serialize(tensor, on_error="raise")), tensor)


@contextlib.contextmanager
def full_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MiB // 2, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@SMALL_CARD
def test_a_full_disk_or_an_unpicklable_value_loses_nothing(make_store, caplog):
    store = make_store(device=0, host=0)
    lock = threading.Lock()
    with full_disk():
        store["host"] = numpy.ones(MiB)
        assert tiers(store) == {"host": "host"} and store.evict() == -1
        assert os.listdir(store.tiers.disk.folder) == []
    assert caplog.text.count("cannot spill") == 1
    wait_until(lambda: store.tier_of("host") == "disk", 10)
    store["stuck"], store["free"] = [lock, Vector.full(9, 7)], Vector.full(9, 8)
    assert tiers(store) == {"host": "disk", "stuck": "device", "free": "disk"}
    assert store["stuck"][0] is lock and store["host"].sum() == MiB

    capped = make_store(host=0, disk=20 * MiB)
    for n in range(3):
        capped[n] = numpy.full(MiB, n)
    assert tiers(capped) == {0: "disk", 1: "disk", 2: "host"}


@SMALL_CARD
def test_unified_memory_has_one_budget_and_no_host_tier(make_store):
    store = make_store(host=10 * MiB, unified=True)
    store["host"] = numpy.ones(4 * MiB, "u1")
    for n in range(3):
        store[n] = Vector.full(4 * MiB, n)
    assert tiers(store) == {"host": "disk", 0: "disk", 1: "device", 2: "device"}
    assert is_full_of(store[0], 0)
    assert tiers(store) == {"host": "disk", 0: "device", 1: "disk", 2: "device"}
    assert store.usage()["host"] < 8.1 * MiB


@SMALL_CARD
def test_handles_load_only_what_is_touched(make_store):
    from numba import cuda

    store = make_store(device=0, jit_unspill=True)
    store["list"] = {"arrays": [cuda.to_device(numpy.full(9, n)) for n in range(3)], "tag": 5}
    assert tiers(store) == {"list": "host"}
    got = store["list"]
    first, second, _ = got["arrays"]
    assert isinstance(first, cuda.devicearray.DeviceNDArray)
    assert (got["tag"], first.shape, first.nbytes) == (5, (9,), 72)
    store["alias"] = second
    del store["list"], got, _
    assert moves(store, "host-to-device") == 0

    borrowed = cuda.as_cuda_array(second)
    assert tiers(store) == {"alias": "host"}
    assert borrowed.copy_to_host()[0] == store["alias"][0] == 1
    assert type(unwrap([first])[0]) is cuda.devicearray.DeviceNDArray
    del store["alias"], first, second, borrowed
    gc.collect()
    wait_until(lambda: store.usage()["host"] == 0)


@SMALL_CARD
def test_a_handle_inside_another_result_does_not_deadlock_its_eviction(make_store):
    store = make_store(device=0, host=0, jit_unspill=True)
    store["weights"] = Vector.full(MiB, 4)
    store.tiers.settle()
    store["model"] = Labelled("model", store["weights"])
    assert tiers(store) == {"weights": "disk", "model": "disk"}
    assert is_full_of(store["model"].data, 4)


@SMALL_CARD
def test_a_value_that_needs_memory_to_be_packed_holds_up_no_other(make_store):
    class Greedy(Vector):
        pass

    class GreedyAdapter(VectorAdapter):
        def handles(self, cls):
            return cls is Greedy

        def take_apart(self, value):
            return Memory(2**30)

    register_adapter(GreedyAdapter)
    store = make_store()
    store["greedy"], store["other"] = Greedy.full(MiB, 1), Vector.full(MiB, 2)
    assert store.tiers.make_room(MiB)
    assert tiers(store) == {"greedy": "device", "other": "host"}


@SMALL_CARD
def test_garbage_makes_way_for_each_of_a_run_of_equal_allocations(make_store, monkeypatch):
    monkeypatch.setattr(Memory, "make_room", staticmethod(make_store().tiers.make_room))
    gc.disable()
    for _ in range(4):
        cycle = [Memory(100 * MiB)]
        cycle.append(cycle)
        del cycle
    with pytest.raises(RuntimeError, match="OUT_OF_MEMORY"):
        Memory(200 * MiB)


def make_value(chance):
    """A value, and a way to check that something equals it."""
    size, byte = chance.choice([0, 1, 999, MiB, CHUNK // 2]), chance.randrange(256)
    kind = chance.choice(["device", "device", "host", "mixed"])
    if kind == "host":
        return numpy.full(size, byte, "u1"), lambda got: got.size == size and (got == byte).all()
    vector = Vector.full(size, byte)

    def check(got):
        return got.size == size and is_full_of(unwrap(got), byte)

    if kind == "device":
        return vector, check
    view = Vector(vector.memory, size // 2, size // 4)
    return [byte, {"v": vector}, view], lambda got: got[0] == byte and check(got[1]["v"])


def act_at_random(store, chance, keys, steps):
    use_first_gpu()
    model = {}
    for _ in range(steps):
        key, action = chance.choice(keys), chance.random()
        try:
            if action < 0.4:
                store[key], model[key] = make_value(chance)
            elif action < 0.8 and key in model:
                assert model[key](store[key]), key
            elif action < 0.9 and key in model:
                del store[key], model[key]
            elif action < 0.95:
                store.evict()
        except RuntimeError as error:
            assert "OUT_OF_MEMORY" in str(error)
        assert (key in store) == (key in model)
    return model


@SMALL_CARD
@pytest.mark.parametrize(("seed", "jit_unspill"), [(1, False), (2, True)])
def test_it_behaves_as_a_dict_under_faults_and_threads(make_store, monkeypatch, seed, jit_unspill):
    from concurrent.futures import ThreadPoolExecutor

    monkeypatch.setattr("dask_rig.store.tiers.RETRY_SECONDS", 0.001)
    limits = {"device": 6 * MiB, "host": 12 * MiB, "pinned": 32 * MiB, "disk": 60 * MiB}
    store, chance = make_store(jit_unspill=jit_unspill, **limits), random.Random(seed)
    os.makedirs(folder := store.tiers.disk.folder)
    write, faults = store.tiers.disk.write, collections.Counter()

    def unreliable_write(value, room):
        faults["disk"] += (fails := chance.random() < 0.2)
        return write(value, 0 if fails else room)

    store.tiers.disk.write = unreliable_write
    store["shared"] = Vector.full(MiB, 42)
    with ThreadPoolExecutor(3) as pool:
        runs = [
            pool.submit(
                act_at_random, store, random.Random(seed * 10 + n), [(n, k) for k in range(12)], 500
            )
            for n in range(3)
        ]
        while not all(run.done() for run in runs):
            # Another user of the card takes nearly all of it for a moment.
            with contextlib.suppress(RuntimeError):
                hog = Memory(max(0, 128 * MiB - used_memory() - chance.randrange(3 * MiB)))
                faults["card"] += 1
                threading.Event().wait(0.005)
                del hog
                assert is_full_of(store["shared"], 42)
            threading.Event().wait(0.01)
        model = {key: check for run in runs for key, check in run.result().items()}
    assert min(faults["disk"], faults["card"], moves(store, "disk-read")) > 10
    assert set(store) == {*model, "shared"}
    assert all(check(store[key]) for key, check in model.items())
    store.clear()
    gc.collect()
    wait_until(lambda: not os.listdir(folder) and store.usage()["host"] == 0)
    assert store.usage()["device"] == store.usage()["disk"] == 0
    wait_until(lambda: gc.collect() is not None and used_memory() == 1 * MiB)
