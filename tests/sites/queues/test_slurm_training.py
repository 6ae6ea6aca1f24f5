"""Real DDP training on a Slurm job that is pre-empted, or that reaches its walltime."""

import os
import sys
import time
from pathlib import Path

import dask.array as da
import numpy
import pytest
from distributed import Client
from support.processes import wait_until

from dask_rig import gang
from dask_rig.jobqueue import SLURMCluster

pytestmark = pytest.mark.timeout(400)
SECONDS, STEPS, PAUSE_AT = 150, 40, 13


def train(checkpoint, saving_seconds=0):
    """With a checkpoint, its first attempt waits in the middle of an epoch for the notice."""
    import torch

    me = gang.current()
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loader, step = me.shard.loader(8, shuffle=True), 0
    parts = {"model": model, "optimiser": optimiser, "loader": loader}
    if me.attempt:
        saved = torch.load(checkpoint)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    while step < STEPS:
        for x, y in loader:
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimiser.step()
            step += 1
            gang.report(step=step)
            while (
                checkpoint and (me.attempt, me.rank, step) == (0, 1, PAUSE_AT) and not me.stopping
            ):
                time.sleep(0.01)
            if me.should_stop():
                if me.rank == 0:
                    time.sleep(saving_seconds)
                    state = {name: part.state_dict() for name, part in parts.items()}
                    torch.save({**state, "step": step}, checkpoint)
                return "half trained"
    return model.module.weight.detach().numpy()


def data():
    x = da.random.default_rng(0).normal(size=(160, 4), chunks=(40, 4)).astype("float32")
    return {"data": (x, x.sum(axis=1, keepdims=True)), "split": "ordered", "size": 2}


def cluster_for(**options):
    usual = {"cores": 2, "processes": 2, "memory": "4GiB", "shared_temp_directory": "keys"}
    return SLURMCluster(
        host="127.0.0.1", dashboard_address=None, poll_interval=1, n_workers=2, **usual, **options
    )


def test_training_saves_within_the_grace_time_and_waits_for_the_next_job(slurm, tmp_path):
    with (
        cluster_for(queue="spare", drain_timeout=4, pre_import="torch,torch._dynamo") as cluster,
        Client(cluster) as client,
    ):
        # Saving takes longer than drain_timeout, and the next job longer than wait.
        handle = gang.submit(client, train, tmp_path / "saved.pt", 6, **data(), wait=3)
        assert any(report["step"] == PAUSE_AT for report in handle.reports())
        wait_until(lambda: "dask-rig-watch" in slurm("squeue", "--steps", "-o", "%j"), SECONDS)
        urgent = slurm("sbatch", "--parsable", "-N2", "--exclusive", "--wrap=sleep 600").strip()
        wait_until(lambda: urgent in slurm.jobs("RUNNING"), SECONDS)
        with pytest.raises(TimeoutError) as still_waiting:
            handle.result(5)
        assert not isinstance(still_waiting.value, gang.GangError)
        assert "workers are on their way" in handle.reason
        slurm("scancel", urgent)
        found = handle.result(SECONDS)
        numpy.testing.assert_array_equal(found, gang.run(client, train, None, **data()))
    for rank in (0, 1):
        steps = [(each.attempt, each["step"]) for each in handle.reports() if each.rank == rank]
        assert [step for _, step in steps] == list(range(1, STEPS + 1))
        assert dict(steps)[0] in (PAUSE_AT, PAUSE_AT + 1)


def test_a_gang_moves_to_the_job_that_replaces_one_near_its_walltime(slurm):
    def count():
        me, steps = gang.current(), 0
        while me.attempt == 0 and not me.should_stop():
            time.sleep(0.01)
            steps += 1
        gang.report(steps=steps, job=os.environ["SLURM_JOB_ID"])
        return me.attempt

    with cluster_for(walltime="1", renew_ahead=55) as cluster, Client(cluster) as client:
        handle = gang.submit(client, count, size=2)
        assert handle.result(SECONDS) == [1, 1]
    first, second, third, _ = handle.reports()
    assert first == second and first["steps"] and first["job"] != third["job"]


SAVING_SCRIPT = """
import pathlib, sys, time
from dask_rig import gang
from distributed import Client

def train(path):
    while not gang.current().should_stop():
        path.with_suffix(".began").touch()
        time.sleep(0.1)
    time.sleep(1)
    path.touch()

gang.run(Client(), train, pathlib.Path(sys.argv[1]).resolve())
"""


def test_ranks_save_before_the_job_of_their_own_script_ends(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_RIG_RUNS", str(tmp_path / "runs"))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "script.py").write_text(SAVING_SCRIPT)
    run = f"{sys.executable} -m dask_rig run --host 127.0.0.1 --nworkers 1 script.py"
    # Slurm tells a pre-emption to every process of a step, and to none outside one.
    slurm("sbatch", "-p", "spare", "-w", "n2", "--wrap", f"srun {run} in-step")
    slurm("sbatch", "-p", "spare", "-w", "n2", "--wrap", f"{run} outside")
    slurm("sbatch", "--time=1", "-w", "n1", "--wrap", f"{run} walltime")
    wait_until(lambda: all(Path(f"{n}.began").exists() for n in ("in-step", "outside")), SECONDS)
    wait_until(lambda: slurm("squeue", "--steps", "-o", "%j").count("dask-rig-watch") == 2, SECONDS)
    slurm("sbatch", "-w", "n2", "--exclusive", "--wrap=true")
    for name in ("in-step", "outside", "walltime"):
        wait_until(Path(name).exists, SECONDS)
