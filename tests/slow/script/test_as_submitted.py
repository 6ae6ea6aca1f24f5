"""A task runs the script's code as it was when it was submitted, however long it waits."""

import pytest

SCRIPT = """
import dataclasses, enum, functools, gc, multiprocessing, os, pickle, sys, weakref
import dask.array, dask.bag, dask.dataframe, numpy, pandas, toolz
from distributed import Client, Event, get_worker
from dask_rig import LocalRigCluster, gang, map_batches

SCALE, SETTINGS = 0, {"scale": 0}

def helper():
    return SCALE

@functools.cache
def cached():
    return helper()

@functools.lru_cache(maxsize=2)
def from_settings():
    return SETTINGS["scale"]

@functools.cache
def even(n):
    return odd(n - 1) if n else SCALE

@functools.cache
def odd(n):
    return even(n - 1)

@functools.singledispatch
def dispatched(_):
    return None

dispatched.register(int, lambda _: SCALE)

@toolz.curry
def curried(a, b):
    return SCALE

@dataclasses.dataclass(frozen=True)
class Model:
    size: int = 1
    scale = 0

    def read(self):
        return helper()

    @functools.cache
    def read_once(self):
        return SCALE

    def __call__(self, batch):
        return batch + cached()

class Mode(enum.Enum):
    FAST = 1

    def read(self):
        return SCALE

@dataclasses.dataclass
class Point:
    x: int

@functools.cache
def unrelated():
    return os.urandom(8)

class Codec:
    known = []

    def __init_subclass__(cls):
        cls.known.append(cls)

class Zip(Codec):
    pass

class Refused(Exception):
    pass

def refuse():
    raise Refused

class Counter:
    def read(self):
        return cached()

def in_child():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(cached)

def read_all(gate, model, mode):
    return {
        "cache": cached(), "contents": from_settings(), "recursion": even(4),
        "singledispatch": dispatched(1), "curry": curried(1)(2), "method": model.read(),
        "cached method": model.read_once(), "attribute": Model.scale, "enum": mode.read(),
        "child": in_child(), "defined again": again(),
    }

def add_scale(part, _):
    return part + SCALE

def add_cached(model, number):
    return number + model.read_once()

def check(client):
    global SCALE, again
    run = lambda *call: client.submit(*call, pure=False).result(60)
    first, point = run(unrelated), client.submit(Point, 1)
    gate = client.submit(lambda: Event("go").wait(120))
    frame = dask.dataframe.from_pandas(pandas.DataFrame({"x": [0]}), 1)
    tasks, frames, arrays, bags, kept = [], [], [], [], []
    for SCALE in range(3):
        SETTINGS["scale"] = Model.scale = SCALE

        @functools.cache
        def again(scale=SCALE):
            return scale

        tasks.append(client.submit(read_all, gate, Model(), Mode.FAST))
        kept.append(frame.map_partitions(add_scale, dask.delayed(gate), meta=frame))
        frames.append(client.persist(kept[-1]))
        numbers = dask.bag.from_sequence([0]).map(add_scale, dask.delayed(gate))
        bags.append(client.compute(numbers.map(functools.partial(add_cached, Model()))))
        zeros = dask.array.zeros(2, dtype=int)
        arrays.append(client.persist(map_batches(zeros, Model(), on="cpu", meta=zeros)))
    SCALE = 99
    Event("go").set()
    for scale in range(3):
        got = tasks[scale].result(60)
        assert got == dict.fromkeys(got, scale), (scale, got)
        assert arrays[scale].compute().tolist() == [scale] * 2
        assert frames[scale].compute().x.tolist() == [scale]
        assert bags[scale].result(60) == [2 * scale]

    # What has not changed is still one object, and results are of the script's own classes.
    assert run(unrelated) == first and run(lambda p: p == Point(1), point)
    assert run(lambda: (Model(2), Mode.FAST, cached)) == (Model(2), Mode.FAST, cached)
    assert run(lambda _: len(Codec.known), Zip()) == 1 and Codec.known == [Zip]
    assert type(client.submit(refuse).exception(60)) is Refused
    actor = client.submit(Counter, actor=True).result(60)
    SCALE = 7
    assert actor.read().result(60) == 99
    assert Model().read() == 7, "its methods have been replaced by copies"
    assert gang.run(client, lambda: (cached(), Model().read()), size=1, timeout=60) == [(7, 7)]

    # An older version's cache is freed.
    @functools.cache
    def model():
        return Point(SCALE)
    run(lambda: setattr(get_worker(), "old_model", weakref.ref(model())))
    SCALE = 8
    assert run(lambda: model().x) == 8
    assert any(run(lambda: (gc.collect(), get_worker().old_model() is None)[1]) for _ in range(50))

    # A cache that holds an object which was loaded by name follows that object's class.
    saved_model = pickle.dumps(Model())
    for uses_the_name in (False, True):
        @functools.cache
        def load():
            return pickle.loads(saved_model), os.urandom(8)
        read = lambda: (load()[0].read(), load()[1])
        if uses_the_name:
            read = lambda: Model and (load()[0].read(), load()[1])
        for SCALE in (1, 2):
            assert run(read) == run(read) and run(read)[0] == SCALE

    # What plain pickle names is looked up late, so a later definition is refused.
    global Saved
    gate, loads = client.submit(lambda: Event("again").wait(120)), []
    for n in range(2):
        class Saved:
            number = n
        saved = pickle.dumps(Saved())
        loads.append(client.submit(lambda _: pickle.loads(saved).number, gate, pure=False))
    Event("again").set()
    assert "assigned to Saved since this task was submitted" in str(loads[0].exception(60))
    assert loads[1].result(60) == 1

if sys.argv[1:] == ["elsewhere"]:
    check(Client())
else:
    with LocalRigCluster(1, threads_per_worker=2, dashboard_address=None) as cluster:
        with Client(cluster) as client:
            check(client)
"""


@pytest.mark.parametrize("scheduler_is", ["here", "elsewhere"])
def test_waiting_tasks_keep_their_code_and_globals(commands, scheduler_is):
    script = commands.write("main.py", SCRIPT)
    if scheduler_is == "here":
        commands.script(SCRIPT)
    else:
        done = commands.rig("run", "--nprocs", 1, "--nthreads", 2, script, scheduler_is)
        assert done.returncode == 0, done.stderr
