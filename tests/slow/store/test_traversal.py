"""Device arrays are found wherever pickle would find them."""

import collections
import dataclasses
import functools
import gc
import threading
import types

import numpy
import pandas
import pytest
from custom_adapter import Vector, VectorAdapter
from distributed.protocol import deserialize, serialize
from numba import cuda
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from support.libraries import full, total
from support.simulator import MiB, used_memory
from support.stores import after_disk, spill_to_disk

from dask_rig.store import register_adapter
from dask_rig.store.traversal import footprint

pytestmark = pytest.mark.shared_sim("one", "--context-memory", "1MiB")


class Slotted:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner


class Private:
    """It pickles under other names, and leaves its lock and its cache behind."""

    def __init__(self, inner):
        self.inner, self.lock = inner, threading.Lock()

    def __getstate__(self):
        return {"saved": self.inner}

    def __setstate__(self, state):
        self.__init__(state["saved"])


class Wrapper:
    """Plain pickle cannot load this one."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class OnHost(Private):
    def __getstate__(self):
        return self.inner.copy_to_host()

    def __setstate__(self, state):
        self.inner = cuda.to_device(state)


class Row(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))

    def __getnewargs__(self):
        return tuple(self)


class Image(DeviceNDArray):
    pass


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    inner: object


def in_object_array(array):
    holder = numpy.empty(1, object)
    holder[0] = array
    return holder


def on_another_array(array):
    outer = full("numba", 0)
    outer.__class__, outer.mask = Image, array
    return outer


HOLDERS = {
    "attribute": (lambda a: types.SimpleNamespace(inner=a), lambda h: h.inner),
    "slot": (Slotted, lambda h: h.inner),
    "wrapper": (Wrapper, lambda h: h.inner),
    "saved on the host": (OnHost, lambda h: h.inner),
    "own state": (Private, lambda h: h.inner),
    "frozen": (Frozen, lambda h: h.inner),
    "tuple subclass": (lambda a: Row(1, a), lambda h: h[1]),
    "deque": (lambda a: collections.deque([a]), lambda h: h[0]),
    "ordered": (lambda a: collections.OrderedDict(k=a), lambda h: h["k"]),
    "set": (lambda a: {Slotted(a)}, lambda h: next(iter(h)).inner),
    "key": (lambda a: {Slotted(a): 1}, lambda h: next(iter(h)).inner),
    "closure": (lambda a: lambda: a, lambda h: h()),
    "partial": (lambda a: functools.partial(max, [a]), lambda h: h()),
    "exception": (ValueError, lambda h: h.args[0]),
    "object array": (in_object_array, lambda h: h[0]),
    "frame": (lambda a: pandas.DataFrame({"a": in_object_array(a)}), lambda h: h.a.values[0]),
    "subclass": (on_another_array, lambda h: h.mask),
}


def test_any_picklable_holder_is_counted_spilled_and_sent(make_store):
    for jit_unspill in (False, True):
        for name, (wrap, inner) in HOLDERS.items():
            store = make_store(device=2 * MiB, jit_unspill=jit_unspill)
            store["list"] = [wrap(full("numba", 1, 3))]
            cls = type(store["list"][0])
            assert store.usage()["device"] == MiB, name
            assert store.tiers.spill_from_device() and used_memory() == MiB, name
            [back] = after_disk(store, store.pop("list"))
            for holder in (back, deserialize(*serialize(back, on_error="raise"))):
                assert type(holder) is cls and total("numba", inner(holder)) == 3 * MiB, name
            del back, holder
            store.tiers.spill_from_device()


def test_what_cannot_be_pickled_hides_nothing_beside_it(make_store):
    make_store()
    assert footprint([threading.Lock(), (n for n in ()), full("numba", 1)]).device == MiB


def test_a_frame_beside_a_device_array_is_charged_to_the_host(make_store):
    make_store()
    numbers = numpy.arange(MiB)
    frame = pandas.DataFrame({"a": numbers.astype("M8[s]"), "b": pandas.array(numbers, "Int64")})
    assert footprint((full("numba", 1), frame)).host == pytest.approx(17 * MiB, rel=0.01)


def test_results_that_refer_to_a_resident_model_get_it_back(make_store):
    store, model = make_store(), full("numba", 8)
    store.update({n: [Slotted(model), full("numba", 1, n)] for n in range(4)})
    spill_to_disk(store)
    assert [store[n][0].inner is model for n in range(3)] == [True] * 3
    assert [total("numba", store[n][1]) for n in range(4)] == [n * MiB for n in range(4)]


def test_a_chain_of_tied_results_starts_no_collection(make_store):
    store, weights = make_store(), full("numba", 1)
    gc.disable()
    before = gc.get_stats()[2]["collections"]
    for step in range(9):
        store[step] = [weights, Slotted(weights)]
        store.pop(step - 1, None)
    store.close()
    assert gc.get_stats()[2]["collections"] == before


def test_a_search_ends_however_the_value_is_made(make_store):
    class Endless:
        def __reduce__(self):
            return Endless, (Endless(),)

    make_store()
    cycle = [Endless(), full("numba", 1)]
    cycle.append(cycle)
    assert footprint(cycle).device == MiB


def test_a_container_of_values_that_spill_themselves_is_not_charged_to_the_host(make_store):
    """As cuDF's frames do with enable_cudf_spill."""

    class Managed(Vector):
        def __sizeof__(self):
            return self.size

    class ManagedAdapter(VectorAdapter):
        def handles(self, cls):
            return cls is Managed

        def spills_itself(self, value):
            return True

    register_adapter(ManagedAdapter)
    store = make_store()
    store["parts"] = {"parts": [Slotted(Managed.full(MiB, 1)), Managed.full(MiB, 2)]}
    assert store.usage()["host"] < 2000 and store.usage()["device"] == 0
    assert store.size_of("parts") >= 2 * MiB
