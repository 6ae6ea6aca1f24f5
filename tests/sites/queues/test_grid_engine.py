"""SGECluster on a real Grid Engine, with simulated GPUs inside the jobs."""

import os
import shlex
import sys

import pytest
from queue_life import Site, places_in, told
from support.labs import lab_running, simulated_host, unpacked, uuid_on
from support.processes import free_ports

from dask_rig import OptionError
from dask_rig.jobqueue import SGECluster

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def grid_engine(tmp_path_factory):
    unpacked("gridengine")
    folder = tmp_path_factory.mktemp("sge")
    with lab_running("sge-lab", folder, SGE_LAB_PORT=free_ports(2)) as variables:
        yield variables


@pytest.fixture
def run(grid_engine, commands):
    def run(story, *directives, prologue=(), **options):
        paths = f"export PYTHONPATH={shlex.quote(os.environ['PYTHONPATH'])}"
        options.update(job_script_prologue=[paths, *prologue], job_extra_directives=directives)
        site = Site(
            "SGECluster", options, ["qdel"], ["qstat"], "offers only hc:gpu=0", ["qstat", "-j", "*"]
        )
        return told(commands, [sys.executable], story, site, os.environ | grid_engine)

    return run


def test_placement_scaling_and_a_lost_job(run, tmp_path):
    machine = [f"export {k}={shlex.quote(v)}" for k, v in simulated_host(tmp_path, "sge").items()]
    # Grid Engine sets no mask, so each job must find two GPUs that the other has not taken.
    # Were the request not divided by the slots, one job would have all four GPUs.
    output = run("scaling", "-pe smp 2", cores=2, gpus_per_job=2, prologue=machine)
    assert [found[:2] for found in places_in(output)] == sorted(
        [uuid_on("sge", index), 2**30] for index in range(4)
    )
    assert "lowered" not in output and "reserved" not in output


def test_pools_follow_a_pipeline(run, tmp_path):
    machine = [f"export {k}={shlex.quote(v)}" for k, v in simulated_host(tmp_path, "sge").items()]
    pools = {"gpu": {"gpus_per_job": 1, "queue": "all.q"}, "cpu": {}}
    run("pools", pools=pools, max_jobs=2, prologue=machine)


def test_results_outlive_the_walltime_and_cores_beyond_the_slots_are_mentioned(run):
    output = run("walltime", walltime="00:00:45", renew_ahead="1m", cores=2, processes=1)
    assert output.count("it uses cores=2, but Grid Engine reserved 1 slot") == 1


def test_a_job_that_fails_at_once_says_why(run):
    output = run("failure", prologue=["echo no such module; exit 3"])
    assert "raised job" in output and "no such module" in output


def test_gpus_are_counted_as_the_site_counts_them(grid_engine, monkeypatch):
    def script(*directives, **options):
        usual = {"cores": 4, "memory": "4GB", "host": "127.0.0.1", "dashboard_address": None}
        with SGECluster(
            job_extra_directives=["-pe smp 4", *directives], security=False, **usual, **options
        ) as cluster:
            return cluster.job_script()

    for name, value in grid_engine.items():
        monkeypatch.setenv(name, value)
    assert "--n-workers 4" in script("-l gpu=1")
    assert "--n-workers 1" in script("-l gpu_card=1")
    with pytest.raises(OptionError, match="4 slots cannot have 2 GPUs"):
        script(gpus_per_job=2)
    with pytest.raises(OptionError, match=r"pool cpu: this site has no queue 'al.q'; did you"):
        script(pools={"cpu": {"queue": "al.q"}})


def test_a_job_whose_id_was_lost_is_found_and_shows_no_secret(run):
    run("lost_answer")
