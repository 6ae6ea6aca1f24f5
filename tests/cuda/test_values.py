"""A value comes back as it went: from disk, from another worker, and out of a lazy container."""

import numpy
import pytest
from distributed import wait
from distributed.protocol import deserialize, serialize
from support.clusters import on, running
from support.libraries import LIBRARIES, full, total
from support.simulator import MiB
from support.stores import after_disk, tiers

from dask_rig import gang
from dask_rig.store import register_adapter, unwrap

ONE = pytest.mark.sim("one", "--memory", "512MiB")


def on_host(tensor):
    """With no kernel: its bytes as they lie, and then its own view of them."""
    import torch

    tensor = tensor.detach().as_subclass(torch.Tensor)
    storage = tensor.untyped_storage().cpu()
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, *place)


@ONE
def test_tensors(make_store):
    import torch

    class Tagged(torch.Tensor):
        pass

    class Quantised(torch.nn.Parameter):
        pass

    base = torch.arange(600.0).reshape(20, 30).cuda()
    tagged = base.clone().as_subclass(Tagged)
    tagged.scale, tagged.itself = torch.arange(3.0).cuda(), tagged
    tensors = {
        "bfloat16": torch.ones(9, dtype=torch.bfloat16).cuda(),
        "transposed": base.T,
        "column": base[:, 3],
        "as bytes": base.view(torch.uint8)[0, 1:],
        "needs grad": base.clone().requires_grad_(),
        "conjugate": torch.tensor([1 + 2j]).cuda().conj(),
        "scalar": torch.tensor(True).cuda(),
        "empty": torch.empty(0, 3).cuda(),
        "subclass": tagged,
        "parameter": Quantised(base.clone()),
    }
    for back in (after_disk(make_store(), tensors), deserialize(*serialize([tensors]))[0]):
        for name, tensor in tensors.items():
            own = back[name]
            assert own is not tensor and torch.equal(on_host(own), on_host(tensor)), name
            for fact in ("__class__", "device", "dtype", "requires_grad"):
                assert getattr(own, fact) == getattr(tensor, fact), (name, fact)
            assert own.is_conj() == tensor.is_conj()
        assert back["subclass"].itself is back["subclass"]
        assert back["subclass"].scale.is_cuda and back["subclass"].scale.tolist() == [0, 1, 2]


@ONE
def test_gradients_and_sparse_tensors(make_store):
    import torch

    store, dense = make_store(), torch.tensor([[0.0, 2.0], [3.0, 0.0]])
    mixed = torch.nn.Parameter(dense.bfloat16().cuda())
    mixed.grad_dtype = torch.float32
    mixed.grad = dense.cuda()
    table = torch.nn.Embedding(2, 2, sparse=True).cuda()
    table.weight.grad = dense.to_sparse().cuda()
    store["value"] = value = [mixed, table, dense.to_sparse_csr().cuda()]
    assert store.usage()["device"] == (8 + 16) + (16 + 32 + 8) + (24 + 16 + 8)
    mixed, table, by_rows = after_disk(store, value)
    assert mixed.grad_dtype == torch.float32 and torch.equal(mixed.grad.cpu(), dense)
    gradient = table.weight.grad
    assert gradient.is_cuda and gradient.is_sparse and gradient.is_coalesced()
    assert torch.equal(gradient.cpu().to_dense(), dense)
    assert by_rows.is_cuda and by_rows.layout == torch.sparse_csr
    assert torch.equal(by_rows.cpu().to_dense(), dense)


@ONE
def test_cupy_arrays(make_store):
    import cupy

    class Measured(cupy.ndarray):
        pass

    host = numpy.arange(600.0).reshape(20, 30)
    base = cupy.asarray(host)
    measured = base.view(type=Measured)
    measured.unit, measured.error = "m", base[0]
    cuts = [numpy.s_[:], numpy.s_[::-1], numpy.s_[:, 3], numpy.s_[:0], numpy.s_[2, 2]]
    *views, measured = after_disk(make_store(), [*(base[cut] for cut in cuts), measured])
    whole = views[0].get()
    assert (whole == host).all() and (views[4].get() == host[2, 2]).all()
    for view, cut in zip(views, cuts, strict=True):
        assert type(view) is cupy.ndarray and view.shape == host[cut].shape
        if view.size:
            assert view.data.ptr - views[0].data.ptr == base[cut].data.ptr - base.data.ptr
            assert view.strides == base[cut].strides
    assert type(measured) is Measured and measured.unit == "m"
    assert (measured.error.get() == host[0]).all()


@ONE
def test_jax_arrays_on_its_cpu_backend(make_store):
    import jax
    from jax import numpy as jnp

    from dask_rig.store.adapters.jax import JaxAdapter
    from dask_rig.store.packing import unpack_on_host

    class OnHost(JaxAdapter):
        platform = "cpu"

    register_adapter(OnHost)
    with jax.enable_x64(True):
        wide = jnp.arange(5, dtype="float64")
    arrays = {
        "matrix": jnp.arange(MiB, dtype="float32").reshape(1024, -1).T,
        "bfloat16": jnp.ones(7, "bfloat16"),
        "weak": jnp.full(3, 1.0),
        "scalar": jnp.int8(3),
        "empty": jnp.zeros((0, 2)),
        "committed": jax.device_put(jnp.ones(2), jax.devices()[0]),
        "wide": wide,
    }
    store = make_store(device=0)
    store["all"] = [arrays, jax.random.key(7)]
    assert store.size_of("all") == pytest.approx(4 * MiB, abs=9999)
    assert tiers(store) == {"all": "host"} and store.outgoing("all").device_size >= 4 * MiB
    stand_ins, _ = unpack_on_host(store.outgoing("all"))
    back, key = after_disk(store, store["all"])
    assert jax.random.key_data(key).tolist() == [0, 7]
    for name, array in arrays.items():
        assert back[name] is not array and isinstance(back[name], jax.Array)
        for fact in ("shape", "dtype", "weak_type", "committed"):
            assert getattr(back[name], fact) == getattr(array, fact), (name, fact)
        assert type(stand_ins[name]) is numpy.ndarray
        assert numpy.array_equal(back[name], array) and numpy.array_equal(stand_ins[name], array)


@pytest.mark.sim("two", "--memory", "512MiB")
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_values_cross_gpus_and_a_cpu_worker(library):
    class Tile:
        __slots__ = ("pixels",)

        def __init__(self):
            self.pixels = full(library, 9, 2)

    def where(tile):
        return str(getattr(tile.pixels, "device", "cpu")).lower()

    with running(cpu_workers=1) as (cluster, client):
        tile = client.submit(Tile, workers=["gpu0"])
        assert on(client, "cpu0", where, tile) == "cpu"
        client.retire_workers([cluster.workers["gpu0"].worker_address])
        assert "cuda" in on(client, "gpu1", where, tile)
        assert on(client, "gpu1", lambda t: total(library, t.pixels), tile) == 18 * MiB


@ONE
def test_torchs_compiled_parts_get_real_tensors_under_jit_unspill():
    def use(direct, listed):
        import torch
        from torch.utils.checkpoint import checkpoint

        class Same(torch.autograd.Function):
            @staticmethod
            def forward(ctx, value):
                return value.clone()

        script = torch.jit.CompilationUnit(
            "def one(x: Tensor):\n  return x.clone()\n"
            "def first(xs: List[Tensor]):\n  return xs[0].clone()\n"
        )
        results = [script.first(listed), torch.broadcast_tensors(*listed)[0]]
        results.append(torch.atleast_1d(listed)[0])
        results += torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, listed)
        results += __import__("jax").tree.leaves(listed)
        for x in (direct, listed[0]):
            assert type(x) is torch.Tensor
            results += [torch.tensor(x), Same.apply(x), script.one(x)]
            results.append(checkpoint(torch.clone, x, use_reentrant=True))
        return [result.cpu().tolist() for result in results]

    def make():
        import torch

        return torch.arange(3.0).cuda()

    with running(jit_unspill=True, device_memory_limit=2, pre_import="torch") as (_, client):
        direct, listed = client.submit(make), client.submit(make, pure=False)
        wait([direct, listed])
        assert on(client, "gpu0", use, direct, [listed]) == [[0, 1, 2]] * 13


@ONE
@pytest.mark.parametrize("library", ["torch", "cupy", "numba"])
def test_a_write_through_a_view_of_a_lazy_item_is_kept(make_store, library):
    store = make_store(device=0, jit_unspill=True)
    store["list"] = [full(library, 1, n) for n in range(4)]
    store.tiers.settle()
    arrays, nines = store["list"], numpy.full(4, 9, "u1")
    view = arrays[0][:4]
    for _ in range(3):
        assert [total(library, array) for array in arrays[1:]] == [MiB, 2 * MiB, 3 * MiB]
        store.tiers.spill_from_device()
    if library == "torch":
        view.copy_(__import__("torch").from_numpy(nines))
    else:
        getattr(view, "set" if library == "cupy" else "copy_to_device")(nines)
    del view
    store.tiers.spill_from_device()
    assert store.usage()["device"] == 0
    assert LIBRARIES[library].to_numpy(arrays[0])[:5].tolist() == [9, 9, 9, 9, 0]


@ONE
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_write_is_kept_also_through_a_view_that_outlives_an_eviction(make_store, library):
    def write(array, byte):
        host = numpy.full(len(array), byte, "u1")
        array.set(host) if library == "cupy" else array.copy_(__import__("torch").from_numpy(host))

    store = make_store()
    write(after_disk(store, {"w": full(library, 1, 0)})["w"], 1)
    view = store["travelled"]["w"][:4]
    store.tiers.spill_from_device()
    write(view, 9)
    del view
    store.tiers.spill_from_device()
    assert store.usage()["device"] == 0
    assert total(library, store["travelled"]["w"]) == MiB + 4 * 8


@ONE
def test_a_model_and_its_optimiser_stay_tied_under_jit_unspill(make_store):
    import torch

    model = torch.nn.Linear(64, 64).cuda()
    pair = model, torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimiser = unwrap(after_disk(make_store(device=0, jit_unspill=True), pair))
    assert model is not pair[0] and optimiser.param_groups[0]["params"][0] is model.weight


@pytest.mark.sim("two", "--memory", "512MiB")
def test_each_rank_has_its_own_card_and_all_of_it():
    def train():
        import os

        import torch

        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        big = torch.empty(300 * MiB, dtype=torch.uint8, device="cuda")
        [part] = gang.current().shard
        assert part.device == big.device
        return str(torch.cuda.get_device_properties(big.device).uuid), part

    with running(pre_import="torch") as (cluster, client):
        held = [client.submit(full, "torch", 250, workers=[slot.name]) for slot in cluster.slots]
        parts = client.map(full, ["torch"] * 2, [1, 1], [3, 4])
        wait([*held, *parts])
        uuids, tensors = zip(*gang.run(client, train, data=parts, timeout=90), strict=True)
        assert list(uuids) == [slot.gpus[0].bare_uuid for slot in cluster.slots]
        assert all(tensor.is_cuda for tensor in tensors)
        assert sorted(total("torch", tensor) for tensor in tensors) == [3 * MiB, 4 * MiB]
