"""`dask-rig run` under srun and mpirun."""

import json
import math
import os
import struct
import subprocess
import sys

import pytest
from support.labs import need, simulated_host, uuid_on
from support.leaks import assert_hidden, new_secret
from support.processes import RIG

from dask_rig import OptionError
from dask_rig.allocation.grants import Grant, Offer, assign
from dask_rig.allocation.tasks import this_task

SCRIPT = """
    import json, os, stat, sys
    from distributed import Client
    from dask_rig import here

    def place():
        slot = here()
        node = os.environ.get("SLURMD_NODENAME")
        return node, [gpu.uuid for gpu in slot.gpus], slot.memory_limit, slot.nthreads

    key = os.environ["DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY"]
    with Client() as client:
        found = {
            "address": client.scheduler.address,
            "workers": sorted(client.run(place).values()),
            "key": [key, stat.S_IMODE(os.stat(key).st_mode)],
        }
    print("found", json.dumps(found))
    sys.exit(int(sys.argv[1]))
"""


def launch(commands, launcher, *flags, status=0, env=None):
    script = commands.write("script.py", SCRIPT)
    meeting = commands.folder / "meet ing"
    own = ["--host", "127.0.0.1", "--shared-directory", meeting, *flags]
    process = commands.start(*launcher, *RIG, "run", *own, script, status, env=env)
    code = process.wait(150)
    assert not list(meeting.glob("*"))
    return code, process.output


def found_in(output):
    (line,) = [line for line in output.splitlines() if line.startswith("found ")]
    assert "Traceback" not in output
    found = json.loads(line.removeprefix("found "))
    assert found["address"].startswith("tls://")
    assert found["key"][1] == 0o600
    assert not os.path.exists(found["key"][0])
    return found["workers"]


@pytest.mark.parametrize(
    "shape",
    [
        "--ntasks-per-node=1 --gres=gpu:2",
        "--ntasks-per-node=2 --gpus-per-task=1",
        "--ntasks-per-node=3 --gres=gpu:2",
    ],
)
def test_each_shape_of_srun_gives_one_worker_per_gpu(slurm, commands, shape):
    code, output = launch(commands, ["srun", "-N2", "--mem=2G", *shape.split()], status=7)
    assert code == 7, output
    assert found_in(output) == sorted(
        [node, [uuid_on(node, index)], 2**30, 1] for node in ("n1", "n2") for index in (0, 1)
    )
    assert "4 workers on 2 nodes" in output


def test_a_task_that_fails_is_named_and_ends_them_all(slurm, commands):
    # Of these five GPUs, the second node has one.
    code, output = launch(commands, ["srun", "-N2", "-n2", "--gpus=5"], "--gpus-per-worker", "2")
    assert code == 1
    assert output.count("Error: ") == 1, output
    assert "cannot be split evenly" in output
    assert "task 1 on n2: " in output or "task 0 on n1: " in output
    assert "found" not in output
    assert not slurm.jobs()


def test_mpirun(commands, tmp_path):
    need("mpirun")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3"]
    mpirun += ["--mca", "oob_tcp_if_include", "lo", "--mca", "plm", "isolated"]
    code, output = launch(
        commands, mpirun, status=5, env=os.environ | simulated_host(tmp_path, "m", 2)
    )
    assert code == 5, output
    assert sorted(gpus for _, gpus, _, _ in found_in(output)) == sorted(
        [uuid_on("m", n)] for n in (0, 1)
    )


def test_a_task_that_waits_alone_says_what_to_do(commands):
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    for rank, complaint in [(0, "such as task 1, did not appear"), (1, "--shared-directory")]:
        env = os.environ | step | {"SLURM_PROCID": str(rank)}
        code, output = launch(commands, [], "--death-timeout", "1s", env=env)
        assert (code, complaint in output, "Traceback" in output) == (1, True, False), output


def test_which_processes_are_tasks():
    step = {
        "SLURM_JOB_ID": "9",
        "SLURM_STEP_ID": "0",
        "SLURM_PROCID": "1",
        "SLURM_STEP_NUM_TASKS": "4",
    }
    mpich = {"PMI_RANK": "2", "PMI_SIZE": "8", "MPI_LOCALNRANKS": "4"}
    assert (this_task(step).rank, this_task(step).size) == (1, 4)
    assert (this_task(step | mpich).rank, this_task(step | mpich).size) == (2, 8)
    assert this_task(step).launch_id == this_task(step | {"SLURM_PROCID": "3"}).launch_id
    assert this_task(step).launch_id != this_task(step | {"SLURM_STEP_ID": "1"}).launch_id
    for alone in (
        {},
        {"SLURM_JOB_ID": "9", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"},  # A batch script.
        step | {"SLURM_STEP_NUM_TASKS": "1"},
        step | {"SLURM_STEP_ID": "4294967290"},
        step | {"_DASK_RIG_IN_ALLOCATION": "1"},
    ):
        assert this_task(alone) is None

    # A shell under --pty is alone, and the tasks of an srun typed into it are not.
    source = "import os, sys; from dask_rig.allocation.tasks import this_task; "
    command = [sys.executable, "-c", source + "print(this_task(os.environ) is None)"]
    settings = {"env": os.environ | step | {"SLURM_PTY_PORT": "1"}, "capture_output": True}
    ours, terminal = os.openpty()
    said = [
        subprocess.run(command, stdin=f, **settings).stdout for f in (terminal, subprocess.PIPE)
    ]
    os.close(ours), os.close(terminal)
    assert said == [b"True\n", b"False\n"]


@pytest.mark.parametrize(
    "variables",
    [
        "PALS_RANKID=2 PALS_LOCAL_SIZE=4 PMI_RANK=2 PMI_SIZE=8",
        "PMI_RANK=2 PMI_SIZE=8",
        "MV2_COMM_WORLD_RANK=2 MV2_COMM_WORLD_SIZE=8",
        "JSM_NAMESPACE_RANK=2 JSM_NAMESPACE_SIZE=8 PMIX_RANK=2",
        "FLUX_TASK_RANK=2 FLUX_JOB_SIZE=8 PALS_RANKID=2",
        "RANK=2 WORLD_SIZE=8 TORCHELASTIC_RUN_ID=none",
    ],
)
def test_other_launchers_also_from_within_a_step_of_srun(variables):
    own = dict(word.split("=") for word in variables.split())
    step = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
    assert [(task.rank, task.size) for task in map(this_task, [own, step | own])] == [(2, 8)] * 2


def pals(folder, rank, tasks):
    """As its mpiexec sets them with PMIx. The file has the header that Slurm and Flux write."""
    (folder / "apinfo").write_bytes(struct.pack("iN" + "NNi" * 5, 5, 0, *[0] * 8, tasks, *[0] * 6))
    variables = {"PALS_RANKID": rank, "PMIX_RANK": rank, "PALS_LOCAL_SIZE": tasks}
    variables |= {"PALS_APID": folder.name, "PALS_APINFO": folder / "apinfo"}
    return {name: str(value) for name, value in variables.items()}


def test_a_launcher_that_does_not_count_its_tasks_is_refused_until_told(tmp_path):
    for own in ({"PMIX_RANK": "0"}, {"ALPS_APP_PE": "1"}, {"PALS_RANKID": "0"}, {"PMI_ID": "1"}):
        with pytest.raises(OptionError, match="give that number as --ntasks, or --alone"):
            this_task(own)
        assert this_task(own, ntasks=2).size == 2
    with pytest.raises(OptionError, match="one of several copies"):
        this_task({"PBS_NODENUM": "1"})
    assert this_task({"PBS_NODENUM": "0", "RANK": "1", "WORLD_SIZE": "2"}) is None
    assert this_task(pals(tmp_path, 0, 1)) is None
    step = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
    assert this_task(step | {"PMIX_RANK": "0"}) is None
    one, other = (this_task(pals(tmp_path, 1, 2) | {"PALS_APID": id}) for id in "ab")
    assert one.launch_id != other.launch_id


def test_under_pals_the_script_runs_once_and_no_task_shows_a_secret(commands, tmp_path):
    source = """
        import os
        from distributed import Client
        from support.leaks import assert_hidden, command_lines

        with Client() as client:
            (secret,) = client.run(os.getenv, "TOKEN").values()
            assert_hidden(secret, command_lines())
            print("ran", secret[::-1])
    """
    secret, script = new_secret(), commands.write("script.py", source)
    flags = ["--shared-directory", "meeting", "--nworkers", 1, "--env", f"TOKEN={secret}", script]
    tasks = [
        commands.start(*RIG, "run", *flags, env=os.environ | pals(tmp_path, n, 2)) for n in (0, 1)
    ]
    assert [task.wait(150) for task in tasks] == [0, 0], tasks[0].output
    assert [task.output.count(f"ran {secret[::-1]}") for task in tasks] == [1, 0]
    assert_hidden(secret, *(task.output for task in tasks))


def test_a_job_that_asked_for_no_gpu_takes_none_of_those_that_it_sees(slurm, commands):
    code, output = launch(commands, ["srun", "-N2", "-n2", "--mem=2G"])
    assert code == 0, output
    assert [found[:2] for found in found_in(output)] == [["n1", []], ["n2", []]]


def offer(gpus, cpus, node="a", node_cores=math.inf):
    return Offer(node, list(gpus), list(cpus), len(cpus), node_cores, 1200)


def test_tasks_pool_their_cores_and_never_share_a_gpu():
    bound = [offer("", [n]) for n in range(4)]
    assert assign(bound) == [Grant([0, 1, 2, 3], 4, 1200, None), None, None, None]
    unbound = [offer(gpu, range(16), node_cores=8) for gpu in "xy"]
    assert [grant[1:] for grant in assign(unbound)] == [(4, 600, None)] * 2
    overlapping = [
        offer("xy", [0]),
        offer("yz", [1]),
        offer("z", [2]),
        offer("", [3]),
        offer("", [0], "b"),
    ]
    assert assign(overlapping) == [
        *(Grant([0], 1, 600, None), Grant([1], 1, 600, ["z"]), None, None),
        Grant([0], 1, 1200, None),
    ]
