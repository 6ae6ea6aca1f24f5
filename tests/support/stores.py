"""Stores for tests, and questions to ask of them."""

import gc

import pytest

from support.clusters import workers
from support.simulator import use_first_gpu

pytest_plugins = ["support.shared_machine"]


@pytest.fixture
def make_store(tmp_path):
    from dask_rig.store import Store
    from dask_rig.store.adapters.registry import release_caches
    from dask_rig.store.limits import Limits

    stores = []

    def make(compression=None, jit_unspill=False, **limits):
        use_first_gpu()
        folder = tmp_path / str(len(stores))
        options = {"compression": compression, "jit_unspill": jit_unspill}
        stores.append(Store(folder, Limits(**limits), **options))
        return stores[-1]

    yield make
    for store in stores:
        store.clear()
        store.close()
    # The next test may run in this process too.
    gc.unfreeze()
    gc.enable()
    stores.clear()
    gc.collect()
    gc.freeze()
    release_caches()


def tiers(store):
    store.tiers.settle()
    return {key: store.tier_of(key) for key in store}


def moves(store, activity):
    return store.cumulative_metrics.get((activity, "count"), 0)


def spill_to_disk(store):
    while store.tiers.evict_from_device() or store.tiers.evict_from_host():
        pass


def ask(client, name, question, *args):
    """Of that worker's store."""
    address = workers(client)[name]["address"]
    answers = client.run(lambda dask_worker: question(dask_worker.data, *args), workers=[address])
    return answers[address]


def after_disk(store, value):
    """The value when it has been to disk and back."""
    store["travelled"] = value
    spill_to_disk(store)
    assert store.tier_of("travelled") == "disk"
    return store["travelled"]
