"""What large sites ask of SLURMCluster: several nodes, pre-emption, and a patient wait."""

import asyncio
import contextlib
import dataclasses
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from distributed import Client
from distributed.exceptions import WorkerStartTimeoutError
from queue_life import job_ids, scatter_everywhere
from support.clusters import events, on, on_each, workers
from support.labs import uuid_on
from support.leaks import assert_hidden, command_lines, files_open_to_others, new_secret
from support.processes import wait_until

from dask_rig import LaunchError, gang, here
from dask_rig.jobqueue import SLURMCluster

pytestmark = pytest.mark.timeout(600)
SECONDS = 150


@contextlib.contextmanager
def running(**options):
    usual = {"cores": 2, "memory": "2GiB", "shared_temp_directory": "keys", "poll_interval": 1}
    settings = {"host": "127.0.0.1", "dashboard_address": None, **usual, **options}
    with SLURMCluster(**settings) as cluster, Client(cluster) as client:
        yield cluster, client


def launcher_pid():
    import psutil

    return psutil.Process().parents()[2].pid


def test_a_job_of_two_nodes_scales_drains_and_is_replaced_as_one(slurm):
    def place():
        return os.environ["SLURMD_NODENAME"], here().gpus[0].uuid, here().memory_limit

    def rank():
        return os.environ["SLURMD_NODENAME"], gang.current().local_rank

    with running(nodes_per_job=2, gpus_per_job=2) as (cluster, client):
        cluster.scale(3)
        cluster.wait_for_workers(4, timeout=SECONDS)
        (first,) = slurm.jobs()
        assert sorted(on_each(client, place).values()) == sorted(
            (node, uuid_on(node, index), 2**30) for node in ("n1", "n2") for index in (0, 1)
        )
        names = {f"{cluster.name}-0@{node}-{n}" for node in ("n1", "n2") for n in (0, 1)}
        wait_until(lambda: set(workers(client)) == cluster.plan == names)
        assert sorted(gang.run(client, rank, size=4, timeout=SECONDS)) == [
            (node, n) for node in ("n1", "n2") for n in (0, 1)
        ]

        # Its script gets the signal, and both nodes park what they hold.
        held = scatter_everywhere(client)
        slurm("scancel", "--batch", "--signal=TERM", first)
        wait_until(lambda: events(client, "group-lost"), SECONDS)
        cluster.wait_for_workers(4, timeout=SECONDS)
        assert client.submit(list, held).result(SECONDS) == [0, 1, 2, 3]

        # With one node dead, the other hands over.
        cluster._fleets[0].watch.timing = dataclasses.replace(
            cluster._fleets[0].watch.timing, lost=2
        )
        kept = client.scatter("kept", workers=[f"{cluster.name}-1@n1-0"])
        os.kill(on(client, f"{cluster.name}-1@n2-0", launcher_pid), signal.SIGKILL)
        wait_until(lambda: len(events(client, "group-lost")) == 2, SECONDS)
        assert "has had no worker on n2" in events(client, "group-lost")[1]["message"]
        wait_until(lambda: f"{cluster.name}-2@n2-1" in workers(client), SECONDS)
        assert client.submit(str, kept).result(SECONDS) == "kept"
        assert not events(client, "group-differs")
    assert not slurm.jobs()


def test_nodes_in_the_users_directives_drain_when_the_job_is_cancelled(slurm):
    directives = ["--nodes=2", "--ntasks-per-node=2", "--gpus-per-task=1"]
    directives += ["--mem-per-gpu=1G", "--cpus-per-gpu=1"]
    with running(job_extra_directives=directives, n_workers=1) as (cluster, client):
        cluster.wait_for_workers(4, timeout=SECONDS)
        assert len({slot.gpus for slot in client.run(here).values()}) == 4
        held = scatter_everywhere(client)
        slurm("scancel", *job_ids(cluster))
        wait_until(lambda: events(client, "group-lost"), SECONDS)
        assert client.submit(list, held).result(SECONDS) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "options",
    [
        # Its script would be signalled only after ten minutes, and the queue is not asked.
        {"queue": "spare", "poll_interval": "1h"},
        # As in a container, which has no srun with which to hear the warning.
        {"queue": "hasty", "job_script_prologue": ["export PATH=/nowhere"]},
    ],
)
def test_a_pre_empted_job_leaves_within_its_grace(slurm, options, caplog):
    with running(cores=1, n_workers=1, **options) as (cluster, client):
        cluster.wait_for_workers(1, timeout=SECONDS)
        (first,), held = job_ids(cluster), client.scatter("held")
        if options["queue"] == "spare":
            wait_until(lambda: "dask-rig-watch" in slurm("squeue", "--steps", "-o", "%j"), SECONDS)
        slurm("sbatch", "-N2", "--exclusive", "--wrap=true")
        wait_until(lambda: first in slurm.jobs("COMPLETED,CANCELLED,PREEMPTED"), SECONDS)
        assert bool(events(client, "group-expiring")) == (options["queue"] == "hasty")
        cluster.scale(jobs=2)
        assert client.submit(str.upper, held).result(SECONDS) == "HELD"
        if options["queue"] == "hasty":
            said = [line for line in caplog.messages if f"job {first} " in line]
            assert said == [f"job {first} was pre-empted, and hands over"]


def test_a_site_signal_and_nothing_inherited_from_the_submitting_job(slurm, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "300")
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    options = {"job_extra_directives": ["--mem-per-cpu=1G"], "drain_signal": "SIGHUP"}
    with running(n_workers=1, processes=1, memory="3GiB", **options) as (cluster, client):
        cluster.wait_for_workers(1, timeout=SECONDS)
        assert client.submit(os.getenv, "SLURM_MEM_PER_NODE").result() is None
        (event,) = wait_until(lambda: events(client, "group-differs"))
        assert "memory=3.00 GiB is lowered to 2.00 GiB by " in event["message"]
        held = client.scatter("held")
        slurm("scancel", "--batch", "--signal=HUP", *job_ids(cluster))
        wait_until(lambda: events(client, "group-lost"), SECONDS)
        assert client.submit(str.upper, held).result(SECONDS) == "HELD"


def test_waiting_jobs_have_a_reason_and_a_start(slurm, caplog, commands):
    def waiting():
        return client.get_metadata(["dask-rig-activities", "waiting_jobs"], [])

    with running(job_extra_directives=["--begin=now+2hours"], memory=0) as (cluster, client):
        cluster.scale(jobs=2)
        wait_until(lambda: [len(own["jobs"]) for own in waiting()] == [2], SECONDS, waiting)
        (activity,) = waiting()
        assert activity["reason"] == "BeginTime"
        assert activity["estimated_start"] == pytest.approx(time.time() + 7200, abs=600)
        said = r"and 1 more wait in the queue \(BeginTime\); the first is expected to start at"
        with pytest.raises(WorkerStartTimeoutError, match=said):
            client.wait_for_workers(1, timeout=12)
        assert caplog.messages.count(activity["text"]) == 1
        assert activity["text"] in cluster._repr_html_()
        (keys,) = Path("keys").iterdir()
        files = {"ca-file": "ca_file", "cert": "client_cert", "key": "client_key"}
        flags = [f"--tls-{flag}={keys}/tls_{name}.pem" for flag, name in files.items()]
        shown = commands.rig("status", cluster.scheduler_address, *flags)
        assert activity["text"] in " ".join(shown.stdout.split()), shown.stderr
        cluster.scale(0)
        wait_until(lambda: not waiting())

    with (
        running(queue="brief", walltime="4", nodes_per_job=2, n_workers=1) as (cluster, _),
        pytest.raises(LaunchError, match=r"it can never run: Partition(NodeLimit|Config)\)$"),
    ):
        cluster.wait_for_workers(1, timeout=SECONDS)


def test_a_job_whose_id_was_lost_is_found_and_its_nodes_show_no_secret(
    slurm, tmp_path, monkeypatch
):
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\n{shutil.which("sbatch")} "$@" >/dev/null; exit 1')
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    secret = new_secret()
    with running(nodes_per_job=2, cores=1, env={"TOKEN": secret}) as (cluster, client):
        cluster.scale(jobs=1)
        cluster.wait_for_workers(2, timeout=120)
        assert [job.job_id for job in cluster.workers.values()] == list(slurm.jobs())
        assert list(client.run(os.getenv, "TOKEN").values()) == [secret] * 2
        shown = slurm("scontrol", "show", "job"), slurm("scontrol", "write", "batch_script", 1, "-")
        assert_hidden(secret, *shown, command_lines(), files_open_to_others(tmp_path))

        # An id that Slurm has forgotten is no failure of squeue.
        asking = cluster.queue_system.survey(cluster._make_job(), ["4711"])
        assert asyncio.run(asking)["4711"].state == "ended"
    assert not slurm.jobs()
