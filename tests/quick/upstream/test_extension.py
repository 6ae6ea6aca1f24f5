"""The scheduler extension, on real schedulers and workers in this process."""

import asyncio
import contextlib
import functools
import pickle
import sys

import pytest
from distributed import Client, Scheduler, Worker
from support.workers import LOOPBACK, OurWorker

from dask_rig import __version__, extension, monitor
from dask_rig.extension import ExtensionError, Requirement
from dask_rig.monitor.observer import Observer, status_in

OBSERVER = "monitor.observer:Observer"


class Counter(extension.Part):
    name = "counter"
    tick_seconds = 0.001

    def __init__(self, scheduler, wanted=0):
        super().__init__(scheduler)
        self.wanted, self.joined, self.ticked = wanted, [], asyncio.Event()

    def handlers(self):
        return {f"ask_{self.name}": lambda: self.joined}

    def tick(self):
        self.ticked.set()

    def add_worker(self, scheduler, worker):
        self.joined.append(worker)

    def workers_wanted(self, seconds):
        return round(self.wanted / seconds)


class OtherCounter(Counter):
    name = "other"


def on_a_loop(test):
    return functools.wraps(test)(lambda **given: asyncio.run(asyncio.wait_for(test(**given), 120)))


@contextlib.asynccontextmanager
async def stock(**options):
    async with (
        Scheduler(**LOOPBACK, **options) as scheduler,
        Client(scheduler.address, asynchronous=True, set_as_default=False) as client,
    ):
        yield scheduler, client


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@on_a_loop
async def test_a_part_works_whether_it_came_before_or_after_the_start():
    scheduler = Scheduler(**LOOPBACK)
    early = extension.install(scheduler, Counter, 10)
    async with scheduler, Client(scheduler.address, asynchronous=True) as client:
        assert await extension.has(client.scheduler, "counter")
        assert not await extension.has(client.scheduler, "other")
        late = extension.install(scheduler, OtherCounter, 30)
        assert extension.install(scheduler, Counter, 99) is early
        await early.ticked.wait(), await late.ticked.wait()
        assert await client.scheduler.adaptive_target(target_duration="2s") == 15
        async with Worker(scheduler.address, **LOOPBACK) as worker:
            assert list(await client.scheduler.ask_other()) == early.joined == [worker.address]
        await client.restart()
        assert await extension.has(client.scheduler, "other")


@on_a_loop
async def test_clients_install_a_part_once_even_where_functions_may_not_be_run():
    async with stock(blocked_handlers=["run_function"]) as (scheduler, client):
        assert await extension.installed(client.scheduler) is None
        await asyncio.gather(
            *(extension.ensure_installed(client.scheduler, Observer) for _ in "ab")
        )
        assert list((await extension.installed(client.scheduler))["parts"]) == [Observer.name]
        assert (await client.scheduler.rig_status())["scheduler"] == scheduler.address
        with pytest.raises(ExtensionError, match="is not a part"):
            await client.scheduler.rig_install_part(path="errors:RigError")


@on_a_loop
async def test_a_graph_installs_what_it_requires():
    async with stock() as (scheduler, client), Worker(scheduler.address, **LOOPBACK):
        assert OBSERVER in await client.submit(repr, Requirement(OBSERVER))
        assert extension.find(scheduler, Observer)


def test_a_scheduler_without_dask_rig_is_named_as_the_cause(commands):
    source = "import sys; sys.modules['dask_rig'] = None\n"
    source += "from distributed.cli.dask_scheduler import main; main()"
    flags = ["--host", "127.0.0.1", "--port", "0", "--dashboard-address", "127.0.0.1:0"]
    file = commands.write("scheduler.json", "")
    file.unlink()
    commands.start(sys.executable, "-c", source, *flags, "--no-dashboard", "--scheduler-file", file)

    @on_a_loop
    async def join():
        async with (
            Client(scheduler_file=str(file), asynchronous=True, timeout=100) as client,
            OurWorker(client.scheduler.address, **LOOPBACK),
        ):
            assert await client.submit(abs, -1) == 1
            with pytest.raises(ExtensionError, match=r"cannot load dask-rig .*; install dask-rig"):
                await extension.ensure_installed(client.scheduler, Observer)

    join()


@on_a_loop
async def test_another_version_of_the_scheduler_is_refused_by_clients_and_workers():
    async with stock() as (scheduler, client):
        await client.set_metadata(extension.NAME, {"version": "9.0", "parts": [Observer.name]})
        both = f"has dask-rig {__version__}, and the scheduler has 9.0; install the same"
        with pytest.raises(ExtensionError, match=f"this program {both}"):
            await extension.ensure_installed(client.scheduler, Observer)
        assert not await extension.has(client.scheduler, Observer.name)
        with pytest.raises(RuntimeError) as failure:
            await OurWorker(scheduler.address, name="late", **LOOPBACK)
        assert f"worker late {both}" in str(failure.value.__cause__)
        assert not scheduler.workers
        await client.set_metadata(extension.NAME, {"version": "9.0", "parts": []})
        async with OurWorker(scheduler.address, **LOOPBACK):
            assert scheduler.workers


@on_a_loop
async def test_another_version_of_a_worker_or_of_a_graph_is_refused(monkeypatch):
    async with stock() as (scheduler, client):
        async with OurWorker(scheduler.address, name="early", **LOOPBACK) as worker:
            extra = scheduler.workers[worker.address].extra
            assert extra[extension.VERSION_KEY] == __version__
            extra[extension.VERSION_KEY] = "9.0"
            with pytest.raises(ExtensionError, match=r"worker early has dask-rig 9\.0, and the"):
                await extension.ensure_installed(client.scheduler, Observer)
        with monkeypatch.context() as patched:
            patched.setattr(extension, "__version__", "9.0")
            pickled = pickle.dumps(Requirement(OBSERVER))
        with pytest.raises(ExtensionError, match=r"the client has dask-rig 9\.0, and the sched"):
            pickle.loads(pickled)
        assert not extension.find(scheduler, Observer)


@on_a_loop
async def test_a_worker_that_closes_itself_on_an_error_is_a_fault_and_one_that_is_closed_is_not():
    async with stock() as (scheduler, _):
        monitor.attach(scheduler)
        async with Worker(scheduler.address, name="closed", **LOOPBACK):
            pass
        async with Worker(scheduler.address, name="broken", **LOOPBACK) as worker:
            with pytest.raises(TypeError):
                await worker.gather_dep("nowhere")
        await until(lambda: not scheduler.workers)
        [fault] = status_in(scheduler)["faults"]
        assert fault["text"] == "worker broken closed itself (worker-gather_dep-fail-hard)"


@on_a_loop
async def test_a_worker_joins_a_scheduler_that_may_not_be_asked_for_its_version():
    async with (
        stock(blocked_handlers=["get_metadata"]) as (scheduler, _),
        OurWorker(scheduler.address, **LOOPBACK) as worker,
    ):
        assert list(scheduler.workers) == [worker.address]


@on_a_loop
async def test_the_monitor_replaces_nothing_that_schedules():
    async with stock() as (scheduler, _):
        owners = [scheduler, scheduler.rpc, scheduler.plugins["shuffle"]]
        tables = [scheduler.handlers, scheduler.stream_handlers, *map(vars, owners)]
        before, policies = list(map(dict, tables)), set(scheduler.extensions["amm"].policies)
        monitor.attach(scheduler)
        changed = {
            name
            for table, earlier in zip(tables, before, strict=True)
            for name, value in table.items()
            if value is not earlier.get(name)
        }
        assert changed == {"heartbeat_worker", "rig_status", "rig_install_part"}
        assert scheduler.extensions["amm"].policies == policies
