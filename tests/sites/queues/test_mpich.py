"""`dask-rig run` under MPICH's real launcher, Hydra."""

import os
import subprocess
import sys

import pytest
from support.labs import LABS, simulated_host, unpacked, uuid_on
from support.processes import RIG

SCRIPT = """
    import sys
    from distributed import Client
    from dask_rig import here

    with Client() as client:
        slots = client.run(here).values()
        print("found", client.scheduler.address[:3], *sorted(s.gpus[0].uuid for s in slots))
    sys.exit(5)
"""


@pytest.fixture
def mpiexec(commands, tmp_path):
    """Three tasks on a machine with two GPUs. Gives the exit status and the output."""
    programs = unpacked("mpich") / "usr"
    # Hydra would listen on every address.
    preload = tmp_path / "loopback.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", preload, LABS / "loopback.c"], check=True)
    env = os.environ | simulated_host(tmp_path, "m", 2) | {"LD_PRELOAD": str(preload)}
    env["LD_LIBRARY_PATH"] += f":{programs}/lib/x86_64-linux-gnu"
    hydra = [programs / "bin/mpiexec.hydra", "-launcher", "fork", "-localhost", "127.0.0.1"]
    hydra += ["-genv", "LD_PRELOAD", "", "-n", "3"]

    def identities():
        source = "import os; from dask_rig.allocation.tasks import this_task; "
        source += "os.write(1, f'{this_task(os.environ).launch_id} '.encode())"
        process = commands.start(*hydra, sys.executable, "-c", source, env=env)
        assert process.wait(150) == 0, process.output
        return process.output.split()

    def run(*flags):
        own = ["--shared-directory", "meeting", *flags, commands.write("script.py", SCRIPT)]
        process = commands.start(*hydra, *RIG, "run", "--host", "127.0.0.1", *own, env=env)
        status = process.wait(150)
        assert "Traceback" not in process.output
        assert not list(tmp_path.glob("meeting/*"))
        return status, process.output

    run.identities = identities
    return run


def test_the_tasks_make_one_cluster_and_the_script_runs_once(mpiexec):
    status, output = mpiexec()
    assert status == 5, output
    found = [line.split() for line in output.splitlines() if line.startswith("found")]
    assert found == [["found", "tls", *sorted(uuid_on("m", n) for n in (0, 1))]]
    assert "2 workers on 1 node, from 3 tasks" in output


def test_workers_that_cannot_start_end_every_task(mpiexec):
    status, output = mpiexec("--gpus-per-worker", "3")
    assert status == 1, output
    assert output.count("cannot be split evenly") == 1 and "found" not in output


def test_two_launches_of_one_command_cannot_be_confused(mpiexec):
    one, other = mpiexec.identities(), mpiexec.identities()
    assert one == one[:1] * 3 and other == other[:1] * 3 and one != other
