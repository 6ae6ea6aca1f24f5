"""Jobs on one node, whose queue lets each see all of its four simulated GPUs."""

import os
import sys

import pytest
from support.labs import simulated_host, uuid_on

JOB = """
    import os, sys, time
    from dask_rig.deploy import job_gpus

    job_gpus._WAIT_SECONDS = 0
    job_gpus.claim_gpus(int(sys.argv[1]))
    print(f"has {os.environ['CUDA_VISIBLE_DEVICES']}.", flush=True)
    time.sleep(600)
"""
OTHER_PROGRAM = """
    import time
    from support.simulator import allocate, use_first_gpu

    use_first_gpu(), allocate(2**20)
    print("has 0.", flush=True)
    time.sleep(600)
"""


@pytest.fixture
def node(tmp_path):
    """Named after the test, since locks are for the whole host."""
    return tmp_path.name


@pytest.fixture
def start(commands, tmp_path, node):
    env = os.environ | simulated_host(tmp_path, node)

    def start(gpus, expected, source=JOB, **variables):
        path = commands.write("job.py", source)
        job = commands.start(sys.executable, path, gpus, env=env | variables)
        job.wait_for(expected)
        return job

    return start


def test_jobs_take_gpus_that_no_job_or_other_program_has(start):
    start(0, "has 0.", OTHER_PROGRAM)
    first = start(2, "has 1,2.")
    assert start(2, "other jobs leave 1 free").wait(30) == 1
    first.kill(), first.wait(30)
    start(3, "has 1,2,3.")


def test_what_the_queue_says_comes_first(start, node):
    start(2, "has 1,3.", SGE_HGR_gpu="gpu1 gpu3")
    start(1, "has 2.", SGE_HGR_cuda=uuid_on(node, 2))
    # A site may let jobs share a GPU, by giving each the same mask.
    start(1, "has 2.", CUDA_VISIBLE_DEVICES="2")
    start(4, "other jobs leave 1 free")


def test_a_run_in_the_users_own_job_keeps_to_the_gpus_that_grid_engine_names(
    commands, tmp_path, node
):
    source = """
        from distributed import Client
        from dask_rig import here

        with Client() as client:
            print([slot.gpus[0].uuid for slot in client.run(here).values()])
    """
    env = os.environ | simulated_host(tmp_path, node) | {"SGE_ROOT": "/", "SGE_HGR_gpu": "2"}
    done = commands.rig("run", commands.write("script.py", source), env=env)
    assert done.stdout == f"{[uuid_on(node, 2)]}\n", done.stderr
