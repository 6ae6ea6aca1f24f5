"""The device limit, and running out of memory, on the libraries' own allocators."""

import gc
import random
import sys
from pathlib import Path

import pytest
from distributed import wait
from support.clusters import on, running
from support.libraries import LIBRARIES, full, total
from support.processes import wait_until
from support.simulator import MiB, allocate, used_memory
from support.store_model import check_against_a_dict
from support.stores import ask, moves, tiers

from dask_rig import DeviceMemoryError

CARD = pytest.mark.sim("one", "--memory", "512MiB")
CONTEXT = 64 * MiB
EACH = pytest.mark.parametrize("library", ["torch", "cupy"])


@pytest.mark.sim("two", "--memory", "256MiB", "--context-memory", "32MiB")
@EACH
def test_the_main_job(commands, library):
    example = Path(__file__).parents[2] / "examples" / "larger_than_the_card.py"
    job = commands.start(sys.executable, example, library)
    assert job.wait(110) == 0, job.output
    assert "1 worker has them all" in job.output and "the answer is NumPy's" in job.output
    assert "error" not in job.output.lower()


@pytest.mark.sim("one", "--memory", "128MiB", "--context-memory", "1MiB")
@EACH
@pytest.mark.parametrize(("seed", "jit_unspill"), [(1, False), (2, True)])
def test_the_store_behaves_as_a_dict(make_store, monkeypatch, library, seed, jit_unspill):
    monkeypatch.setattr("dask_rig.store.eviction.RETRY_SECONDS", 0.001)
    check_against_a_dict(make_store, LIBRARIES[library], seed, jit_unspill)


@CARD
@EACH
def test_the_limit_counts_segments_and_caches(make_store, library):
    store, chance = make_store(device=100 * MiB), random.Random(1)
    for n in range(120):
        store[n] = full(library, chance.choice([0.3, 1.1, 6.9, 6.9, 10.1, 31]), n)
        if n % 7 == 0:
            del store[chance.choice(list(store))]
        store.tiers.settle()
        assert used_memory() <= CONTEXT + 100 * MiB
    assert store.usage()["device"] > 30 * MiB, "it should not simply empty the card"
    assert all(LIBRARIES[library].to_numpy(store[n])[-1] == n for n in store)


@CARD
def test_results_leave_room_beside_a_resident_model_and_another_process():
    def load_model():
        import torch

        torch.resident = full("torch", 150)

    with running(pre_import="torch") as (_, client):
        client.run(load_model)
        client.run(allocate, 100 * MiB)
        tensors = client.map(full, ["torch"] * 60, [6.9] * 60, range(60))
        sums = client.gather(client.map(total, ["torch"] * 60, tensors))
        assert sums == [int(6.9 * MiB) * n for n in range(60)]


@CARD
@pytest.mark.parametrize(
    ("first", "second"), [("cupy", "torch"), ("torch", "cupy"), ("torch", "numba")]
)
def test_one_librarys_cache_gives_way_to_another(first, second):
    def use(library):
        return len(full(library, 300))

    with running() as (_, client):
        held = client.submit(full, first, 1)
        # The first time, the second library is imported by the task that needs the room.
        for library in (first, second, first, second):
            assert on(client, "gpu0", use, library) == 300 * MiB
        assert on(client, "gpu0", total, first, held) == MiB


@CARD
def test_an_allocator_that_is_set_later_still_makes_room():
    def big_after(change):
        import cupy

        if change == "in a block":
            with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
                return len(full("cupy", 300))
        pool = cupy.cuda.MemoryPool()
        cupy.cuda.set_allocator(pool.malloc if change == "pool" else None)
        assert getattr(cupy.cuda.get_allocator(), "__self__", pool) is pool
        return len(full("cupy", 300))

    with running() as (_, client):
        for change in ("pool", "no pool", "in a block"):
            held = client.map(full, ["cupy"] * 9, [32] * 9, pure=False)
            wait(held)
            assert on(client, "gpu0", big_after, change) == 300 * MiB


@CARD
def test_a_pool_that_is_used_only_in_blocks_gives_way():
    def in_own_pool():
        import cupy

        pool = vars(cupy).setdefault("own_pool", cupy.cuda.MemoryPool())
        with cupy.cuda.using_allocator(pool.malloc):
            return full("cupy", 32)

    with running() as (_, client):
        held = [client.submit(in_own_pool, pure=False) for _ in range(10)]
        wait(held)
        assert on(client, "gpu0", lambda: len(full("cupy", 300))) == 300 * MiB


@CARD
@EACH
def test_a_request_larger_than_the_card_spills_nothing(library):
    with running(retry_on_oom=True, workers_per_gpu=2) as (_, client):
        held = client.submit(full, library, 50, workers=["gpu0-0"])
        wait(held)
        for size in (600, 300):  # The card has 512, and this worker half.
            with pytest.raises(DeviceMemoryError, match=rf"{size}.00 MiB at once, more than the"):
                on(client, "gpu0-0", full, library, size)
        assert ask(client, "gpu0-0", moves, "device-to-host") == 0


@CARD
def test_a_module_in_a_cycle_frees_its_memory(make_store):
    import torch

    def cyclic():
        model = torch.nn.Linear(2048, 4096).cuda()
        model.owner = [model]
        return model

    gc.disable()
    store = make_store(device=0)
    store["model"] = cyclic()
    assert tiers(store) == {"model": "host"} and torch.cuda.memory_allocated() == 0

    store = make_store()
    store["model"] = cyclic()
    del store["model"]
    wait_until(lambda: torch.cuda.memory_allocated() == 0)


@pytest.mark.sim("one")
def test_cupys_variables_reach_it_though_the_template_imports_it():
    import dask.array  # noqa: F401

    def limit_and_setting():
        import cupy

        return cupy.get_default_memory_pool().get_limit(), cupy._util.ENABLE_SLICE_COPY

    env = {"CUPY_EXPERIMENTAL_SLICE_COPY": "1", "CUPY_GPU_MEMORY_LIMIT": str(MiB)}
    with running(env=env) as (_, client):
        assert on(client, "gpu0", limit_and_setting) == (MiB, True)
