"""The containers of `jit_unspill`."""

import collections
import copy
import gc
import json
import pickle

import numpy
import pytest
from custom_adapter import Vector
from distributed import wait
from distributed.protocol import deserialize, serialize
from support.clusters import on, running
from support.libraries import full, total
from support.processes import wait_until
from support.simulator import MiB
from support.stores import after_disk, ask, moves, spill_to_disk, tiers

from dask_rig.store import unwrap
from dask_rig.store.lazy import LazyItem, contain

pytestmark = pytest.mark.shared_sim("one", "--memory", "128MiB", "--context-memory", "1MiB")
Pair = collections.namedtuple("Pair", "left right")


def cell(value):
    return LazyItem(None, lambda: value, lambda: None)


def and_then(change):
    return lambda container: (change(container), container)


FOR_ALL = [len, list, bool, copy.copy, copy.deepcopy, json.dumps, sorted, unwrap]
FOR_ALL += [lambda c: pickle.loads(pickle.dumps(c)), lambda c: [*reversed(c)], lambda c: 2 in c]
FOR_SEQUENCES = [
    *(tuple, sum, max, set, lambda c: numpy.array(c).tolist(), lambda c: (lambda *a: a)(*c)),
    *(lambda c: c[-1], lambda c: c[::2], lambda c: c + c, lambda c: 2 * c, lambda c: c.index(2)),
    *(
        lambda c: type(c[:0])([7]) + c,
        lambda c: c.count(1),
        lambda c: c != c[:],
        lambda c: c < c[1:],
    ),
]
FOR_LISTS = [
    *map(and_then, [list.reverse, lambda c: c.pop(0), lambda c: c.remove(1), lambda c: c.sort()]),
    *map(and_then, [lambda c: c.sort(key=lambda n: -n), lambda c: c.extend(c.copy())]),
    *map(and_then, [lambda c: c.__setitem__(0, 9), lambda c: c.insert(1, 5)]),
]
FOR_DICTS = [
    *(dict, lambda c: {**c}, lambda c: [*c.values()], lambda c: [*c.items()], lambda c: c.get("a")),
    *(lambda c: c.get("z", 7), lambda c: c | {"z": 0}, lambda c: {"z": 0} | c, lambda c: c.copy()),
    *map(and_then, [lambda c: c.pop("a"), lambda c: c.pop("z", 7), lambda c: c.popitem()]),
    and_then(lambda c: c.setdefault("b")),
]


@pytest.mark.parametrize(
    ("make", "uses"),
    [
        (list, FOR_SEQUENCES + FOR_LISTS),
        (tuple, [*FOR_SEQUENCES, hash]),
        (lambda items: dict(zip("abc", items, strict=True)), FOR_DICTS),
    ],
)
def test_a_lazy_container_answers_as_a_plain_one(make, uses):
    for number, use in enumerate(FOR_ALL + uses):
        lazy, plain = contain(make([cell(3), 1, cell(2)])), make([3, 1, 2])
        assert isinstance(lazy, type(plain)) and type(lazy) is not type(plain)
        got, expected = use(lazy), use(plain)
        assert got == expected and expected == got, number
        assert repr(unwrap(got)) == repr(expected), number


def test_compiled_code_that_reads_a_list_directly_names_unwrap():
    with pytest.raises(TypeError, match=r"dask_rig\.store\.unwrap"):
        list.sort(contain([cell(2), cell(1)]))
    assert unwrap(Pair(1, contain([cell(2)]))) == Pair(1, [2])
    assert type(unwrap(Pair(1, contain([cell(2)]))).right) is list


def test_only_what_is_taken_out_is_loaded(make_store):
    store = make_store(device=0, jit_unspill=True)
    store["list"] = {"arrays": [full("numba", 1, n) for n in range(3)], "tag": 5}
    assert tiers(store) == {"list": "host"}
    got = store["list"]
    store["alias"] = got["arrays"][1:] * 2
    assert (got["tag"], len(got["arrays"])) == (5, 3)
    del store["list"], got
    assert moves(store, "host-to-device") == 0
    assert total("numba", store["alias"][0]) == MiB and moves(store, "host-to-device") == 1
    del store["alias"]
    gc.collect()
    wait_until(lambda: store.usage()["host"] == store.usage()["device"] == 0)


def test_a_write_is_kept_whether_or_not_the_task_holds_on(make_store):
    store, nines = make_store(device=0, host=0, jit_unspill=True), numpy.full(MiB, 9, "u1")
    store["list"] = [full("numba", 1, 0), full("numba", 1, 0)]
    spill_to_disk(store)
    arrays = store["list"]
    arrays[0].copy_to_device(nines)
    held = arrays[1]
    store.tiers.spill_from_device()
    assert store.usage()["device"] == MiB and arrays[1] is held
    held.copy_to_device(nines)
    del held
    store.tiers.spill_from_device()
    assert store.usage()["device"] == 0
    assert [total("numba", array) for array in arrays] == [9 * MiB] * 2


@pytest.mark.parametrize("is_measured_again", [False, True])
def test_what_a_task_puts_in_a_lazy_container_is_kept(make_store, is_measured_again):
    store = make_store(device=0, jit_unspill=True)
    store["state"] = {"old": full("numba", 1, 1), "new": full("numba", 1, 2), "steps": [0]}
    with store.holding(["state"]):
        store["state"]["steps"].append(1)
        store["state"]["new"] = full("numba", 1, 3)
        store.note_finished(["state"] * is_measured_again)
    sent = deserialize(*serialize(store.outgoing("state"), on_error="raise"))
    spill_to_disk(store)
    assert store.tier_of("state") == "disk" and type(store["state"]) is not dict
    for state in (sent, store["state"]):
        assert [total("numba", state[name]) for name in ("old", "new")] == [MiB, 3 * MiB]
        assert state["steps"] == [0, 1]


def test_parts_that_belong_together_stay_so(make_store):
    store, whole = make_store(device=0, jit_unspill=True), Vector.full(MiB, 1)
    first, second = after_disk(store, [whole, Vector(whole.memory, 8, 8)])
    assert second.pointer == first.pointer + 8
    settings = {"rate": 1}
    back = after_disk(store, [settings, Pair(settings, whole)])
    assert type(back[1]) is Pair and back[1].left is back[0]
    assert type(after_disk(store, Pair(whole, 1))) is Pair


def test_a_lazy_container_inside_another_result_spills_without_loading(make_store):
    store = make_store(device=0, host=0, jit_unspill=True)
    store["weights"] = [Vector.full(MiB, 4)]
    store.tiers.settle()
    store["model"] = Pair("model", store["weights"])
    assert tiers(store) == {"weights": "disk", "model": "disk"}
    assert moves(store, "host-to-device") == 0
    assert total("vector", store["model"].right[0]) == 4 * MiB


@pytest.mark.sim("one", "--memory", "128MiB", "--context-memory", "1MiB")
def test_arguments_are_real_and_lists_of_them_lazy():
    def look(direct, listed, named):
        assert type(direct) is type(listed[1]) is type(named["k"][0]) is Vector
        return total("vector", direct), sum(total("vector", array) for array in listed)

    with running(jit_unspill=True) as (_, client):
        arrays = client.map(full, ["vector"] * 12, [30] * 12, range(12))
        wait(arrays)
        ask(client, "gpu0", spill_to_disk)
        assert on(client, "gpu0", len, arrays) == 12
        assert ask(client, "gpu0", moves, "host-to-device") == 0
        sums = on(client, "gpu0", look, arrays[1], arrays, named={"k": (arrays[2],)})
        assert sums == (30 * MiB, 66 * 30 * MiB)
        del arrays
        wait_until(lambda: ask(client, "gpu0", lambda store: store.tiers.accounting.total) == 0)


@pytest.mark.sim("two")
def test_threads_meet_a_library_for_the_first_time_in_files_from_a_peer():
    def make(byte):
        return [full("numba", 0.25, byte), full("numba", 0.25, byte)]

    def add_up(arrays):
        return sum(total("numba", array) for array in arrays)

    with running(jit_unspill=True, shared_filesystem=True, nthreads=4) as (_, client):
        lists = client.map(make, range(12), workers=["gpu0"])
        wait(lists)
        ask(client, "gpu0", spill_to_disk)
        for _ in range(3):
            sums = client.map(add_up, lists, workers=["gpu1"], pure=False)
            assert [each.result(60) for each in sums] == [n * MiB // 2 for n in range(12)]
            client.restart_workers(["gpu1"])


def test_a_write_is_kept_when_another_holder_of_the_memory_lets_go(make_store):
    store, array = make_store(device=3 * MiB, jit_unspill=True), full("numba", 1, 0)
    store["list"], store["view"] = [array], array[:8]
    del array
    held = store["list"][0]
    store.tiers.spill_from_device()
    held.copy_to_device(numpy.full(MiB, 9, "u1"))
    assert total("numba", store["list"][0]) == 9 * MiB
    del held
    store.tiers.borrowed.close_own()
    assert store.tiers.spill_from_device() and total("numba", store["list"][0]) == 9 * MiB


def test_a_small_container_stays_plain_and_a_large_ones_host_part_is_counted(make_store):
    store = make_store(device=8 * MiB, jit_unspill=True)
    store["small"], store["large"] = {"w": full("numba", 1)}, (full("numba", 3), numpy.ones(MiB))
    assert type(store["small"]) is dict and type(store["large"]) is not tuple
    assert store.usage()["host"] == pytest.approx(8 * MiB, abs=9999)


def test_extending_a_plain_list_in_place_gives_it_real_values():
    collected = alias = [1]
    collected += contain([cell(2)])
    assert collected is alias and alias == [1, 2]
