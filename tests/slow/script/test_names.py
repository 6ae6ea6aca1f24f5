"""What pickle sends by name is found in workers, ranks and their children."""

DEFINITIONS = """
import dataclasses, enum, functools, io, multiprocessing, os, pickle, socket, sys, threading, typing
import cloudpickle, numpy, toolz
from distributed import Client

with open("top-level-runs", "a") as runs:
    runs.write("x")

LOCK, CONNECTION, LOADED = threading.Lock(), socket.socket(), []
Pair = typing.NamedTuple("Pair", [("left", int), ("right", int)])
UserId, T = typing.NewType("UserId", int), typing.TypeVar("T")

class Colour(enum.Enum):
    RED = 1

class Missing:
    def __reduce__(self):
        return "MISSING"

MISSING = Missing()

@dataclasses.dataclass(frozen=True)
class Model(typing.Generic[T]):
    factor: int

    @functools.lru_cache(maxsize=4)
    def weights(self):
        return os.urandom(8)

    class Layer:
        @staticmethod
        @functools.cache
        def size():
            return 7

@functools.singledispatch
def kind(_):
    return "other"

kind.register(Model, lambda _: "model")

@functools.cache
def model():
    with LOCK:
        LOADED.append(kind(Model(1)))
    return os.urandom(8)

@functools.cache
def loaded():
    return LOADED

@functools.lru_cache(maxsize=None, typed=True)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

@functools.cache
def main(connected=False):
    return CONNECTION.fileno() if connected else "the script's main"

@toolz.curry
def add(a, b):
    return a + b

def double(x):
    return 2 * x

@dataclasses.dataclass(slots=True)
class Step:
    function: "typing.Callable"
    colour: "Colour | None" = None

def f():
    pass

@functools.cache
def steps():
    return Step(double), Step(f)

def predict(_):
    # Or two threads could each fill a cache.
    with vars(threading).setdefault("ONE_AT_A_TIME", threading.Lock()):
        return os.getpid(), model(), Model(2).weights()

def use_all(missing=MISSING):
    return fibonacci(60), add(1)(2), missing is MISSING, Model.Layer.size(), UserId(4), main()

ALL = 1548008755920, 3, True, 7, 4, "the script's main"
SAVED = pickle.dumps([Model(3), Pair(1, 2), Colour.RED, MISSING, T, UserId, fibonacci])

def load_and_save(saved):
    loaded = pickle.loads(saved)
    assert isinstance(loaded[0], Model) and loaded[2] is Colour.RED and loaded[3] is MISSING
    return pickle.dumps([*loaded, double])

def check(saved):
    assert pickle.loads(saved) == [*pickle.loads(SAVED), double]

def error_of(future):
    return str(future.exception(60))

def in_children(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.map(fibonacci, [10]) == [55] and pool.apply(use_all) == ALL
        assert pool.apply(predict, [0]) == pool.apply(predict, [1])
        assert pool.apply(toolz.identity, [MISSING]) is MISSING
        assert type(pool.apply(pickle.loads, [SAVED])[0]) is Model
        return pool.apply(load_and_save, [SAVED])

def use(client):
    assert client.submit(pickle.loads, SAVED).result(60) == pickle.loads(SAVED)
    seen = set(client.gather(client.map(predict, range(30))))
    assert len(seen) == len({pid for pid, *_ in seen})
    assert client.submit(kind, Model(1)).result() == "model"
    assert client.submit(lambda: model).result() is model
    assert client.submit(use_all).result() == ALL
    assert client.gather(client.map(add(1), [1]) + client.map(fibonacci, [10])) == [2, 55]
    assert client.submit(typing.get_type_hints, Step).result()["colour"] == Colour | None
    assert client.submit(lambda: MISSING).result() is MISSING
    assert set(client.run(main).values()) == {"the script's main"}
    assert client.run_on_scheduler(lambda: main()) == "the script's main"
    check(client.submit(load_and_save, SAVED).result())
    # Three copies of each function meet: the task's, its input's and the cached function's.
    other = client.submit(lambda: [double, f])
    saved = client.submit(lambda other: pickle.dumps([double, f, *other, *steps()]), other)
    assert pickle.loads(saved.result()) == [double, f] * 2 + [*steps()]
    # Dask sends a large array with plain pickle, even if it holds the script's objects.
    models = client.scatter(numpy.array([Model(n) for n in range(200)]))
    assert client.submit(lambda models: models[::-1], models).result()[0] == Model(199)
"""


def run(commands, source, *arguments):
    output = commands.script(DEFINITIONS + source, *arguments)
    assert (commands.folder / "top-level-runs").read_text() == "x"
    return output


ON_THIS_HOST = """
import joblib, pytest
from dask_rig import LocalRigCluster, OptionError, gang

def in_joblib():
    calls = [joblib.delayed(use_all)(), joblib.delayed(pickle.loads)(SAVED)]
    used, (loaded, *_) = joblib.Parallel(2, backend="loky")(calls)
    joblib.dump(loaded, "model.joblib")
    return used

def in_rank():
    global LOADED
    LOADED = ["set in the rank"]
    with LOCK:
        assert kind(Model(1)) == "model"
    return use_all(), loaded(), load_and_save(SAVED), in_children("spawn")

with LocalRigCluster(2, threads_per_worker=2, dashboard_address=None) as cluster:
    client = Client(cluster)
    use(client)
    for saved in client.gather(client.map(in_children, ["fork", "spawn", "forkserver"])):
        check(saved)
    assert client.submit(in_joblib).result() == ALL and joblib.load("model.joblib") == Model(3)
    [(used, in_globals, *both)] = gang.run(client, in_rank, size=1, timeout=60)
    assert (used, in_globals) == (ALL, ["set in the rank"])
    list(map(check, both))
    with pytest.raises(OptionError, match="cannot be pickled"):
        gang.run(client, print, LOCK)

    error = error_of(client.submit(main, True))
    assert "global 'CONNECTION' cannot be sent" in error and "inside the function" in error
    error = error_of(client.submit(pickle.loads, b"c__main__\\nCONNECTION\\n."))
    assert "it cannot be pickled" in error
    error = error_of(client.submit(pickle.loads, b"c__main__\\njson\\n."))
    assert "no connected script" in error and "in a module" in error

    client.restart()
    assert client.submit(use_all).result() == ALL
    assert client.submit(pickle.loads, SAVED).result(60) == pickle.loads(SAVED)
    client.close()
"""


def test_names_resolve_in_workers_ranks_and_children(commands):
    run(commands, ON_THIS_HOST)


BESIDE_A_STOCK_SCHEDULER = """
import subprocess
from distributed import LocalCluster

with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
    client = Client(cluster)
    command = [sys.executable, "-m", "dask_rig", "worker", "--no-dashboard", "--nprocs", "1"]
    with subprocess.Popen([*command, cluster.scheduler_address]) as launcher:
        try:
            client.wait_for_workers(1, timeout=60)
            use(client)
        finally:
            client.retire_workers(list(client.nthreads()))
            launcher.terminate()
"""


def test_a_script_that_made_a_stock_scheduler_need_not_import_dask_rig(commands):
    run(commands, BESIDE_A_STOCK_SCHEDULER)


def test_the_run_command_asks_its_script(commands):
    script = commands.write("main.py", f"{DEFINITIONS}\nuse(Client())")
    done = commands.rig("run", "--nprocs", 1, script)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def test_a_scheduler_on_another_host_asks_over_tls(commands, sshd):
    source = f"""
from dask_rig.ssh import SSHCluster

hosts = [{{"host": "127.0.0.1", "remote_python": {sshd.python("a", 0)!r}, "nprocs": 1}}]
with SSHCluster(hosts, {sshd.connect_options!r}, dashboard_address=None) as cluster:
    assert cluster.scheduler_address.startswith("tls://")
    with Client(cluster) as client:
        use(client)
"""
    run(commands, source)


def test_a_notebook_may_define_a_name_again(commands):
    source = """
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()

        def cell(code):
            shell.run_cell(code).raise_error()

        cell('''
        import functools, os, pickle
        from dask_rig import LocalRigCluster
        from distributed import Client
        cluster = LocalRigCluster(1, threads_per_worker=1, dashboard_address=None)
        client, SETTINGS = Client(cluster), {}
        ask = lambda *call: client.submit(*call, pure=False).result(60)
        @functools.cache
        def kept():
            return os.urandom(8)
        first = ask(kept)
        ''')
        for n in range(20):
            cell(f'''
        SETTINGS["n"] = {n}
        @functools.cache
        def model():
            return {n}, SETTINGS["n"]
        class Scaler:
            factor = {n}
        assert ask(lambda saved: pickle.loads(saved).factor, pickle.dumps(Scaler())) == {n}
        assert ask(lambda: model()) == ({n}, {n}) and ask(kept) == first
        ''')
        cell("client.close(); cluster.close()")
    """
    commands.script(source)


def test_a_client_that_only_connects(commands, scheduler):
    """Until it imports dask_rig, only what has come by value is found by name."""
    address = scheduler.scheduler.address
    commands.worker(address, "--nprocs", 1)
    source = """
client = Client(sys.argv[1])
client.wait_for_workers(1, timeout=60)
error = error_of(client.submit(pickle.loads, pickle.dumps(Colour.RED)))
assert "'Colour' cannot be had" in error and "import dask_rig in the script" in error, error
saved = client.submit(lambda value: pickle.dumps([value, double]), Pair(1, 2)).result()
assert pickle.loads(saved) == [Pair(1, 2), double]

from dask_rig import gang
use(client)
assert gang.run(client, use_all, timeout=60) == [ALL]
check(gang.run(client, load_and_save, SAVED, timeout=60)[0])
"""
    run(commands, source, address)


def test_a_task_gets_the_names_of_the_script_that_submitted_it(commands, scheduler):
    address = scheduler.scheduler.address
    source = """
        import pickle, subprocess, sys
        from dask_rig import RigWorker
        from distributed import Client

        class Model:
            owner = sys.argv[2]

        def owner(client):
            saved = pickle.dumps(Model())
            return client.submit(lambda: pickle.loads(saved).owner, pure=False).result(60)

        with Client(sys.argv[1]) as client:
            if Model.owner == "second":
                sys.exit(owner(client) != "second")
            with RigWorker(sys.argv[1], n_workers=1, dashboard=False):
                assert owner(client) == "first"
                subprocess.run([sys.executable, __file__, sys.argv[1], "second"], check=True)
                assert owner(client) == "first"
    """
    commands.script(source, address, "first")
