"""SIGTERM and lifetimes hand results over before workers leave."""

import asyncio
import contextlib
import ctypes
import os
import signal
import threading
import time

import dask.array
import numpy
import psutil
import pytest
from distributed import Client, Event, LocalCluster, Reschedule, get_worker, secede, wait
from distributed.core import Status
from support.clusters import events, pid_of, running, wait_replaced, workers
from support.processes import Commands, wait_gone, wait_until


class NeverArrives:
    """Takes for ever to send from a worker."""

    def __reduce__(self):
        if "_DASK_RIG_SLOT" in os.environ:
            time.sleep(600)
        return NeverArrives, ()

    def __sizeof__(self):
        return 2**30  # So that Dask serialises it off the event loop.


def host(commands, client, name, count, *flags):
    address = client.scheduler.address
    return commands.worker(address, "--nprocs", count, "--name", name, *flags)


def scatter_over(client, names):
    return [client.scatter([f"{name}-{n}" for n in range(5)], workers=[name]) for name in names]


def assert_intact(client, names, scattered):
    assert client.gather(scattered) == [[f"{name}-{n}" for n in range(5)] for name in names]


@pytest.fixture(scope="module")
def shared_scheduler(tmp_path_factory):
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with (
        LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **settings) as cluster,
        Commands(tmp_path_factory.mktemp("staying")) as commands,
    ):
        address = cluster.scheduler_address
        staying = commands.worker(address, "--nprocs", 1, "--name", "staying")
        staying.wait_for("all workers have joined")
        yield cluster


@pytest.fixture
def shared(shared_scheduler):
    """A new client of a scheduler that has one worker, "staying"."""
    with Client(shared_scheduler) as client:
        wait_until(lambda: list(workers(client)) == ["staying"])
        yield client


@pytest.mark.parametrize("everyone", [False, True], ids=["launcher", "every process"])
def test_sigterm_moves_results_to_another_host(commands, shared, everyone):
    record = """
def dask_setup(worker):
    import atexit
    atexit.register(lambda: print(f"received {len(worker.transfer_incoming_log)}"))
"""
    leaving = host(commands, shared, "leaving", 3, "--preload", record)
    shared.wait_for_workers(4, timeout=60)
    leaving.wait_for("all workers have joined")
    names = [f"leaving-{n}" for n in range(3)]
    scattered = scatter_over(shared, names)

    def finishes_during_the_drain():
        Event(f"started-{everyone}").set()
        while get_worker().status.name == "running":
            time.sleep(0.01)
        time.sleep(0.5)
        return get_worker().name

    running_task = shared.submit(finishes_during_the_drain, workers=["leaving-0"])
    assert Event(f"started-{everyone}").wait(30)
    tree = psutil.Process(leaving.pid).children(recursive=True)
    for process in [*(tree if everyone else []), leaving]:
        process.terminate()
    assert leaving.wait(25) == 0, leaving.output
    wait_gone(tree, 0)
    assert list(workers(shared)) == ["staying"]
    assert_intact(shared, names, scattered)
    assert running_task.result(timeout=10) == "leaving-0"
    assert leaving.output.count("received 0") == 3


@pytest.mark.filterwarnings("ignore:worker alone-0 left with the only copy of 5 scattered")
def test_with_nobody_to_hand_over_to_it_exits_without_waiting(commands, scheduler):
    alone = host(commands, scheduler, "alone", 2, "--drain-timeout", "10m")
    alone.wait_for("all workers have joined")
    held = (
        scatter_over(scheduler, ["alone-0"]),
        scheduler.submit(lambda: (Event("started").set(), time.sleep(600))),
    )
    assert Event("started").wait(30)
    alone.terminate()
    assert alone.wait(20) == 0
    assert scheduler.cluster.scheduler.tasks[held[1].key].suspicious == 0
    (loss,) = events(scheduler, "data-lost")
    assert set(loss["scattered"]) == {future.key for future in held[0][0]}


@pytest.mark.parametrize("second_signal", [False, True])
def test_a_drain_that_cannot_finish_is_cut_short(commands, shared, second_signal):
    timeout = "10m" if second_signal else "2s"
    leaving = host(commands, shared, "leaving", 1, "--drain-timeout", timeout)
    shared.wait_for_workers(2, timeout=60)
    leaving.wait_for("all workers have joined")
    stuck = shared.submit(NeverArrives, workers=["leaving"])
    wait(stuck)
    tree = psutil.Process(leaving.pid).children(recursive=True)
    leaving.terminate()
    if second_signal:
        wait_until(lambda: workers(shared)["leaving"]["status"] == "closing_gracefully")
        assert leaving.poll() is None
        leaving.send_signal(signal.SIGTERM)
    assert leaving.wait(20) == 0
    wait_gone(tree, 0)
    assert second_signal or "results held only by leaving may be lost" in leaving.output


def test_workers_whose_lifetime_is_over_leave_together(commands, shared):
    earlier = len(events(shared, "worker-draining"))
    brief = host(commands, shared, "brief", 2, "--lifetime", "4s")
    brief.wait_for("all workers have joined")
    scattered = scatter_over(shared, ["brief-0", "brief-1"])
    assert brief.wait(40) == 0, brief.output
    assert_intact(shared, ["brief-0", "brief-1"], scattered)
    assert len(events(shared, "worker-draining")) == earlier + 2


def test_a_lifetime_restart_keeps_the_slot_and_the_data():
    unlike = [{"lifetime": "3s", "lifetime_restart": True}, {}]
    with running(workers=unlike) as (_, client):
        scattered = scatter_over(client, ["cpu0"])
        wait_replaced(client, "cpu0", workers(client)["cpu0"]["address"])
        assert_intact(client, ["cpu0"], scattered)


def test_what_cannot_move_costs_nothing_else():
    class Counter:
        pass

    with running(n_workers=2) as (_, client):
        where = {"workers": ["cpu0"], "allow_other_workers": True}
        lock = client.submit(threading.Lock, **where)
        actor = client.submit(Counter, actor=True, **where)
        wait([lock, actor])
        scattered = client.scatter(list(range(100)), workers=["cpu0"])
        address = workers(client)["cpu0"]["address"]
        os.kill(pid_of(client, "cpu0"), signal.SIGTERM)
        wait_replaced(client, "cpu0", address)
        assert client.gather(scattered) == list(range(100))
        assert client.submit(lambda again: again.locked(), lock).result(60) is False
        (loss,) = events(client, "data-lost")
        assert (loss["scattered"], loss["computed"]) == ((), 1) and lock.key in loss["message"]
        assert not events(client, "drain-incomplete")


def test_a_drained_worker_that_finds_itself_unregistered_is_replaced():
    with running(n_workers=2) as (cluster, client):
        address = workers(client)["cpu0"]["address"]
        pid, started = pid_of(client, "cpu0"), Event()
        busy = client.submit(lambda: (started.set(), time.sleep(5)), workers=[address])
        started.wait(60)
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: workers(client)["cpu0"]["status"] == "closing_gracefully")
        quietly = {"expected": True, "close": False, "stimulus_id": "test"}
        cluster.sync(cluster.scheduler.remove_worker, address, **quietly)
        wait_replaced(client, "cpu0", address)
        busy.cancel()


def test_a_spilled_value_is_read_though_the_disk_is_full():
    one_fits = {"distributed.worker.memory.target": 0.0015}
    with running(n_workers=1, memory_limit="1GB", config=one_fits) as (_, client):
        held = [client.scatter(numpy.full(10**6, n, "u1")) for n in range(3)]
        assert sum(client.run(lambda dask_worker: len(dask_worker.data.slow)).values()) == 2
        worker = psutil.Process(pid_of(client, "cpu0"))
        worker.rlimit(psutil.RLIMIT_FSIZE, (2**16, psutil.RLIM_INFINITY))
        assert [client.submit(numpy.max, each).result(60) for each in held] == [0, 1, 2]


def test_a_shuffle_sends_nothing_to_a_worker_that_is_leaving_or_lacks_its_resource():
    def leave(dask_worker):
        dask_worker.status = Status.closing_gracefully

    with running(workers=[{}, {}, {"resources": {"A": 1}}], nthreads=1) as (_, client):
        client.run(leave, workers=[workers(client)["cpu0"]["address"]])
        wait_until(lambda: workers(client)["cpu0"]["status"] == "closing_gracefully")
        grid = dask.array.arange(64, chunks=16).reshape(8, 8).rechunk((8, 2), method="p2p")
        assert client.compute(grid.sum()).result(30) == sum(range(64))
        grid = dask.array.arange(72, chunks=18).reshape(8, 9).rechunk((8, 2), method="p2p")
        assert client.compute(grid.max(), resources={"A": 1}).result(30) == 71


@pytest.mark.parametrize("is_always", [False, True], ids=["once", "always"])
def test_a_shuffle_whose_barrier_is_sent_back_starts_again(is_always):
    def send_barriers_back(dask_worker):
        plugin = dask_worker.plugins["shuffle"]
        usual, seen = plugin.barrier, []

        def barrier(shuffle, runs):
            seen.append(runs)
            if len(seen) == 1 or (is_always and len(seen) % 2):
                raise Reschedule
            return usual(shuffle, runs)

        plugin.barrier = barrier

    with running(n_workers=1) as (_, client):
        client.run(send_barriers_back)
        grid = dask.array.arange(64, chunks=16).reshape(8, 8).rechunk((8, 2), method="p2p")
        total = client.compute(grid.sum())
        if is_always:
            assert "No active shuffle" in str(total.exception(30))
        else:
            assert total.result(30) == sum(range(64))


def test_a_copy_that_is_dropped_while_it_is_announced_is_made_again():
    with running(n_workers=2) as (cluster, client):
        scheduler, held = cluster.scheduler, client.scatter("only copy", workers=["cpu0"])

        async def announce_too_late(worker, keys):
            scheduler.handlers["add_keys"] = scheduler.add_keys
            scheduler.worker_send(worker, {"op": "free-keys", "keys": keys, "stimulus_id": "test"})
            while await scheduler.proxy({"op": "keys"}, worker):
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.2)  # The worker's own report of that comes first.
            return scheduler.add_keys(worker, keys)

        scheduler.handlers["add_keys"] = announce_too_late
        address = workers(client)["cpu0"]["address"]
        os.kill(client.run(os.getpid)[address], signal.SIGTERM)
        wait_replaced(client, "cpu0", address)
        assert scheduler.handlers["add_keys"] is not announce_too_late
        assert held.result(10) == "only copy"


def test_a_result_may_be_handed_over_and_released_while_a_task_fetches_it():
    def hold_fetches_back(dask_worker):
        usual, dask_worker.gate = dask_worker.handlers["get_data"], asyncio.Event()

        async def get_data(comm, **request):
            dask_worker.handlers["get_data"] = usual
            await dask_worker.gate.wait()
            return await usual(comm, **request)

        dask_worker.handlers["get_data"] = get_data

    with running(n_workers=2) as (cluster, client):
        source, receiver = (workers(client)[name]["address"] for name in ("cpu0", "cpu1"))

        def there(question):
            return client.run(question, workers=[receiver])[receiver]

        kept = client.scatter("only copy", workers=[receiver])
        client.run(hold_fetches_back, workers=[source])
        fetched = client.submit(bytes, 10, workers=[source], key="fetched")
        length = client.submit(len, fetched, workers=[receiver])
        wait_until(lambda: there(lambda dask_worker: len(dask_worker.state.in_flight_workers)))
        client.sync(
            cluster.scheduler.proxy, {"op": "gather", "who_has": {"fetched": [source]}}, receiver
        )
        assert length.result(10) == 10
        del fetched, length
        wait_until(lambda: there(lambda dask_worker: "fetched" not in dask_worker.data))
        client.run(lambda dask_worker: dask_worker.gate.set(), workers=[source])
        wait_until(lambda: there(lambda dask_worker: not dask_worker.state.in_flight_workers))
        assert client.submit(str.upper, kept, workers=[receiver]).result(10) == "ONLY COPY"
        assert not events(client, "data-lost")


@pytest.mark.parametrize("n_workers", [2, 3], ids=["to a handover store", "to another"])
def test_a_drain_passes_over_a_receiver_that_does_not_answer(n_workers):
    with running(n_workers=n_workers, drain_timeout="20s") as (_, client):
        address, silent = (workers(client)[name]["address"] for name in ("cpu0", "cpu1"))
        held = client.scatter(list(range(10)), workers=[address])
        pids = client.run(os.getpid)
        os.kill(pids[silent], signal.SIGSTOP)
        try:
            os.kill(pids[address], signal.SIGTERM)
            wait_replaced(client, "cpu0", address)
        finally:
            os.kill(pids[silent], signal.SIGCONT)
        assert not events(client, "drain-incomplete")
        assert client.gather(held) == list(range(10))


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def holders(client, future):
    names = {info["address"]: name for name, info in workers(client).items()}
    return {names.get(address) for address in client.who_has(future)[future.key]}


def needed_on(client, names):
    """A scattered value, and tasks that keep Dask from dropping its copies on those workers."""
    value = client.scatter(os.urandom(8), workers=names[:1])
    uses = [
        client.submit(lambda _: (secede(), time.sleep(600)), value, workers=[name], pure=False)
        for name in names
    ]
    wait_until(lambda: holders(client, value) == set(names))
    return value, uses


def by_signal(cluster, client, name):
    address = workers(client)[name]["address"]
    os.kill(pid_of(client, name), signal.SIGTERM)
    wait_replaced(client, name, address)


def by_scaling(cluster, client, name):
    cluster.sync(cluster.scale_down, [name])


def by_dasks_retirement(cluster, client, name):
    assert client.retire_workers([workers(client)[name]["address"]])


@pytest.mark.parametrize(
    ("leave", "n_workers"),
    [(by_signal, 3), (by_signal, 2), (by_scaling, 3), (by_dasks_retirement, 3)],
    ids=["signal", "through a handover store", "scaling", "retire_workers"],
)
def test_a_copy_on_a_frozen_worker_does_not_count(leave, n_workers):
    with running(n_workers=n_workers, drain_timeout="12s") as (cluster, client):
        value, (leavers_use, _use) = needed_on(client, ["cpu0", "cpu1"])
        expected, pid = value.result(), pid_of(client, "cpu1")
        with frozen(pid):
            leave(cluster, client, "cpu0")
            leavers_use.cancel()
            wait_until(lambda: len(workers(client)) == n_workers - (leave is not by_signal))
            client.amm.run_once()  # It would take the new copy for a spare one.
            assert holders(client, value) - {"cpu1"}
            os.kill(pid, signal.SIGKILL)
        assert value.result(30) == expected


def test_a_holder_that_freezes_during_a_drain_is_asked_again():
    with running(n_workers=3, drain_timeout="60s") as (cluster, client):
        value, uses = needed_on(client, ["cpu1", "cpu0"])
        leaving, asked = workers(client)["cpu0"]["address"], threading.Event()
        usual = cluster.scheduler.handlers["proxy"]

        async def proxy(msg, worker):
            answer = await usual(msg, worker)
            asked.set()
            return answer

        def end_the_wait_for_tasks(dask_worker):
            dask_worker.state.long_running.clear()

        cluster.scheduler.handlers["proxy"] = proxy
        pid = pid_of(client, "cpu1")
        os.kill(pid_of(client, "cpu0"), signal.SIGTERM)
        assert asked.wait(30)
        with frozen(pid):
            client.run(end_the_wait_for_tasks, workers=[leaving])
            wait_replaced(client, "cpu0", leaving)
            assert "cpu2" in holders(client, value)
        client.cancel(uses)


def test_a_holder_that_answers_only_between_tasks_is_waited_for(commands, scheduler):
    def hog(_):
        for _ in range(20):
            ctypes.PyDLL(None).usleep(1_200_000)
            time.sleep(0.1)

    leaving = host(commands, scheduler, "leaving", 1, "--drain-timeout", "60s")
    host(commands, scheduler, "busy", 1)
    scheduler.wait_for_workers(2, timeout=60)
    leaving.wait_for("all workers have joined")
    scheduler.amm.stop()
    value = scheduler.scatter("model", workers=["leaving"])
    use = scheduler.submit(hog, value, workers=["busy"])
    wait_until(lambda: len(holders(scheduler, value)) == 2)
    leaving.terminate()
    assert leaving.wait(70) == 0 and "may be lost" not in leaving.output
    assert not use.done() and holders(scheduler, value) == {"busy"}


def test_a_worker_with_a_handover_stores_name_is_a_worker(commands, scheduler):
    host(commands, scheduler, "parked-cars", 1)
    scheduler.wait_for_workers(1, timeout=60)
    assert len(scheduler.run(os.getpid)) == len(scheduler.nthreads()) == 1


def test_a_signal_that_follows_the_schedulers_goodbye_reports_no_loss(commands):
    slow_to_close = "import asyncio\nasync def dask_teardown(worker):\n    await asyncio.sleep(60)"
    with running(n_workers=0) as (_, client):
        job = host(commands, client, "job", 1, "--preload", slow_to_close)
        job.wait_for("all workers have joined")
    job.terminate()
    assert job.wait(25) == 0, job.output
    assert "got SIGTERM" in job.output and "may be lost" not in job.output


def test_a_worker_that_has_left_is_dialled_only_briefly():
    async def dial(address, dask_worker=None, dask_scheduler=None):
        with pytest.raises(OSError) as caught:
            await (dask_worker or dask_scheduler).rpc(address).identity()
        return str(caught.value)

    with running(n_workers=2) as (_, client):
        gone, stays = (workers(client)[name]["address"] for name in ("cpu0", "cpu1"))
        os.kill(client.run(os.getpid)[gone], signal.SIGTERM)
        wait_replaced(client, "cpu0", gone)
        assert "after 2 s" in client.run(dial, gone, workers=[stays])[stays]
        assert "after 2 s" in client.run_on_scheduler(dial, gone)


def test_a_handover_store_holds_data_until_a_replacement_has_come(tmp_path):
    gate = tmp_path / "closed"
    preload = f"import os, time\nwhile os.path.exists({str(gate)!r}): time.sleep(0.02)\n"
    values = {"text": "a", ("array", 0): numpy.arange(10**6), "nested": [b"", {"x": bytes(9)}]}

    def drain_all():
        gate.touch()
        for pid in client.run(os.getpid).values():
            os.kill(pid, signal.SIGTERM)
        wait_until(lambda: {name[:6] for name in workers(client)} == {"parked"})

    with running(n_workers=2, preload=preload, local_directory=tmp_path) as (cluster, client):
        held = client.scatter(values)
        drain_all()
        numpy.testing.assert_equal(client.gather(held), values)
        assert client.run(os.getpid) == client.nthreads() == {}
        total = client.submit(numpy.sum, held["array", 0])
        loose = client.submit(abs, -1, workers=["gone"], allow_other_workers=True)
        wait_until(lambda: cluster.scheduler.tasks.get(loose.key) in cluster.scheduler.unrunnable)
        gate.unlink()
        assert loose.result(60) == 1
        assert total.result(60) == values["array", 0].sum()
        wait_until(lambda: set(workers(client)) == {"cpu0", "cpu1"})
        numpy.testing.assert_equal(client.gather(held), values)
        assert not events(client, "data-lost")

        drain_all()
        client.restart(wait_for_workers=False)
        assert not workers(client)
        gate.unlink()


def test_the_timeout_is_kept_while_a_task_holds_the_gil():
    def hog():
        ctypes.PyDLL(None).system(b"exec sleep 600")

    with running(n_workers=1, drain_timeout="2s") as (cluster, client):
        worker = psutil.Process(pid_of(client, "cpu0"))
        address, task = workers(client)["cpu0"]["address"], client.submit(hog)
        wait_until(worker.children)
        worker.terminate()
        wait_replaced(client, "cpu0", address)
        assert cluster.scheduler.tasks[task.key].suspicious == 0


def test_closing_is_silent_about_a_request_that_a_worker_has_not_answered(commands):
    source = """
        import asyncio
        from distributed import Event
        from dask_rig import LocalRigCluster

        def add_handler(dask_worker):
            async def never_answer():
                await dask_worker.scheduler.event_set(name="asked")
                await asyncio.sleep(600)

            dask_worker.handlers["never_answer"] = never_answer

        async def ask(scheduler, worker):
            request = scheduler.proxy(msg={"op": "never_answer"}, worker=worker)
            await asyncio.gather(request, return_exceptions=True)

        cluster = LocalRigCluster(gpus="none", n_workers=1, dashboard_address=None)
        with cluster, cluster.get_client() as client:
            [worker] = client.run(add_handler)
            client.loop.add_callback(ask, client.scheduler, worker)
            assert Event("asked").wait(60)
        print("closed")
    """
    assert commands.script(source) == "closed\n"
