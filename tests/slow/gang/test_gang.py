"""Gangs on real processes, with real torch on gloo."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy
import psutil
import pytest
from distributed import Client, wait
from support import ROOT
from support.captures import by_driver
from support.clusters import on_each, running, wait_replaced, workers
from support.processes import titled, wait_gone, wait_until
from support.simulator import MiB, checked, current_uuid, lose_gpu, use_first_gpu, used_memory

from dask_rig import LocalRigCluster, OptionError, gang, here, probe


def variables(*names):
    return tuple(os.environ.get(name) for name in names)


def linger(action=None):
    """Reports its own and a child's pid, then waits. Rank 1 may fail once all have reported."""
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    gang.report(pids=[os.getpid(), child.pid], worker=here().name)
    while not (action and gang.current().rank == 1 and os.path.exists(action[0])):
        time.sleep(0.02)
    action[1]()


def started(handle, size):
    """The gang's processes, and each rank's worker."""
    stream = handle.reports()
    reports = sorted((next(stream) for _ in range(size)), key=lambda report: report.rank)
    return [psutil.Process(p) for r in reports for p in r["pids"]], [r["worker"] for r in reports]


def fit(distributed):
    import torch

    torch.manual_seed(0)
    x, y, model = torch.rand(32, 4), torch.rand(32, 1), torch.nn.Linear(4, 1)
    data, trained, sampler = torch.utils.data.TensorDataset(x, y), model, None
    if distributed:
        torch.distributed.init_process_group("gloo")
        trained = torch.nn.parallel.DistributedDataParallel(model)
        sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
    loader = torch.utils.data.DataLoader(data, 32, sampler=sampler, num_workers=2)
    optimiser = torch.optim.SGD(trained.parameters(), lr=0.1)
    for _ in range(3):
        for features, target in loader:
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(trained(features), target).backward()
            optimiser.step()
    if distributed:
        torch.distributed.destroy_process_group()
    return model.weight.detach().numpy()


def test_ddp_over_two_hosts_matches_one_process(commands, scheduler):
    for name in ("a", "b"):
        flags = ["--nprocs", 2, "--name", name, "--pre-import", "torch,torch._dynamo"]
        commands.worker(scheduler.scheduler.address, *flags)
    scheduler.wait_for_workers(4, timeout=120)
    alone = scheduler.submit(fit, False)
    for weights in gang.run(scheduler, fit, True):
        numpy.testing.assert_allclose(weights, alone.result(), rtol=1e-5)

    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    seen = gang.run(scheduler, lambda: (*variables(*names), here().name[0]), size=3)
    assert [" ".join(row[:-1]) for row in seen] == [
        "0 0 0 3 2 127.0.0.1",
        "1 1 0 3 2 127.0.0.1",
        "2 0 1 3 1 127.0.0.1",
    ]
    assert seen[0][-1] == seen[1][-1] != seen[2][-1]

    def killed_in_a_collective():
        import torch

        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        if gang.current().rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        torch.distributed.all_reduce(torch.ones(1))

    with pytest.raises(gang.GangError, match=r"^rank 2 on \S+ was killed by SIGKILL"):
        gang.run(scheduler, killed_in_a_collective)


def test_the_hand_made_way(tmp_path):
    def rank_task(rank):
        import torch

        rendezvous = {"init_method": f"file://{tmp_path}/store", "world_size": 2}
        torch.distributed.init_process_group("gloo", rank=rank, **rendezvous)
        sampler = torch.utils.data.DistributedSampler(range(10))
        total = sum(torch.utils.data.DataLoader(range(10), sampler=sampler, num_workers=2))
        torch.distributed.all_reduce(total)
        return int(total)

    options = {"pre_import": "torch", "env": {"GLOO_SOCKET_IFNAME": "lo"}}
    with running(n_workers=2, resources={"GPUS": 1}, **options) as (_, client):
        assert client.gather(client.map(rank_task, [0, 1], resources={"GPUS": 1})) == [45, 45]


def test_a_rank_is_ended_before_its_worker_even_within_its_own_limit():
    def hold(size):
        held = b"x" * size
        gang.report(held=len(held))
        time.sleep(60)

    def grow(size):
        sys.modules["__main__"].ballast = b"x" * size

    with running(n_workers=1, memory_limit="700MiB") as (_, client):
        pids = client.run(os.getpid)
        handle = gang.submit(client, hold, 400 * 2**20)
        next(handle.reports())
        client.run(grow, 350 * 2**20)
        with pytest.raises(gang.GangError, match=r"^rank 0 on \S+ was killed for outgrowing"):
            handle.result(timeout=15)
        assert client.run(os.getpid) == pids


def test_every_way_of_failing_is_prompt_and_harmless(tmp_path):
    def bad_batch():
        raise KeyError("bad batch")

    failures = [
        (bad_batch, r"raised KeyError: 'bad batch'(?s:.*)in bad_batch", None),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "was killed by SIGSEGV", -11),
        (lambda: sys.exit(3), "exited with status 3", 3),
        (lambda: (b"x" * 2**30, time.sleep(60)), "was killed for outgrowing", -9),
    ]
    with running(n_workers=3, memory_limit="700MiB") as (_, client):
        pids, held = on_each(client, os.getpid), client.scatter(list(range(6)))
        for number, (action, complaint, code) in enumerate(failures):
            trigger = tmp_path / str(number)
            handle = gang.submit(client, linger, (trigger, action))
            tree, _ = started(handle, 3)
            trigger.touch()
            with pytest.raises(gang.GangError, match=rf"^rank 1 on \S+ {complaint}") as raised:
                handle.result(timeout=15)
            assert (raised.value.rank, raised.value.exit_code, handle.status) == (1, code, "failed")
            wait_gone(tree, 0)

        handle = gang.submit(client, linger)
        tree, _ = started(handle, 3)
        handle.cancel()
        wait_gone(tree, 0)
        with pytest.raises(gang.GangCancelledError):
            handle.result()

        handle = gang.submit(client, linger, timeout=4)
        tree, _ = started(handle, 3)
        with pytest.raises(TimeoutError):
            handle.result(0.01)
        with pytest.raises(gang.GangTimeoutError):
            handle.result()
        wait_gone(tree, 0)
        assert on_each(client, os.getpid) == pids and client.gather(held) == list(range(6))

        handle = gang.submit(client, linger)
        tree, names = started(handle, 3)
        address = workers(client)[names[1]]["address"]
        os.kill(pids[names[1]], signal.SIGKILL)
        with pytest.raises(gang.GangError, match=r"^rank 1 on \S+ lost its worker"):
            handle.result(timeout=15)
        wait_gone(tree)
        wait_replaced(client, names[1], address)
        assert gang.run(client, lambda: gang.current().rank) == [0, 1, 2]

        # A frozen worker keeps its connections, until the scheduler gives it up.
        handle = gang.submit(client, linger)
        _, names = started(handle, 3)
        frozen = psutil.Process(client.cluster.workers[names[1]].pid)
        frozen.suspend()
        address = workers(client)[names[1]]["address"]
        client.sync(client.scheduler.unregister, address=address, stimulus_id="frozen")
        with pytest.raises(gang.GangError, match=r"^rank 1 on \S+ lost its worker"):
            handle.result(timeout=15)
        frozen.resume()


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_a_client_that_is_interrupted_or_dies_ends_its_gang(commands, signum):
    source = """
        import sys, time
        from distributed import Client
        from dask_rig import gang
        client = Client(sys.argv[1])
        try:
            gang.run(client, lambda: (print("up"), time.sleep(600)))
        except KeyboardInterrupt:
            time.sleep(600)
    """
    with running(n_workers=2) as (cluster, client):
        script = commands.write("main.py", source)
        program = commands.start(sys.executable, script, cluster.scheduler_address)
        program.wait_for("[rank 0] up")
        program.wait_for("[rank 1] up")
        ranks = titled("dask-rig rank")
        assert len(ranks) == 2
        program.send_signal(signum)
        wait_gone(ranks, 5)
        assert gang.run(client, abs, -1, timeout=30) == [1, 1]


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_reports_output_and_retries(capsys, method):
    def resume(step, *, unit):
        me = gang.current()
        print(f"attempt {me.attempt}", end="")
        print("careful", file=sys.stderr)
        gang.report(loss=numpy.float32(step))
        if me.attempt == 0:
            time.sleep(0.3 if me.rank else 600)
            raise OSError("flaky")
        return me.rank * step, unit, "torch" in sys.modules

    with running(n_workers=2, multiprocessing_method=method) as (_, client):
        handle = gang.submit(client, resume, 5, kwargs={"unit": "m"}, retries=1)
        reports = {(report.attempt, report.rank, report["loss"]) for report in handle.reports()}
        results = handle.result()
    assert [result[:2] for result in results] == [(0, "m"), (5, "m")]
    assert method != "spawn" or not results[0][2], "a gang should not need torch"
    assert {(1, 0, 5), (1, 1, 5), (0, 1, 5)} <= reports
    out, err = capsys.readouterr()
    assert "[rank 1] attempt 1\n" in out and "[rank 0] careful\n" in err
    assert "raised OSError: flaky; starting the gang again" in err


def test_gangs_take_turns_and_hold_their_workers():
    def span():
        began = time.time()
        time.sleep(0.3)
        return here().name, began, time.time()

    with running(n_workers=3, resources={"GPU": 1}) as (_, client):
        too_big = gang.submit(client, span, size=4, wait=1)
        handles = [gang.submit(client, span, size=size) for size in (2, 2, 3, 1)]
        tasks = client.map(lambda _: span(), range(6), resources={"GPU": 1})
        spans = sorted([*client.gather(tasks), *(s for h in handles for s in h.result(60))])
        assert len(spans) == 14
        for before, after in itertools.pairwise(spans):
            assert before[0] != after[0] or before[2] <= after[1]
        with pytest.raises(gang.GangError, match="after 1 s the cluster has 3 dask-rig workers"):
            too_big.result(30)
        for bad in ({"size": 0}, {"timeout": "soon"}, {"data": [1, 2]}):
            with pytest.raises(OptionError):
                gang.submit(client, span, **bad)
        with pytest.raises(gang.GangError):
            gang.current()


def test_an_adaptive_cluster_grows_for_a_gang_and_leaves_it_alone():
    async def main():
        options = {"asynchronous": True, "dashboard_address": None, "memory_limit": "1GB"}
        async with (
            LocalRigCluster(0, threads_per_worker=1, **options) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            cluster.adapt(maximum=4, interval="50ms", wait_count=2)
            assert await gang.run(client, time.sleep, 1.5, size=3) == [None] * 3
            gangs = [gang.submit(client, abs, -n, size=1) for n in range(2)]
            assert {each async for each in gang.as_completed(gangs, timeout=60)} == set(gangs)
            assert await gang.gather(gangs) == [[0], [1]]
            async with asyncio.timeout(30):
                while cluster.workers:
                    await asyncio.sleep(0.05)

    asyncio.run(main())


def own_device():
    from cuda.bindings import driver

    checked(driver.cuInit(0))
    context = checked(driver.cuDevicePrimaryCtxRetain(int(os.environ["LOCAL_RANK"])))
    checked(driver.cuCtxSetCurrent(context))
    return current_uuid()


@pytest.mark.sim("mixed", "--memory", "2GiB")
def test_local_rank_names_each_ranks_own_gpu():
    from custom_adapter import Vector

    def with_data():
        device, (part,) = own_device(), gang.current().shard
        from cuda.bindings import driver

        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        ordinal = checked(driver.cuPointerGetAttribute(attribute, part.pointer))
        return device, ordinal, int(part.to_numpy()[0]), os.environ.get("CUPY_GPU_MEMORY_LIMIT")

    uuids = [gpu.uuid[4:] for gpu in probe().gpus]
    with running(workers_per_gpu=2, visibility="all", cpu_workers=1) as (_, client):
        data = [client.submit(Vector.full, 50 * MiB, n, workers=[f"gpu{n}-1"]) for n in range(3)]
        wait(data)
        assert gang.run(client, with_data, data=data) == [(uuids[n], n, n, None) for n in range(3)]
        assert used_memory() == 6 * 64 * MiB, "the results should have spilled"

        def share():
            return own_device(), os.environ.get("CUPY_GPU_MEMORY_LIMIT")

        on_second = {"size": 1, "workers": "gpu1-1"}
        assert gang.run(client, share, **on_second) == [(uuids[1], str(1024 * MiB))]
        assert gang.run(client, share, whole_gpu=True, **on_second) == [(uuids[1], None)]
        with pytest.raises(gang.GangError, match="has 3 GPUs for it, and ranks cannot share"):
            gang.run(client, own_device, size=4, wait=0)
    with running(gpus="2,1", gpus_per_worker=2) as (_, client):
        assert gang.run(client, own_device) == uuids[1:]
        assert gang.run(client, variables, "CUDA_VISIBLE_DEVICES") == [("1,2",)] * 2
        lose_gpu(0)  # CUDA now numbers the others 0 and 1.
        assert gang.run(client, own_device) == uuids[1:]


@pytest.mark.sim("one")
def test_fetching_ahead_does_not_break_a_graph_capture():
    from custom_adapter import Vector

    class Marker(int):
        """A partition with no device value, whose arrival in the rank is an event."""

        def __reduce__(self):
            return arrive, (int(self),)

    def arrive(number):
        if "RANK" in os.environ and number == 0:
            wait_until(lambda: hasattr(threading, "is_capturing"), 60)
        threading.arrived = number
        return number

    def train():
        own_device()
        batches = gang.current().shard.batches(1, prefetch=3)
        next(batches)
        with by_driver():
            threading.is_capturing = True
            wait_until(lambda: getattr(threading, "arrived", None) == 1, 60)
        _, [vector], _ = batches
        return int(vector.to_numpy()[0])

    with running() as (_, client):
        makers = [int, lambda: Marker(0), lambda: Vector.full(MiB, 7), lambda: Marker(1)]
        data = client.map(lambda make: [make()], makers)
        assert gang.run(client, train, data=data, timeout=90) == [7]


@pytest.mark.sim({"gpus": [{"compute_mode": "exclusive_process"}]})
def test_an_exclusive_gpu_needs_a_worker_without_a_context():
    with running() as (_, client), pytest.raises(gang.GangError, match="create_cuda_context=False"):
        gang.run(client, use_first_gpu)
    with running(create_cuda_context=False) as (_, client):
        assert gang.run(client, use_first_gpu) == [probe().gpus[0].uuid[4:]]


def test_the_run_command_takes_a_torchrun_script(commands):
    source = """
        import os, sys, torch

        class Net(torch.nn.Linear):
            pass

        class Row(int):
            pass

        def make(size):
            return Row(size)

        if __name__ == "__main__":
            path = f"net-{os.environ['RANK']}.pt"
            torch.save(Net(2, 3), path)
            assert type(torch.load(path, weights_only=False)) is Net
            method = ["fork", "spawn"][int(os.environ["RANK"])]
            settings = {"num_workers": 1, "collate_fn": make, "multiprocessing_context": method}
            [made] = torch.utils.data.DataLoader([3], None, **settings)
            assert type(made) is Row and made == 3

            torch.distributed.init_process_group("gloo")
            total = torch.tensor(int(os.environ["RANK"]) + 1)
            torch.distributed.all_reduce(total)
            print("sum", int(total), sys.argv[1])
            torch.distributed.barrier()
            sys.exit(5 * int(os.environ["RANK"]))
    """
    done = commands.rig("run", "--gang", "--nprocs", 2, commands.write("ddp.py", source), "--flag")
    assert done.returncode == 5, done.stderr
    assert sorted(done.stdout.splitlines()) == ["[rank 0] sum 3 --flag", "[rank 1] sum 3 --flag"]
    assert "rank 1" in done.stderr


def test_the_training_example(commands):
    process = commands.start(sys.executable, ROOT / "examples" / "train.py")
    assert process.wait(150) == 0, process.output
    assert "learnt the weights [1.0, 2.0, 3.0]" in process.output


def test_progress_shows_in_a_terminal(commands):
    source = """
        import time
        from support.clusters import running
        from dask_rig import gang
        with running(n_workers=1) as (cluster, client):
            gang.run(client, lambda: (gang.report(loss=0.25), time.sleep(1.5)))
    """
    script = commands.write("main.py", source)
    in_terminal = f"import pty, sys; pty.spawn([sys.executable, {str(script)!r}])"
    process = commands.start(sys.executable, "-c", in_terminal, env={**os.environ, "TERM": "xterm"})
    wait_until(lambda: process.poll() is not None, 60)
    assert "gang of 1 running" in process.output and "loss=0.25" in process.output
