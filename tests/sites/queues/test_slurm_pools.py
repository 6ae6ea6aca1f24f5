"""CPU jobs beside GPU jobs on a real Slurm, with simulated GPUs."""

import collections
import contextlib
import os
import time

import dask.bag
import pytest
from distributed import Client, Event
from support import pipelines
from support.clusters import events
from support.processes import wait_until

from dask_rig import OptionError, demand, gang, here, map_batches
from dask_rig.jobqueue import SLURMCluster

pytestmark = pytest.mark.timeout(600)
SECONDS = 150
QUICKLY = {"interval": "200ms", "target_duration": "1s"}


@contextlib.contextmanager
def running(**cpu):
    pools = {
        "gpu": {"queue": "gpu", "gpus_per_job": 1, "cores": 1},
        "cpu": {"queue": "spare", "cores": 2, "processes": 1, **cpu},
    }
    usual = {"memory": "2GiB", "max_jobs": 2, "shared_temp_directory": "keys", "poll_interval": 1}
    with (
        SLURMCluster(pools=pools, host="127.0.0.1", dashboard_address=None, **usual) as cluster,
        Client(cluster) as client,
    ):
        yield cluster, client


def wait_jobs(slurm, **expected):
    """By partition."""

    def found():
        return collections.Counter(slurm("squeue", "-h", "-t", "PD,R", "-o", "%P").split())

    wait_until(lambda: found() == expected, SECONDS, found)


def test_a_pipeline_gets_the_jobs_that_hold_it_up(slurm):
    def pipeline(decoding, model):
        rows = dask.bag.range(2000, npartitions=2000).map(lambda n: time.sleep(decoding) or n)
        return client.compute(map_batches(rows, lambda batch: time.sleep(model) or batch).sum())

    with running() as (cluster, client):
        adaptive = cluster.adapt(**QUICKLY)
        result = pipeline(decoding=1, model=0.01)
        wait_jobs(slurm, gpu=1, spare=2)
        cluster.wait_for_workers(3, timeout=SECONDS)
        time.sleep(3)
        assert max(entry["groups"].get("gpu", 0) for _, entry in adaptive.log) == 1
        result.cancel()

        result = pipeline(decoding=0.01, model=1)
        wait_jobs(slurm, gpu=2, spare=1)
        result.cancel()
        wait_jobs(slurm)


def test_a_pipeline_is_written_from_full_batches(slurm, tmp_path):
    with running() as (cluster, _):
        for pool in "gpu", "cpu":
            cluster.scale(jobs=1, pool=pool)
        cluster.wait_for_workers(2, timeout=SECONDS)
        pipelines.check_full_batches_are_written(tmp_path)


def test_gpu_jobs_come_for_a_gang_and_go_while_cpu_work_remains(slurm, tmp_path):
    def long_task():
        with open(tmp_path / "starts", "a") as file:
            print(len(here().gpus), file=file)
        Event("finish").wait(SECONDS)

    # Its jobs wait until they are released.
    with running(job_extra_directives=["--hold"], max_jobs=1) as (cluster, client):
        cluster.adapt(**QUICKLY)
        ranks = gang.submit(client, lambda: os.environ["SLURM_JOB_PARTITION"], size=2)
        assert ranks.result(SECONDS) == ["gpu", "gpu"]
        # It needs no GPU, but only GPU workers are there to run it.
        held = client.submit(lambda: "held", resources={"GPU": 1})
        begun = client.submit(long_task)
        wait_until((tmp_path / "starts").exists, SECONDS)
        wait_jobs(slurm, gpu=1, spare=1)
        wait_until(lambda: client.run_on_scheduler(coming) == (1, 0), SECONDS)

        slurm("scontrol", "release", *slurm.jobs("PENDING"))
        cluster.wait_for_workers(1, timeout=SECONDS, pool="cpu")
        assert client.submit(lambda: len(here().gpus)).result(SECONDS) == 0
        Event("finish").set()
        wait_jobs(slurm, spare=1)
        assert client.gather([held, begun]) == ["held", None]
        assert (tmp_path / "starts").read_text() == "1\n"

        # A gang waits for a GPU, although a CPU worker is free.
        assert gang.run(client, lambda: os.environ["SLURM_JOB_PARTITION"], size=1) == ["gpu"]
        assert not events(client, "resource-missing") + events(client, "drain-incomplete")


def coming(dask_scheduler):
    return tuple(demand.groups_coming(dask_scheduler, with_gpus=only) for only in (False, True))


def test_one_pool_is_fixed_and_a_pre_emption_in_the_other_is_one_line(slurm, caplog):
    with pytest.raises(OptionError, match="pool cpu: this site has no queue 'spar'; did you mean"):
        running(queue="spar", min_jobs=1).__enter__()
    assert not slurm.jobs("all") and not os.listdir("keys")

    with running(min_jobs=1) as (cluster, client):
        cluster.adapt(pool="cpu", **QUICKLY)
        cluster.wait_for_workers(1, timeout=SECONDS)
        (first,), held = cluster.job_ids(), client.scatter("held")
        wait_until(lambda: "dask-rig-watch" in slurm("squeue", "--steps", "-o", "%j"), SECONDS)
        slurm("sbatch", "-N2", "--exclusive", "--wrap=true")
        wait_until(lambda: events(client, "group-lost"), SECONDS)
        cluster.scale(jobs=1, pool="gpu")
        cluster.wait_for_workers(2, timeout=SECONDS)
        assert client.submit(str.upper, held).result(SECONDS) == "HELD"
        wait_jobs(slurm, gpu=1, spare=1)
        said = [record.message for record in caplog.records if record.name == "dask_rig"]
        assert said == [f"job {first} of the pool cpu was pre-empted"]
    assert not slurm.jobs()
