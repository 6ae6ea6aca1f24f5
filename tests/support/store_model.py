"""The store against a dict: random operations from three threads, on a card of 128 MiB.

The disk fails at random, and another user of the card takes nearly all of it now and then.
"""

import collections
import contextlib
import gc
import os
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy
from custom_adapter import Memory

from dask_rig.store.adapters.registry import release_caches
from dask_rig.store.out_of_memory import is_out_of_memory
from dask_rig.store.pinned import CHUNK
from support.processes import wait_until
from support.simulator import MiB, use_first_gpu, used_memory
from support.stores import moves


def make_value(library, chance):
    """A value, and a way to check that something equals it."""
    size, byte = chance.choice([0, 1, 999, MiB, CHUNK // 2 + 5]), chance.randrange(256)
    kind = chance.choice(["device", "device", "host", "views", "list", "cycle"])
    if kind == "host":
        return numpy.full(size, byte, "u1"), lambda got: got.size == size and (got == byte).all()
    array = library.full(size, byte)

    def check(got, size=size):
        on_host = library.to_numpy(got)
        return type(got) is cls and on_host.size == size and (on_host == byte).all()

    cls = type(array)
    if kind == "device":
        return array, check
    if kind == "list":
        return [
            array,
            byte,
            (library.full(9, byte),),
        ], lambda got: check(got[0]) and check(*got[2], 9)
    if kind == "cycle":
        holder = types.SimpleNamespace(array=array)
        holder.itself = holder
        return holder, lambda got: got.itself is got and check(got.array)
    view = library.view(array, size // 2, size // 4)
    return [byte, {"v": array}, view], lambda got: check(got[1]["v"]) and check(got[2], size // 4)


def updated(store, key, check, note):
    """Changes it in place, as a task does, if it is a list. Returns the new check."""
    with store.holding([key]):
        if not isinstance(value := store[key], list):
            return check
        value[3:] = [note]
    original = getattr(check, "original", check)

    def check_note(got):
        return got[3] == note and original(got)

    check_note.original = original
    return check_note


@contextlib.contextmanager
def unless_the_card_is_full():
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise


def act_at_random(store, library, chance, keys, steps):
    use_first_gpu()
    model = {}
    for _ in range(steps):
        key, action = chance.choice(keys), chance.random()
        with unless_the_card_is_full():
            if action < 0.4:
                store[key], model[key] = make_value(library, chance)
            elif action < 0.5 and key in model:
                model[key] = updated(store, key, model[key], chance.random())
            elif action < 0.8 and key in model:
                assert model[key](store[key]), key
            elif action < 0.9 and key in model:
                del store[key], model[key]
            elif action < 0.95:
                store.evict()
        assert (key in store) == (key in model)
    return model


def check_against_a_dict(make_store, library, seed, jit_unspill):
    limits = {"device": 6 * MiB, "host": 12 * MiB, "pinned": 32 * MiB, "disk": 60 * MiB}
    store, chance = make_store(jit_unspill=jit_unspill, **limits), random.Random(seed)
    os.makedirs(folder := store.tiers.disk.folder)
    write, faults = store.tiers.disk.write, collections.Counter()

    def unreliable_write(value, room):
        faults["disk"] += (fails := chance.random() < 0.2)
        return write(value, 0 if fails else room)

    store.tiers.disk.write = unreliable_write
    store["shared"] = library.full(MiB, 42)
    gc.freeze()  # As a worker's template does; each cycle's eviction is a collection.
    with ThreadPoolExecutor(3) as pool:
        runs = []
        for n in range(3):
            own, keys = random.Random(seed * 10 + n), [(n, k) for k in range(12)]
            runs.append(pool.submit(act_at_random, store, library, own, keys, 500))
        while not all(run.done() for run in runs):
            with unless_the_card_is_full():
                hog = Memory(max(0, 128 * MiB - used_memory() - chance.randrange(3 * MiB)))
                faults["card"] += 1
                threading.Event().wait(0.005)
                del hog
                assert (library.to_numpy(store["shared"]) == 42).all()
            threading.Event().wait(0.01)
        model = {key: check for run in runs for key, check in run.result().items()}
    assert min(faults["disk"], faults["card"], moves(store, "disk-read")) > 10
    assert set(store) == {*model, "shared"}
    assert all(check(store[key]) for key, check in model.items())
    store.clear()
    gc.collect()
    wait_until(lambda: not os.listdir(folder) and store.usage()["host"] == 0)
    assert store.usage()["device"] == store.usage()["disk"] == 0
    wait_until(lambda: (gc.collect(), release_caches()) and used_memory() == 1 * MiB)
