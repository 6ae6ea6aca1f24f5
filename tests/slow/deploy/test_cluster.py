"""LocalRigCluster and RigWorker, as Dask programs use them."""

import asyncio
import logging
import os
import socket
import threading
import time
import urllib.request

import dask.config
import numpy
import psutil
import pytest
from distributed import Client, Nanny, NannyPlugin, Scheduler, Worker, WorkerPlugin, get_worker
from support.clusters import events, on, on_each, running, wait_replaced, workers
from support.processes import titled, wait_until

from dask_rig import LaunchError, LocalRigCluster, OptionError, RigError, RigWorker, here, probe


def test_a_cluster_end_to_end(tmp_path):
    class Flavoured(Worker):
        def __init__(self, *args, flavour, **kwargs):
            self.flavour = flavour
            super().__init__(*args, **kwargs)

    class Marker(WorkerPlugin):
        def setup(self, worker):
            worker.marked_as = here().name

    options = {"worker_class": Flavoured, "flavour": "mint", "plugins": [Marker()]}
    with (
        dask.config.set({"temporary-directory": str(tmp_path)}),
        running(n_workers=2, resources={"SSD": 1}, **options) as (cluster, client),
    ):
        assert client.submit(sum, [1, 2], resources={"SSD": 1}).result() == 3
        described = on_each(client, lambda: (get_worker().flavour, get_worker().marked_as))
        assert described == {"cpu0": ("mint", "cpu0"), "cpu1": ("mint", "cpu1")}
        assert sorted(client.run(here).values(), key=lambda slot: slot.name) == cluster.slots
        for name, info in workers(client).items():
            assert info["memory_limit"] == probe().usable_memory // 2
            assert info["local_directory"].startswith(str(tmp_path))
            title = " ".join(psutil.Process(cluster.workers[name].pid).cmdline()).strip()
            assert title == f"dask-rig worker [{name}]"
            assert f"[{name}]" in cluster.get_logs()[info["address"]]
        assert len(titled("dask-rig template")) == 1
        ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
        listening = [c for p in ours for c in p.net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        assert "LocalRigCluster" in cluster._repr_html_()

        before = on_each(client, os.getpid)
        client.restart()
        after = on_each(client, os.getpid)
        assert before.keys() == after.keys() and not set(before.values()) & set(after.values())
        assert not client.get_events("dask-rig")
    assert not list(tmp_path.glob("dask-scratch-space/worker-*"))


def test_the_profiler_rests_while_idle_and_still_sees_tasks():
    def is_sampling(dask_worker):
        return dask_worker.periodic_callbacks["profile"].is_running()

    with (
        dask.config.set({"distributed.worker.profile.enabled": True}),
        running(n_workers=1) as (_, client),
    ):
        wait_until(lambda: not any(client.run(is_sampling).values()))
        assert client.submit(lambda: (time.sleep(0.2), is_sampling(get_worker()))).result()[1]


def test_here_outside_a_worker():
    with pytest.raises(RigError, match="outside a dask-rig worker"):
        here()


def test_asynchronous_use_and_adapting():
    async def eventually(condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.02)

    async def main():
        options = {"asynchronous": True, "dashboard_address": None, "memory_limit": "1GB"}
        async with (
            LocalRigCluster(0, threads_per_worker=1, **options) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            assert not cluster.workers
            cluster.adapt(maximum=3, interval="50ms", wait_count=2, target_duration="100ms")
            futures = client.map(time.sleep, [0.1] * 60, pure=False)
            await eventually(lambda: len(cluster.scheduler.workers) == 3)
            await client.gather(futures)
            del futures
            await eventually(lambda: not cluster.workers and not titled("dask-rig worker"))
            assert await client.submit(abs, -1) == 1

    asyncio.run(main())


def test_scaling_down_moves_data_first():
    with running(n_workers=3) as (cluster, client):
        futures = client.scatter(list(range(30)))
        assert len({tuple(held) for held in client.who_has(futures).values()}) == 3
        cluster.scale(1)
        wait_until(lambda: len(titled("dask-rig worker")) == 1)
        assert client.gather(futures) == list(range(30))


def test_scaling_back_and_forth_then_restarting():
    """A stale lost-worker timer would close a worker of the same name while it restarts."""
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1s"}),
        running(n_workers=2) as (cluster, client),
    ):
        for count in (1, 2, 0, 2):
            cluster.scale(count)
            wait_until(lambda count=count: len(workers(client)) == count)
        deadline = time.monotonic() + 4
        while time.monotonic() < deadline:
            client.restart(timeout=30)
            assert set(on_each(client, os.getpid)) == {"cpu0", "cpu1"}


def test_scaling_down_does_not_wait_for_a_slow_start_or_mind_an_actor(tmp_path):
    class Counter:
        count = 0

    slow = f"import os, time\nif os.path.exists({str(tmp_path / 'slow')!r}): time.sleep(600)\n"
    with running(n_workers=2, memory_limit="1GB", preload=slow) as (cluster, client):
        actor = client.submit(Counter, actor=True, workers=["cpu1"])
        actor.result()
        futures = client.scatter(list(range(10)), workers=["cpu1"])
        (tmp_path / "slow").touch()
        cluster.scale(numpy.int64(3))
        wait_until(lambda: len(titled("dask-rig worker")) == 3)
        cluster.scale(1)
        wait_until(lambda: len(titled("dask-rig worker")) == 1, 15)
        assert client.gather(futures) == list(range(10))
        assert not client.get_events("dask-rig")
    with pytest.raises(LaunchError, match="closed"):
        cluster.scale(2)


def test_a_scheduler_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(LaunchError, match=f"already in use.*{port}"):
            LocalRigCluster(1, scheduler_port=port, dashboard_address=None)


@pytest.mark.parametrize("at_once", [True, False])
def test_a_retired_worker_is_refilled_by_scale(at_once):
    with running(n_workers=2) as (cluster, client):
        address = workers(client)["cpu0"]["address"]
        client.retire_workers([address])
        if not at_once:
            wait_until(lambda: list(cluster.worker_spec) == ["cpu1"])
            assert len(titled("dask-rig worker")) == 1
        cluster.scale(2)
        wait_replaced(client, "cpu0", address)
        assert set(workers(client)) == {"cpu0", "cpu1"}


def test_nanny_plugins_and_a_nanny_class():
    class Tagging(Nanny):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.env["TAG"] = "from the class"

    class Noting(NannyPlugin):
        def setup(self, nanny):
            nanny.noted = True

    with running(n_workers=1, worker_class=Tagging) as (_, client):
        client.register_plugin(Noting())
        assert list(client.run(lambda dask_worker: dask_worker.noted, nanny=True).values()) == [
            True
        ]
        assert on(client, "cpu0", os.getenv, "TAG") == "from the class"


class Refusing(WorkerPlugin):
    def setup(self, worker):
        if worker.name == "cpu1":
            raise KeyError("only this worker fails")


@pytest.mark.parametrize(
    ("options", "complaint", "cause"),
    [
        ({"plugins": [Refusing()]}, "worker cpu1 failed to start: KeyError: 'only this", KeyError),
        ({"pre_import": "no_such_module"}, "No module named 'no_such_module'", ImportError),
        ({"preload": "import os; os._exit(3)"}, "exited with status 3 while starting", type(None)),
        ({"preload": "import time; time.sleep(99)", "start_timeout": 4}, "within 4", type(None)),
        ({"local_directory": "/proc/nowhere"}, "/proc/nowhere", OSError),
    ],
)
def test_a_worker_that_cannot_start_fails_the_launch(tmp_path, options, complaint, cause):
    with pytest.raises(LaunchError, match=complaint) as raised:
        LocalRigCluster(2, dashboard_address=None, **{"local_directory": tmp_path, **options})
    if "start_timeout" in options:
        assert not list(tmp_path.glob("*/worker-*"))
    assert isinstance(raised.value.__cause__, cause)
    assert not titled("dask-rig")


def test_an_argument_that_cannot_be_pickled():
    with pytest.raises(OptionError, match="cannot be sent to a worker"):
        LocalRigCluster(1, dashboard_address=None, data=(dict, {"lock": threading.Lock()}))


def test_a_failure_on_scaling_up_reaches_whoever_waits():
    with running(n_workers=1, memory_limit="1GB", plugins=[Refusing()]) as (cluster, client):
        cluster.scale(2)
        with pytest.raises(LaunchError, match="only this worker fails"):
            client.wait_for_workers(2, timeout=60)
        wait_until(lambda: events(client, "worker-given-up"))
        assert list(on_each(client, os.getpid)) == ["cpu0"]


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: LocalRigCluster(host="127.0.0.1", interface="lo"), "host and interface"),
        (lambda: LocalRigCluster(interface="nope0"), "no interface 'nope0'"),
        (lambda: LocalRigCluster(protocol="pigeon"), "unknown protocol"),
        (lambda: LocalRigCluster(gpus=[99]), "GPU"),
        (lambda: RigWorker(), "no scheduler address"),
        (lambda: RigWorker("tcp://127.0.0.1"), "bad scheduler address"),
        (lambda: RigWorker("tls://127.0.0.1:1"), "needs TLS"),
        (lambda: RigWorker("127.0.0.1:1", n_workers=0), "no workers"),
    ],
)
def test_impossible_requests_start_nothing(make, complaint):
    before = psutil.Process().children()
    with pytest.raises(OptionError, match=complaint):
        make()
    assert psutil.Process().children() == before


def test_the_dashboard_is_on_loopback_by_default():
    with LocalRigCluster(0) as cluster:
        assert cluster.scheduler.http_server.address == "127.0.0.1"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"Dask" in opener.open(cluster.dashboard_link, timeout=60).read()


def test_rig_worker_blocks_outside_a_loop(scheduler):
    address = scheduler.scheduler.address
    with (
        RigWorker(address, n_workers=2, dashboard=False, silence_logs=logging.ERROR),
        RigWorker(address, workers=[{"nthreads": 3, "name": "wide"}], dashboard=False),
    ):
        listing = workers(scheduler)
        assert len(listing) == 3 and listing["wide"]["nthreads"] == 3
    assert not titled("dask-rig")


def test_rig_worker_finishes_with_its_scheduler():
    async def main():
        async with Scheduler(host="127.0.0.1", dashboard_address="127.0.0.1:0") as scheduler:
            worker = await RigWorker(scheduler.address, n_workers=2, dashboard=False)
            assert len(scheduler.workers) == 2
        await asyncio.wait_for(worker.finished(), 30)
        assert not titled("dask-rig")

    asyncio.run(main())


def test_from_a_notebook(tmp_path):
    from jupyter_client.manager import start_new_kernel

    manager, kernel = start_new_kernel(cwd=str(tmp_path))

    def cell(source):
        reply = kernel.execute_interactive(source, timeout=120, output_hook=lambda _: None)
        assert reply["content"]["status"] == "ok", reply["content"]

    try:
        cell("from dask_rig import LocalRigCluster, RigWorker\nfrom distributed import Client")
        cell("cluster = LocalRigCluster(1, dashboard_address=None)\ncluster")
        cell("client = Client(cluster)")
        cell("def double(x):\n    return 2 * x")
        cell("pids = client.run(__import__('os').getpid)")
        manager.interrupt_kernel()
        cell(
            "def in_children():\n"
            "    import multiprocessing\n"
            "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
            "        return pool.map(double, [1, 2])\n"
            "assert client.submit(in_children).result() == [2, 4]\n"
            "assert client.run(__import__('os').getpid) == pids"
        )
        cell(
            "with RigWorker(cluster, n_workers=1, dashboard=False):\n"
            "    assert len(client.nthreads()) == 2"
        )
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()


def test_with_tls_a_workers_http_server_stays_on_loopback():
    def http_host(dask_worker):
        return dask_worker.ip, dask_worker.http_server.address

    with running(n_workers=1, host="127.0.0.2", security=True) as (_, client):
        assert list(client.run(http_host).values()) == [("127.0.0.2", "127.0.0.1")]
