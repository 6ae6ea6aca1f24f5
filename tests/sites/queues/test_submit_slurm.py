"""`dask-rig submit`, and the commands that find a run, on a real Slurm."""

import json
import os
import signal
import stat
import sys
from pathlib import Path

import psutil
import pytest
from submitted import Login
from support.processes import wait_until

import dask_rig
from dask_rig.jobqueue import SLURMCluster

POOLS = {"gpu": {"gpus_per_job": 1, "queue": "gpu"}, "cpu": {"queue": "gpu", "max_jobs": 2}}
# In a program that has yet to import dask-jobqueue, which takes Ctrl-C for itself.
CONNECT = """
import signal, dask_rig
before = signal.getsignal(signal.SIGINT)
try:
    dask_rig.connect("night", wait=0.1)
finally:
    assert signal.getsignal(signal.SIGINT) is before
"""


@pytest.fixture
def login(slurm, tmp_path, monkeypatch):
    login = Login(tmp_path, sys.executable, os.environ, ["squeue", "-h"], pools=POOLS)
    monkeypatch.setenv("DASK_RIG_RUNS", str(login.runs))
    return login


def kill_all_of(attempt):
    """As a failing node would, leaving no process to clear up."""
    driver = psutil.Process(attempt["pid"])
    for process in [driver, *driver.children(recursive=True)]:
        process.send_signal(signal.SIGSTOP)
    for process in [*driver.children(recursive=True), driver]:
        process.kill()


def test_a_run_waits_is_watched_is_pre_empted_and_fails(login, slurm):
    slurm("scontrol", "update", "PartitionName=spare", "State=DOWN", "GraceTime=0", "MaxTime=900")
    script = ("project/script.py", "--name", "a b")
    said = login.submit("night", "--resubmit", 1, "--driver", "queue=spare", script=script)
    assert "walltime of 12:00:00" in said
    login.write("project/myproj/__init__.py", "raise SystemExit('edited')")
    assert login.rig("status", "night").startswith("night: waiting\n")
    assert "night is still waiting" in login.submit("night", status=2)
    said = login.shell(sys.executable, "-c", CONNECT, status=1)
    assert "night has no scheduler at present (job " in said.splitlines()[-1]
    slurm("scontrol", "update", "PartitionName=spare", "State=UP")

    first = login.wait_started("night")
    assert "['--name', 'a b']" in login.rig("logs", "night")
    status = login.rig("status", first["job_id"])
    assert status.startswith("night: running") and "1 worker" in status
    assert f"ssh -N -L 8787:{first['dashboard'].split('/')[2]} " in status
    assert stat.S_IMODE((login.runs / "night").stat().st_mode) == 0o700
    assert "needs TLS" in login.rig("status", first["address"], status=2)
    with dask_rig.connect("night") as client:
        worker_job = client.submit(os.getenv, "SLURM_JOB_ID").result()
    assert "all workers have joined" in login.rig("logs", "night", "--job", worker_job)

    node = slurm("squeue", "-h", "-j", first["job_id"], "-o", "%N").strip()
    is_beside = slurm("squeue", "-h", "-j", worker_job, "-o", "%N").strip() == node
    slurm("sbatch", "-w", node, "-c", 8 - is_beside, "--wrap", "true")
    login.wait_started("night", times=2)
    assert worker_job not in slurm.jobs()
    login.write("go", "0")
    assert login.wait_ended("night")["state"] == "failed"
    status = login.rig("status", "night")
    assert "went without closing" not in status
    assert "ZeroDivisionError" in status and f"job {first['job_id']} was pre-empted" in status
    with pytest.raises(dask_rig.RunError, match=r"has ended \(failed\)"):
        dask_rig.connect("night")


def test_no_job_outlives_its_run(login, slurm):
    # The GPU jobs stay in the queue, where no loss of the scheduler can end them.
    slurm("scontrol", "update", "PartitionName=spare", "State=DOWN")
    pools = "pools={cpu: {min_jobs: 1}, gpu: {gpus_per_job: 1, queue: spare, min_jobs: 2}}"
    for name in ("killed", "scancelled", "cancelled"):
        login.submit(name, "--resubmit", 1, "--set", pools, "--driver", "memory=1GB")
    kill_all_of(login.wait_started("killed"))
    slurm("scancel", login.wait_started("scancelled")["job_id"])
    login.wait_started("cancelled")
    assert login.rig("cancel", "cancelled") == "Cancelled cancelled.\n"
    for name in ("killed", "scancelled", "cancelled"):
        login.wait_ended(name)
    listed = [
        (r["name"], r["state"], len(r["attempts"])) for r in json.loads(login.rig("list", "--json"))
    ]
    assert listed == [
        ("cancelled", "cancelled", 1),
        ("scancelled", "cancelled", 1),
        ("killed", "failed", 1),
    ]


def test_what_cannot_work_says_why(login, slurm, tmp_path):
    said = login.submit("a", "--set", "pools={gpu: {queue: gpuu}}", status=2)
    assert said == "Error: in the pool gpu: this site has no queue 'gpuu'; did you mean 'gpu'?\n"
    assert "would not run such a job" in login.submit("a", "--driver", "memory=9TB", status=2)
    said = login.submit("a", "--driver", "queue=brief", "--walltime", "1-0", status=2)
    assert "brief allows 5:00 at most, not 1-0" in said
    assert not login.runs.exists() and not slurm.jobs("all")

    (tmp_path / "bin").mkdir()
    login.write("bin/sbatch", "#!/bin/sh\necho 'sbatch: error: Access denied' >&2; exit 1")
    os.chmod(tmp_path / "bin/sbatch", 0o755)
    login.submit("forbidden", "--prologue", f"PATH={tmp_path}/bin:$PATH")
    login.submit("no-driver", "--prologue", "echo no such module; exit 3")
    only_workers = [
        "--prologue",
        "echo no such module; exit 3",
        "--driver",
        "job_script_prologue=[]",
    ]
    login.submit("no-workers", *only_workers)
    reason = login.record("forbidden", "outcome")["reason"]
    assert "Access denied" in reason and "`srun dask-rig run SCRIPT`" in reason
    assert "no job of the pool cpu could start" in login.wait_ended("no-workers")["reason"]
    for name in ("no-driver", "no-workers"):
        status = login.rig("status", name)
        assert status.startswith(f"{name}: failed") and "no such module" in status


def test_runs_that_were_not_submitted_are_found_too(login, slurm):
    def logs():
        return login.folder.glob("slurm-*.out")

    run = f"srun {sys.executable} -m dask_rig run --host 127.0.0.1 --nworkers 1 project/script.py"
    login.environ["HOME"] = str(login.folder)
    job = login.shell("sbatch", "--parsable", "-N", 2, "--wrap", run).strip()
    alone = login.shell("sbatch", "--parsable", "--wrap", run.removeprefix("srun ")).strip()
    settings = {"cores": 1, "memory": "1GB", "host": "127.0.0.1", "dashboard_address": None}
    with SLURMCluster(name="mine", queue="spare", shared_temp_directory="keys", **settings) as own:
        slurm("scontrol", "update", "PartitionName=spare", "State=DOWN")
        own.scale(jobs=1)
        with dask_rig.connect("mine") as client:
            assert client.scheduler.address == own.scheduler_address
        wait_until(lambda: "".join(map(Path.read_text, logs())).count("found as-sub") == 2, 90)
        assert "\ntls://127.0.0.1:" in login.rig("status", alone)
        assert "2 workers" in login.rig("status", job)
        assert "found as-submitted" in login.rig("logs", job)
        login.rig("cancel", job, alone, "mine")
        wait_until(lambda: not login.jobs() and own.scheduler.status.name == "closed", 30)
    assert [run["state"] for run in json.loads(login.rig("list", "--json"))] == ["cancelled"] * 3
    assert not list(login.runs.glob("*/private"))
