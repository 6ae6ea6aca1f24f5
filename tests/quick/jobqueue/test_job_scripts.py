"""What goes into a job's script, for several nodes and for the habits of dask-jobqueue's users."""

import os
import subprocess

import pytest
from support.queues import described, lines_of

from dask_rig import OptionError, RigWarning
from dask_rig.deploy.job_paths import scratch_path, transferred_files
from dask_rig.jobqueue import HTCondorCluster, LSFCluster, PBSCluster, SGECluster, SLURMCluster
from dask_rig.jobqueue.shell import with_exec
from dask_rig.machine import limits


@pytest.mark.parametrize(
    ("cls", "options", "directives", "launcher"),
    [
        (SLURMCluster, {}, ["-N 3", "--ntasks-per-node=1", "--gres=gpu:2"], "srun --nodes=3 "),
        (
            PBSCluster,
            {},
            ["-l select=3:ncpus=8:mem=8192MB:ngpus=2", "-l place=scatter"],
            "pbsdsh --",
        ),
        (PBSCluster, {"resource_spec": "nodes=1:ppn=8"}, ["-l nodes=3:ppn=8:gpus=2"], "pbsdsh -u"),
        (LSFCluster, {}, ["-n 24", '-R "span[ptile=8]"'], "blaunch -z"),
        (PBSCluster, {"node_launcher": "mpiexec -ppn 1"}, [], "mpiexec -ppn 1 /bin/bash"),
    ],
)
def test_several_nodes_are_booked_and_used(cls, options, directives, launcher):
    cluster = described(cls, nodes_per_job=3, gpus_per_job=2, **options)
    header = [line.partition(" ")[2] for line in cluster.job_header.splitlines()]
    assert set(directives) <= set(header)
    assert not {"-n 1", "-n 8", '-R "span[hosts=1]"'} & set(header)
    assert launcher in cluster.job_script()
    assert cluster._fleets[0].shape == (6, 24, 24 * 2**30)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (SLURMCluster, {"job_extra_directives": ["-N2", "--gres=gpu:2"]}),
        (SLURMCluster, {"job_extra_directives": ["--nodes=2-2", "--gpus=4"]}),
        (SLURMCluster, {"job_extra_directives": ["--nodes 2", "-n 4", "--gpus-per-task=1"]}),
        (SLURMCluster, {"job_extra_directives": ["-n 8", "--ntasks-per-node=4", "--gres=gpu:2"]}),
        (PBSCluster, {"resource_spec": "select=2:ncpus=8:ngpus=2"}),
        (PBSCluster, {"resource_spec": "nodes=2:ppn=8:gpus=2"}),
        (LSFCluster, {"ncpus": 4, "job_extra_directives": ['-R "span[ptile=2]" -gpu num=1/task']}),
    ],
)
def test_nodes_in_directives_mean_the_same(cls, options):
    cluster = described(cls, **options)
    assert cluster._fleets[0].shape.workers == 4
    assert cluster.job_script() == described(cls, nodes_per_job=2, **options).job_script()
    with pytest.raises(OptionError, match="nodes_per_job=3, but the job's directives ask for 2"):
        described(cls, nodes_per_job=3, **options)


@pytest.mark.parametrize(
    ("cls", "options", "complaint"),
    [
        (SLURMCluster, {"nodes_per_job": 0}, "bad nodes_per_job"),
        (SLURMCluster, {"job_extra_directives": ["-N 2-4"]}, "give one number"),
        (SLURMCluster, {"job_extra_directives": ["-N 2", "-G 3"]}, "spread evenly"),
        (SLURMCluster, {"job_extra_directives": ["--mem=1G", "--mem-per-cpu=1G"]}, "only one"),
        (SLURMCluster, {"job_extra_directives": ["--mem-per-cpu=1 --mem-per-gpu=1"]}, "only one"),
        (SLURMCluster, {"drain_signal": "KILL"}, "bad drain_signal"),
        (SLURMCluster, {"poll_interval": 0}, "flood"),
        (PBSCluster, {"resource_spec": "select=2:mpiprocs=8"}, "give node_launcher"),
        (PBSCluster, {"resource_spec": "ncpus=8", "nodes_per_job": 2}, "select=2"),
        (SGECluster, {"nodes_per_job": 2}, "-pe mpi 16"),
        (SGECluster, {"nodes_per_job": 2, "job_extra_directives": ["-pe a 16"]}, "node_launcher"),
        (HTCondorCluster, {"nodes_per_job": 2}, "has one node"),
    ],
)
def test_refusals(cls, options, complaint):
    with pytest.raises(OptionError, match=complaint):
        described(cls, **options)


def test_a_list_of_nodes_gets_no_count_beside_it():
    assert "#SBATCH -N 1" in lines_of(SLURMCluster)
    assert "#SBATCH -N 1" not in lines_of(SLURMCluster, job_extra_directives=["--nodelist=a,b"])


def test_a_python_that_reaches_the_nodes_itself_is_left_to():
    command = lines_of(SLURMCluster, nodes_per_job=2, python="srun python")[-1]
    assert "srun python -m dask_rig.cli.worker" in command and "--job-nodes=2" in command


@pytest.mark.parametrize(
    ("options", "request_", "total"),
    [
        ({"memory": 0}, "--mem=0", False),
        ({"memory": "0GB", "job_mem": "0"}, "--mem=0", False),
        ({"job_extra_directives": ["--mem-per-gpu=4G", "-G1"]}, "--mem-per-gpu=4G", True),
        ({"job_extra_directives": ["--mem-per-cpu 1G"]}, "--mem-per-cpu 1G", True),
    ],
)
def test_slurm_gets_one_request_for_memory(options, request_, total):
    lines = lines_of(SLURMCluster, **options)
    assert [line for line in lines if line.startswith("#SBATCH --mem")] == [f"#SBATCH {request_}"]
    assert ("--total-memory" in lines[-1]) == total


@pytest.mark.parametrize(
    ("cls", "options", "signals"),
    [
        (SLURMCluster, {}, set()),
        (SLURMCluster, {"job_extra_directives": ["--signal=B:USR1@90"]}, {"USR1"}),
        (PBSCluster, {"drain_signal": ["sigurg", 1]}, {"URG", "HUP"}),
        (LSFCluster, {}, {"INT", "USR2"}),
        (SGECluster, {}, {"USR1", "USR2", "XCPU"}),
    ],
)
def test_the_signals_that_a_job_drains_on(cls, options, signals):
    words = [word.partition("=") for word in lines_of(cls, **options)[-1].split()]
    assert {value for flag, _, value in words if flag == "--job-warning"} == signals


@pytest.mark.parametrize(
    ("python", "value", "is_replaced"),
    [
        ("A=1 B='x; y' ./show", "1", True),
        ("cd . && export A=2; ./show", "2", True),
        ("A=$(echo 3 | cat) exec ./show", "3", True),
        ('A=`echo 6 | cat` B="a && b" $(echo ./show)', "6", True),
        ("A=4 nice ./show", "4", True),
        ("wrapped() { A=5 ./show; }; wrapped", "5", False),
    ],
)
def test_a_python_may_be_shell_text(tmp_path, python, value, is_replaced):
    (tmp_path / "show").write_text("#!/bin/sh\necho $A $$\n")
    (tmp_path / "show").chmod(0o755)
    for shell in ("sh", "bash"):
        script = f"echo $$; {with_exec(f'{python} -m module')}; true"
        own, found, pid = subprocess.check_output([shell, "-c", script], cwd=tmp_path).split()
        assert (found.decode(), own == pid) == (value, is_replaced)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("${SET:-/tmp}/a", "/s/a"),
        ("${EMPTY:-/tmp}", "/tmp"),
        ("/a${EMPTY-b}", "/a"),
        ("${UNSET_HERE:-${EMPTY:-$SET}}/a b", "/s/a b"),
        ('"$SET/a b"', "/s/a b"),
        ("${SET%s}${JOB:+job}${SET:?}", "/job/s"),
        ("/${UNSET_HERE:?}/${EMPTY:-$(echo x)}", "/${UNSET_HERE:?}/${EMPTY:-$(echo x)}"),
        ("/tmp/dask-$JOB.d", "/tmp/dask-7.d"),
        ("/tmp/it's$JOB/$JOB", "/tmp/it's$JOB/7"),
        ("/$(touch x)/$UNSET_HERE", "/$(touch x)/$UNSET_HERE"),
    ],
)
def test_scratch_is_named_by_the_nodes_variables(monkeypatch, written, meant):
    for name, value in {"SET": "/s", "EMPTY": "", "JOB": "7"}.items():
        monkeypatch.setenv(name, value)
    assert scratch_path(written) == meant


def test_a_command_in_a_scratch_path_is_mentioned():
    with pytest.warns(RigWarning, match="no command in local_directory is run"):
        described(SLURMCluster, local_directory="$(mktemp -d)")


def test_htcondor_takes_the_files_that_a_job_names(tmp_path, monkeypatch):
    def sent(**directives):
        options = {"security": True, "shared_temp_directory": str(tmp_path), "preload": preloads}
        lines = lines_of(HTCondorCluster, job_extra_directives=directives, **options)
        lists = [line.split(" = ")[1] for line in lines if line.startswith("transfer_input_files")]
        return [os.path.basename(path) for own in lists for path in own.split(",")]

    (tmp_path / "setup.py").touch()
    preloads = [str(tmp_path / "setup.py"), "a.module"]
    ours = ["tls_ca_file.pem", "tls_worker_cert.pem", "tls_worker_key.pem", "setup.py"]
    ours.append("dask-rig-options")
    assert sent(transfer_input_files="env.tar") == ["env.tar", *ours]
    assert sent(should_transfer_files="no") == []

    monkeypatch.setenv("_CONDOR_SCRATCH_DIR", str(tmp_path))
    named = {"preload": ("/far/setup.py", "a.module"), "tls_key": "/shared/key.pem"}
    assert transferred_files(named) == {"preload": preloads, "tls_key": "/shared/key.pem"}


def test_variables_that_say_less_than_a_job_has(tmp_path):
    (tmp_path / "nodes").write_text("a\na\na\nb\nb\nb\n")
    pbs = {"PBS_JOBID": "1", "NCPUS": "2", "PBS_NODEFILE": str(tmp_path / "nodes")}
    assert (limits.batch_cpus(pbs)["PBS"], limits.booked_nodes(pbs)) == (6, 2)
    assert limits.booked_nodes({"LSB_MCPU_HOSTS": "a 4 b 4 c 4 "}) == 3
    slurm = {"SLURM_MEM_PER_NODE": "1", "SLURM_MEM_PER_CPU": "512", "SLURM_CPUS_ON_NODE": "4"}
    assert limits.slurm_memory(slurm) == 2**31


@pytest.mark.parametrize(
    ("bounds", "complaint"),
    [({}, "needs a maximum"), ({"minimum": 5, "maximum": 7}, "no number of jobs lies between")],
)
def test_a_hard_maximum_that_cannot_hold_is_refused(bounds, complaint):
    with pytest.raises(OptionError, match=complaint):
        described(SLURMCluster, processes=4).adapt(hard_maximum=True, **bounds)
