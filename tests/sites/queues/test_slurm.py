"""SLURMCluster on a real Slurm, with simulated GPUs inside the jobs."""

import contextlib
import os
import signal
import stat
import sys
import time
from pathlib import Path

import dask_jobqueue
import pytest
from distributed import Client, wait
from support.clusters import events, listening, on_each, pid_of, wait_replaced, workers
from support.labs import marked, uuid_on
from support.processes import wait_gone, wait_until
from support.simulator import current_uuid

from dask_rig import LaunchError, RigWarning, gang, here
from dask_rig.jobqueue import SLURMCluster

AWKWARD = "a b'c\"d$HOME e%j;`x`"


@contextlib.contextmanager
def running(**options):
    usual = {"cores": 2, "memory": "2GiB", "shared_temp_directory": "keys"}
    settings = {"host": "127.0.0.1", "dashboard_address": None, **usual, **options}
    with SLURMCluster(**settings) as cluster, Client(cluster) as client:
        yield cluster, client


def job_of(client, name):
    return client.run(
        os.getenv, "SLURM_JOB_ID", workers=[workers(client)[name]["address"]]
    ).popitem()[1]


def scatter_everywhere(client):
    """Two values on each worker, and nowhere else."""
    names = [name for name in workers(client) for _ in range(2)]
    return [client.scatter(n, workers=[name], hash=False) for n, name in enumerate(names)]


def wait_count(client, count):
    wait_until(lambda: len(workers(client)) == count, 60, lambda: list(workers(client)))


def test_placement_on_both_nodes_a_gang_across_them_and_text_that_stays_text(slurm, tmp_path):
    def place():
        return os.environ["SLURMD_NODENAME"], f"GPU-{current_uuid()}", os.environ["ODD"], here()

    def rank():
        import torch
        import torch.distributed

        torch.distributed.init_process_group("gloo")
        total = torch.ones(1)
        torch.distributed.all_reduce(total)
        return os.environ["SLURMD_NODENAME"], gang.current().local_rank, int(total)

    odd = tmp_path / AWKWARD
    options = {
        "log_directory": odd / "logs",
        "local_directory": f"{odd}/$SLURMD_NODENAME",
        "shared_temp_directory": f"{tmp_path}/k e'y\"s",
        "job_name": 'it\'s "my" $job',
        "env": {"ODD": f"{AWKWARD}\nline"},
        "worker_extra_args": ["--resources", "SSD=1 NET=2", "--pre-import torch"],
    }
    with running(gpus_per_job=4, gpu_type="fake", cores=8, memory="6GiB", **options) as (
        cluster,
        client,
    ):
        cluster.scale(jobs=2)
        cluster.wait_for_workers(8, timeout=120)
        assert cluster.scheduler_address.startswith("tls://")
        assert set(workers(client)) == cluster.plan == cluster.requested
        assert cluster.plan == {f"{cluster.name}-{job}-{n}" for job in (0, 1) for n in range(4)}
        places = on_each(client, place).values()
        assert sorted(found[:2] for found in places) == sorted(
            (node, uuid_on(node, index)) for node in ("n1", "n2") for index in range(4)
        )
        for _, _, text, slot in places:
            assert text == f"{AWKWARD}\nline"
            assert (slot.memory_limit, slot.nthreads) == (6 * 2**30 // 4, 1)
            assert slot.resources == {"GPU": 1, "SSD": 1, "NET": 2}
        scratch = {Path(info["local_directory"]).parents[1] for info in workers(client).values()}
        assert scratch == {odd / "n1", odd / "n2"}
        assert len(list((odd / "logs").glob('it\'s "my" $job-*.err'))) == 2
        assert slurm("squeue", "-h", "-o", "%j").splitlines() == ['it\'s "my" $job'] * 2

        (folder,) = Path(options["shared_temp_directory"]).iterdir()
        assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert set().union(*client.run(listening).values()) == {"127.0.0.1"}

        ranks = gang.run(client, rank, size=5, timeout=120)
        assert [found[1:] for found in ranks] == [(0, 5), (1, 5), (2, 5), (3, 5), (0, 5)]
        assert len({found[0] for found in ranks[:4]}) == 1
        assert ranks[0][0] != ranks[4][0]
    assert not slurm.jobs()
    assert not folder.exists()


def test_the_old_style_call(slurm):
    old = {"n_workers": 2, "cores": 1, "processes": 2, "nanny": False, "memory": "5GB"}
    old.update(project="x", death_timeout="30m", job_extra=["--gres gpu:4"])
    with (
        pytest.warns(RigWarning, match="cores=1 is for the whole job"),
        running(**old) as (_, client),
    ):
        client.wait_for_workers(2, timeout=90)
        assert list(slurm.jobs().values()) == ["RUNNING"]
        slots = client.run(here).values()
        assert sorted([gpu.index for gpu in slot.gpus] for slot in slots) == [[0, 1], [2, 3]]
        assert [(slot.nthreads, slot.memory_limit) for slot in slots] == [(1, 2_500_000_000)] * 2


def test_scaling_goes_by_whole_jobs_and_keeps_the_data(slurm):
    def has_children():
        from concurrent.futures import ProcessPoolExecutor

        with ProcessPoolExecutor(1) as pool:
            return pool.submit(abs, -7).result(), here().gpus

    # Two of these fit at once.
    with running(processes=2, job_cpu=8) as (cluster, client):
        cluster.scale(5)
        first = slurm.wait_states("RUNNING", "RUNNING", "PENDING")
        cluster.wait_for_workers(4, timeout=90)
        assert set(on_each(client, has_children).values()) == {(7, ())}
        held = scatter_everywhere(client)

        cluster.scale(3)
        two = slurm.wait_states("RUNNING", "RUNNING")
        assert two.keys() == {id for id, state in first.items() if state == "RUNNING"}

        cluster.scale(jobs=1)
        (kept,) = slurm.wait_states("RUNNING")
        assert len(workers(client)) == 2
        assert client.gather(held) == list(range(8))

        # One worker's restart leaves its job alone.
        del held
        name, before = next(iter(workers(client).items()))
        os.kill(pid_of(client, name), signal.SIGKILL)
        wait_replaced(client, name, before["address"])
        assert job_of(client, name) == kept

        # A cancelled job's launcher gets the signal and drains, and the job is replaced.
        cluster.scale(jobs=2)
        cluster.wait_for_workers(4, timeout=90)
        held = scatter_everywhere(client)
        values = client.gather(held)
        slurm("scancel", "--batch", "--signal=TERM", kept)
        (lost,) = wait_until(lambda: events(client, "group-lost"), 60)
        assert lost["message"] == f"job {kept} has ended on a warning (SIGTERM)"
        cluster.wait_for_workers(4, timeout=90)
        assert kept not in slurm.wait_states("RUNNING", "RUNNING")
        assert client.gather(held) == values

        cluster.scale(jobs=3)
        slurm.wait_states("RUNNING", "RUNNING", "PENDING")
    assert not slurm.jobs()


def test_adapting_is_stable_between_multiples_and_follows_the_load(slurm):
    with running(processes=2) as (cluster, client):
        quickly = {"interval": "50ms", "wait_count": 2}
        adaptive = cluster.adapt(minimum=3, maximum=3, **quickly)
        cluster.wait_for_workers(4, timeout=90)
        held = scatter_everywhere(client)
        time.sleep(2)
        assert [entry["status"] for _, entry in adaptive.log] == ["up"]
        assert len(slurm.jobs("all")) == 2

        cluster.adapt(minimum=0, maximum=5, **quickly)
        slurm.wait_states("RUNNING")
        assert client.gather(held) == list(range(8))

        busy = client.map(lambda _: time.sleep(0.2), range(2000))
        wait_count(client, 4)
        assert len(slurm.jobs("all")) == 3
        # One long task on each job would fit on one job, and is not moved there.
        last = [
            client.submit(time.sleep, 4, workers=[name], pure=False, priority=9)
            for name in workers(client)
            if name.endswith("-0")
        ]
        del busy
        assert len(wait(last, timeout=60).done) == 2
        del last, held
        slurm.wait_states()


def test_a_computation_outlives_the_walltime(slurm):
    def step(total, value):
        time.sleep(1)
        return total + value

    with running(gpus_per_job=2, walltime="00:01:00", n_workers=2) as (cluster, client):
        cluster.wait_for_workers(2, timeout=50)
        (first,) = slurm.jobs()
        started = time.monotonic()
        held, steps = scatter_everywhere(client), 0
        total = client.submit(int, 0)
        while time.monotonic() - started < 61:
            total, steps = client.submit(step, total, held[1]), steps + 1
            wait(total, timeout=60)
        assert (total.result(), client.gather(held)) == (steps, [0, 1, 2, 3])
        assert events(client, "group-expiring")[0]["message"].startswith(f"job {first} ")
        assert not events(client, "group-lost")
        assert first not in slurm.jobs()
        assert not slurm.jobs("TIMEOUT")


def test_a_lone_job_that_is_ended_parks_its_data_and_closing_says_nothing(slurm, commands):
    source = """
        import os, subprocess, time
        from distributed import Client
        from dask_rig.jobqueue import SLURMCluster

        cluster = SLURMCluster(
            cores=2, memory="2GiB", n_workers=1, processes=2, shared_temp_directory="shared",
            host="127.0.0.1", dashboard_address=None, log_directory="logs",
        )
        client = Client(cluster)
        client.wait_for_workers(2, timeout=60)
        held = client.scatter(list(range(20)))
        job = lambda: client.submit(os.getenv, "SLURM_JOB_ID", pure=False).result(90)
        first = job()
        subprocess.run(["scancel", first], check=True)
        while client.nthreads():
            time.sleep(0.05)
        print(job() != first, client.submit(sum, held).result(60))
        client.wait_for_workers(2, timeout=60)
        print("closing", flush=True)
    """
    before, _, after = commands.script(source).partition("closing")
    assert before.endswith("True 190\n") and "Traceback" not in before, before
    assert len(after.splitlines()) == 1, after
    slurm.wait_states()
    logs = "".join(log.read_text() for log in Path("logs").iterdir())
    assert "may be lost" not in logs and "Traceback" not in logs, logs
    assert not list(Path("shared").iterdir())


def test_a_job_that_fails_says_why_and_is_tried_less_and_less_often(slurm):
    failures = [
        ({"queue": "nowhere"}, "sbatch said: .*invalid partition specified: nowhere"),
        # Slurm gives the vaguer reason until it has first tried to schedule the job.
        ({"queue": "brief"}, r"has ended \(it can never run: Partition(TimeLimit|Config)\)"),
        (
            {"job_script_prologue": ["echo no such module >&2; exit 3"], "log_directory": "l %"},
            r"job \d+ has ended \(FAILED: NonZeroExitCode\)\nThe end of .*\n  no such module",
        ),
        (
            {"pre_import": "nonesuch"},
            r"job \d+ could not start its workers: .*No module named 'nonesuch'",
        ),
    ]
    for options, complaint in failures:
        with running(n_workers=1, cores=1, **options) as (_, client):
            with pytest.raises(LaunchError, match=complaint):
                client.wait_for_workers(1, timeout=90)
            if options == {"queue": "nowhere"}:
                wait_until(lambda: len(events(client, "group-failed")) == 3)
                times = [at for at, _ in client.get_events("dask-rig")]
                assert times[2] - times[0] > 2.5
        assert not slurm.jobs()


def test_a_cancelled_waiting_job_is_replaced_and_none_stays_without_a_scheduler(slurm):
    with running(n_workers=1, cores=1, job_extra_directives=["--hold"]) as (cluster, client):
        (first,) = slurm.wait_states("PENDING")
        slurm("scancel", first)
        with pytest.raises(TimeoutError):
            cluster.wait_for_workers(1, timeout=2)
        wait_until(lambda: events(client, "group-lost"))
        assert first not in slurm.wait_states("PENDING")
        client.close()
        cluster.sync(cluster.scheduler.close)
        slurm.wait_states()
        with pytest.raises(LaunchError, match="lost its scheduler"):
            cluster.wait_for_workers(1, timeout=30)


def test_the_workers_of_a_dead_client_leave(slurm, commands):
    script = """
        import time
        from dask_rig.jobqueue import SLURMCluster

        cluster = SLURMCluster(
            1, cores=1, memory="1GiB", host="127.0.0.1", dashboard_address=None,
            shared_temp_directory="keys",
        )
        cluster.wait_for_workers(1)
        print("joined", flush=True)
        time.sleep(600)
    """
    program = commands.start(sys.executable, commands.write("client.py", script))
    program.wait_for("joined", 90)
    tree = marked("SLURM_CONF", os.environ["SLURM_CONF"])
    tree = [process for process in tree if "SLURM_JOB_ID" in process.environ()]
    assert len(tree) >= 4
    program.kill()
    program.wait(10)
    wait_gone(tree, 30)
    slurm.wait_states()


def test_stock_dask_jobqueue_never_promises_more_than_the_allocation(slurm):
    settings = {
        "worker_command": "dask_rig.cli.worker",
        "scheduler_options": {
            "host": "127.0.0.1",
            "dashboard_address": "127.0.0.1:0",
            "dashboard": False,
        },
        "cores": 4,
        "memory": "2GiB",
    }
    cases = [
        ({"processes": 2, "job_extra_directives": ["--gres=gpu:2"]}, [1, 1]),
        # It now passes the whole job's memory as each worker's limit.
        ({"processes": 1, "job_extra_directives": ["--gres=gpu:2"]}, [1, 1]),
        ({"processes": 2, "worker_extra_args": ["--gpus", "none", "--nworkers", "2"]}, [0, 0]),
    ]
    for options, gpus in cases:
        with (
            dask_jobqueue.SLURMCluster(**settings, **options) as cluster,
            Client(cluster) as client,
        ):
            cluster.scale(jobs=1)
            client.wait_for_workers(2, timeout=90)
            slots = client.run(here).values()
            assert [len(slot.gpus) for slot in slots] == gpus
            assert sum(slot.memory_limit for slot in slots) == 2 * 2**30
            assert options["processes"] == 1 or {slot.name for slot in slots} == cluster.plan
