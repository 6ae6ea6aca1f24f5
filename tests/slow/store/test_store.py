"""The store alone, on the simulated driver."""

import collections
import contextlib
import dataclasses
import gc
import os
import resource
import signal
import threading

import numpy
import pytest
from custom_adapter import Memory, Vector, VectorAdapter, checked
from distributed.protocol import deserialize, serialize
from support.libraries import LIBRARIES
from support.processes import wait_until
from support.simulator import MiB, used_memory
from support.store_model import check_against_a_dict
from support.stores import after_disk, moves, spill_to_disk, tiers

from dask_rig.store import register_adapter
from dask_rig.store.out_of_memory import is_out_of_memory, size_refused
from dask_rig.store.pinned import CHUNK

pytestmark = pytest.mark.shared_sim("one", "--memory", "128MiB", "--context-memory", "1MiB")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Labelled:
    label: str
    data: object


def is_full_of(vector, byte):
    return bool((vector.to_numpy() == byte).all())


def test_values_sink_in_order_of_use_and_have_one_form(make_store):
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
    assert tiers(store) == {0: "host", 1: "host", 2: "device", 3: "device"}
    assert store.usage()["host"] == pytest.approx(16 * MiB, abs=9999)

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


@pytest.mark.parametrize("tier", ["device", "host"])
def test_a_write_during_an_eviction_is_kept(make_store, monkeypatch, tier):
    store = make_store()
    store["key"] = [Vector.full(MiB, 1)] if tier == "device" else [numpy.ones(9)]
    name = "_pack" if tier == "device" else "_write"
    copy = getattr(store.tiers, name)

    def copy_then_write(*args):
        form = copy(*args)
        monkeypatch.undo()
        store["key"].append("written")
        return form

    monkeypatch.setattr(store.tiers, name, copy_then_write)
    spill_to_disk(store)
    assert store.tier_of("key") == "disk" and store["key"][1:] == ["written"]
    assert store.usage()["disk"] == 0 == len(os.listdir(store.tiers.disk.folder))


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


@pytest.mark.parametrize("mebibytes", [0.3, 1.5, 4, 4.1, 6.9, 9, 20.5])
def test_spilled_values_take_little_more_than_their_size(make_store, mebibytes):
    store, size = make_store(device=0, pinned=2**30), int(mebibytes * MiB)
    for n in range(20):
        store[n] = Vector.full(size, n)
        store.tiers.settle()
    usage = store.usage()
    assert usage["host"] < 1.01 * 20 * size
    staging = usage["pinned"] - 20 * (size - size % (2 * MiB))
    assert staging == (CHUNK if size % (2 * MiB) else 0)
    assert all(is_full_of(store[n], n) for n in range(20))


def test_pinned_memory_follows_the_sizes_in_use(make_store):
    store = make_store(device=0, pinned=2**30)
    for mebibytes in (8, 2, 6, 4):
        store.update({n: Vector.full(mebibytes * MiB, n) for n in range(48 // mebibytes)})
        store.tiers.settle()
        assert store.usage()["pinned"] - 2 * CHUNK <= 48 * MiB + CHUNK
        store.clear()


def test_a_task_with_many_inputs_does_not_search_past_them(make_store):
    store = make_store()
    store.update({n: Vector.full(1, 0) for n in range(50)})
    with store.holding(range(1, 50)):
        assert list(store.tiers.accounting.device_queue) == [store._entries[0]]
        store.tiers.spill_from_device()
        assert [key for key, tier in tiers(store).items() if tier == "host"] == [0]


def test_a_description_that_its_library_changes_is_fresh_each_time(make_store):
    """cuDF's MultiIndex overwrites the names in the header that it is built from."""

    class Named(Vector):
        pass

    class NamedAdapter(VectorAdapter):
        def handles(self, cls):
            return cls.__name__ == "Named"

        def take_apart(self, value):
            return {"names": value.names}, super().take_apart(value)[1]

        def put_together(self, description, parts):
            value = Named(*parts[0])
            value.names, description["names"] = description["names"], [0, 1]
            return value

    register_adapter(NamedAdapter)
    store, value = make_store(device=0), Named.full(9, 1)
    value.names = ["city", "year"]
    store["frame"] = value
    for _ in range(2):
        assert tiers(store) == {"frame": "host"} and store["frame"].names == ["city", "year"]


@pytest.mark.parametrize(
    ("text", "is_full", "size"),
    [
        ("cuFFT error: CUFFT_ALLOC_FAILED", True, None),
        ("CURAND_STATUS_ALLOCATION_FAILED", True, None),
        ("CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", True, None),
        ("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True, None),
        ("CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", False, None),
        ("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has", True, 1536 * MiB),
        ("out_of_memory: CUDA error (failed to allocate 4096 bytes)", True, 4096),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2.00GiB.", True, 2**31),
    ],
)
def test_out_of_memory_errors_are_recognised(text, is_full, size):
    error = RuntimeError(text)
    assert (is_out_of_memory(error), size_refused(error)) == (is_full, size)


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
    assert tiers(store)["mixed"] == "disk"
    # The store's thread may have spilled it before the `del`, whose frees Numba only queues.
    cuda.current_context().memory_manager.deallocations.clear()
    assert used_memory() == 1 * MiB
    assert store.usage()["disk"] < host_part.nbytes / 2, "it should be compressed"
    one, (rows, inner) = store["mixed"]
    labelled, zeros = inner["k"]
    assert (one, labelled.label, zeros.shape, zeros.flags.writeable) == (1, "row", (MiB,), True)
    assert (rows.copy_to_host() == matrix[2:]).all()
    assert (labelled.data.copy_to_host() == matrix[1]).all()


def test_the_torch_adapter_on_host_tensors(make_store, monkeypatch):
    """torch's CUDA half cannot run here, but the driver copies any address alike."""
    import torch

    from dask_rig.store.adapters.torch import TorchAdapter
    from dask_rig.store.packing import unpack_on_host

    monkeypatch.setattr(TorchAdapter, "device_type", "cpu")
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
    on_host = unpack_on_host(store.tiers.host_form(store._entries["all"]))
    for own_model, own_tensors in (store["all"], on_host):
        for name, tensor in tensors.items():
            back = own_tensors[name]
            assert back is not tensor and torch.equal(back, tensor), name
            assert (back.dtype, back.requires_grad) == (tensor.dtype, tensor.requires_grad)
        assert own_model[2].weight is own_model[0].weight
        assert type(own_model[0].weight) is torch.nn.Parameter
        assert torch.equal(own_model[0].weight.grad, model[0].weight.grad)
        assert torch.equal(own_model.eval()(base[:, :8]), model.eval()(base[:, :8]))


def test_a_column_stays_a_view_only_of_a_matrix_beside_it(make_store, monkeypatch):
    import torch

    from dask_rig.store.adapters.torch import TorchAdapter

    monkeypatch.setattr(TorchAdapter, "device_type", "cpu")
    store, matrix = make_store(), torch.zeros(100, 100)
    back, column = after_disk(store, [matrix, matrix[:, 3]])
    back += 1
    assert (column.sum(), matrix.sum()) == (100, 0)
    assert after_disk(store, matrix[:, 3]).untyped_storage().nbytes() == 400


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


def test_unified_memory_has_one_budget_and_no_host_tier(make_store):
    store = make_store(host=10 * MiB, unified=True)
    store["host"] = numpy.ones(4 * MiB, "u1")
    for n in range(3):
        store[n] = Vector.full(4 * MiB, n)
    assert tiers(store) == {"host": "disk", 0: "disk", 1: "device", 2: "device"}
    assert is_full_of(store[0], 0)
    assert tiers(store) == {"host": "disk", 0: "device", 1: "disk", 2: "device"}
    assert store.usage()["host"] < 8.1 * MiB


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


def test_garbage_makes_way_for_each_of_a_run_of_equal_allocations(make_store, monkeypatch):
    monkeypatch.setattr(Memory, "make_room", staticmethod(make_store().tiers.make_room))
    gc.disable()
    for _ in range(4):
        cycle = [Memory(100 * MiB)]
        cycle.append(cycle)
        del cycle
    with pytest.raises(RuntimeError, match="OUT_OF_MEMORY"):
        Memory(200 * MiB)


@pytest.mark.parametrize(("seed", "jit_unspill"), [(1, False), (2, True)])
def test_it_behaves_as_a_dict_under_faults_and_threads(make_store, monkeypatch, seed, jit_unspill):
    monkeypatch.setattr("dask_rig.store.eviction.RETRY_SECONDS", 0.001)
    check_against_a_dict(make_store, LIBRARIES["vector"], seed, jit_unspill)
