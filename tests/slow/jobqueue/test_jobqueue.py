"""Job scripts and refusals for every queue. test_slurm.py runs real jobs."""

import asyncio
import functools
import inspect
import os
import shlex
import signal
import sys
import time

import dask.config
import psutil
import pytest
from distributed import Client, Worker
from support.clusters import events
from support.leaks import assert_hidden, command_lines, files_open_to_others, new_secret
from support.processes import is_running, wait_gone, wait_until
from support.queues import USUAL, described, lines_of

from dask_rig import LaunchError, OptionError, Options, here
from dask_rig.deploy.remote import with_job_variables
from dask_rig.jobqueue import HTCondorCluster, LSFCluster, PBSCluster, SGECluster, SLURMCluster
from dask_rig.jobqueue.backend import Jobs
from dask_rig.jobqueue.commands import run
from dask_rig.options.command_line import as_flags
from dask_rig.options.flags import from_flags
from dask_rig.scaling.backend import GroupStatus

AWKWARD = "a b'c\"d$HOME;`x`"


def worker_options(cls, **options):
    words = shlex.split(lines_of(cls, **options)[-1])
    assert words[:4] == ["exec", sys.executable, "-m", "dask_rig.cli.worker"]
    return Options(
        **from_flags([w for w in words[words.index("--managed") + 1 :] if "--job-" not in w])
    )


@pytest.mark.parametrize(
    ("cls", "options", "expected"),
    [
        (SLURMCluster, {}, "#SBATCH --gres=gpu:a100:2"),
        (
            SLURMCluster,
            {"job_extra_directives": ["--gres=ssd:9"]},
            "#SBATCH --gres=ssd:9,gpu:a100:2",
        ),
        (PBSCluster, {}, "#PBS -l select=1:ncpus=8:mem=8192MB:ngpus=2:gpu_type=a100"),
        (
            PBSCluster,
            {"resource_spec": "nodes=1:ppn=8,mem=8gb"},
            "#PBS -l nodes=1:ppn=8:gpus=2:a100,mem=8gb",
        ),
        (PBSCluster, {"resource_spec": "ncpus=8"}, "#PBS -l ngpus=2,gpu_type=a100"),
        (LSFCluster, {}, '#BSUB -gpu "num=2:mode=shared:j_exclusive=yes:gmodel=a100"'),
        (SGECluster, {}, "#$ -l gpu=2,gpu_type=a100"),
        (HTCondorCluster, {}, "request_gpus = 2"),
        (HTCondorCluster, {}, 'require_gpus = DeviceName == "a100"'),
    ],
)
def test_each_queue_gets_its_own_directive(cls, options, expected):
    assert expected in lines_of(cls, gpus_per_job=2, gpu_type="a100", **options)


@pytest.mark.parametrize(
    ("cls", "directives"),
    [
        *((SLURMCluster, [text]) for text in ("--gres gpu:4", "--gres=ssd:1,gpu:a100:4", "-G4")),
        *(
            (SLURMCluster, [text])
            for text in ("--gpus-per-node=a100:4", "--gres=gpu:a:3,gpu:1g.5gb")
        ),
        (SLURMCluster, ["--ntasks=2", "--gpus-per-task=2"]),
        (PBSCluster, ["-l ngpus=4"]),
        (LSFCluster, ['-gpu "num=4:mode=shared"']),
        (SGECluster, ["-l h_vmem=4G,gpu=4"]),
        (HTCondorCluster, {"request_GPUs": 4}),
    ],
)
def test_a_request_by_hand_is_understood_and_not_repeated(cls, directives):
    script = described(cls, job_extra_directives=directives).job_script()
    assert "--n-workers 4" in script
    assert script == described(cls, job_extra_directives=directives, gpus_per_job=4).job_script()
    with pytest.raises(OptionError, match="gpus_per_job=2, but the job's directives ask for 4"):
        described(cls, job_extra_directives=directives, gpus_per_job=2)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"job_extra_directives": ["--gres=gpu:2", "--gpus=3"]}, "ask for 2 and 3 GPUs"),
        ({"job_extra_directives": ["--gpus-per-socket=1"]}, "without saying how many"),
        ({"job_extra_directives": ["--gres=gpu:t4:1"], "gpu_type": "a100"}, "ask for t4"),
        ({"job_extra_directives": "--gres=gpu:1"}, "takes a list"),
        ({"gpu_type": "a100"}, "give gpus_per_job"),
        ({"gpus_per_job": 1, "gpu_type": "a\n#SBATCH"}, "bad gpu_type"),
        ({"gpus_per_job": -1}, "bad gpus_per_job"),
        ({"gpus_per_job": 4, "processes": 3}, "cannot be split evenly"),
        ({"workers_per_gpu": 2}, "give gpus_per_job"),
        ({"queue": "a\nrm -rf x"}, "one line"),
        ({"waltime": "1:00"}, "did you mean 'walltime'"),
        ({"rmm_pool_sise": 1}, "did you mean 'rmm_pool_size'"),
        ({"worker_extra_args": ["--nthread", "2"]}, "did you mean --nthreads"),
        ({"worker_extra_args": ["--nthreads", "2"], "nthreads": 3}, "keep one"),
        ({"workers": [{"name": "a"}]}, "named after their cluster"),
        ({"cores": None}, "missing its cores"),
        ({"cores": 0}, "bad cores"),
        ({"memory": "lots"}, "bad memory"),
        ({"n_workers": -1}, "bad n_workers"),
        ({"config_name": "nonesuch"}, "check config_name"),
        ({"join_timeout": "soon"}, "bad join_timeout"),
    ],
)
def test_refusals(options, complaint):
    with pytest.raises(OptionError, match=complaint):
        described(SLURMCluster, **options)


def test_what_the_launcher_is_told():
    cpu = worker_options(SLURMCluster)
    assert (cpu.gpus, cpu.n_workers, cpu.total_cores, cpu.total_memory) == ("none", 4, 8, 2**33)
    shared = worker_options(SGECluster, gpus_per_job=2, workers_per_gpu=3, rmm_pool_size=0.8)
    assert (shared.n_workers, shared.workers_per_gpu, shared.rmm_pool_size.fraction) == (6, 3, 0.8)
    site = {"processes": 8, "queue": "q", "local-directory": "$TMPDIR", "death-timeout": 7}
    with dask.config.set(
        {f"jobqueue.pbs.{k}": v for k, v in site.items()} | {"rig.retry-on-oom": True}
    ):
        assert worker_options(PBSCluster).n_workers == 8
        configured = worker_options(PBSCluster, gpus_per_job=2)
        assert (configured.n_workers, configured.death_timeout, configured.retry_on_oom) == (
            2,
            7,
            True,
        )
        assert "--local-directory '$TMPDIR'" in lines_of(PBSCluster)[-1]
        assert "#PBS -q q" in lines_of(PBSCluster)
    assert not any(
        "gres" in line
        for line in lines_of(SLURMCluster, gpus_per_job=1, job_directives_skip=["--gres"])
    )


def test_options_come_back_from_a_command_line_as_they_were():
    written = {
        "gpus": [3, 1],
        "env": {"A": AWKWARD, "B": "-x"},
        "resources": {"SSD": 1},
        "workers": [{"nthreads": 1}, {}],
        "nanny": False,
        "memory_limit": None,
        "device_memory_limit": 1.0,
        "worker_port": range(9000, 9003),
        "preload": ["def dask_setup(worker):\n    pass"],
        "worker_class": Worker,
        "config": {"a.b": 1},
    }
    flags, rest = as_flags(written)
    assert set(rest) == {"env", "workers", "preload", "worker_class", "config"}
    assert Options(**from_flags(flags), **rest) == Options(**written)


def test_only_whole_parts_of_a_scratch_path_are_variables(monkeypatch):
    monkeypatch.setenv("JOB", "7")
    assert with_job_variables("$JOB/a${JOB}/$JOB") == "7/a7/7"
    assert with_job_variables("/a$JOB/$JOB b/$UNSET_HERE") == "/a$JOB/$JOB b/$UNSET_HERE"


def test_htcondor_neither_splits_nor_expands_a_value():
    (line,) = [
        x
        for x in lines_of(HTCondorCluster, rmm_log_directory="$(Cluster) $$(Name) 'b'")
        if x.startswith("Arg")
    ]
    assert "$(" not in line
    command = line.removeprefix("Arguments = \"-c '").removesuffix("'\"")
    command = command.replace("''", "'").replace('""', '"')
    assert "$(Cluster) $$(Name) 'b'" in shlex.split(command)


@pytest.mark.parametrize(
    ("cls", "options", "seconds"),
    [
        (PBSCluster, {"walltime": "48:00:30"}, 172830),
        (PBSCluster, {"job_extra_directives": ["-l walltime=90"]}, 90),
        (LSFCluster, {"walltime": "1:30"}, 5400),
        (LSFCluster, {"walltime": "45"}, 2700),
        (SGECluster, {"walltime": "2::"}, 7200),
        (SGECluster, {"job_directives_skip": ["h_rt"]}, None),
        (HTCondorCluster, {"job_extra_directives": {"allowed_execute_duration": 600}}, 600),
    ],
)
def test_walltimes_are_read_in_each_queues_units(cls, options, seconds):
    cluster = described(cls, **options)
    assert cluster.queue_system.walltime_of(cluster._make_job()) == seconds


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a shell script in the place of one of a queue's commands."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)

    def write(name, body):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{inspect.cleandoc(body)}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return write


@pytest.mark.parametrize(
    ("cls", "command", "output", "complaint", "states"),
    [
        (
            PBSCluster,
            "qstat",
            "Job Id: 1.head\n    job_state = Q\n\nJob Id: 2.head\n    job_state = R\n",
            "qstat: 3.head Job has finished, use -x or -H\nqstat: cannot connect (errno=4)",
            ["queued", "running", "ended", None],
        ),
        (
            LSFCluster,
            "bjobs",
            "1 PEND\n2 RUN\n3 EXIT",
            "Job <4> is not found",
            ["queued", "running", "ended", "ended"],
        ),
        (
            SGECluster,
            "qstat",
            "job-ID prior name user state\n---\n 1 0.5 dask me qw 1/1\n"
            " 2 0.5 dask me r 1/1\n 3 0.5 dask me Eqw",
            "",
            ["queued", "running", "ended", "ended"],
        ),
        (
            HTCondorCluster,
            "condor_q",
            "1.0 1 undefined\n2.0 2 undefined\n3.0 5 no disk",
            "",
            ["queued", "running", "ended", "ended"],
        ),
    ],
)
def test_each_queues_listing_is_read(stand_in, cls, command, output, complaint, states):
    stand_in(command, f"printf %s {shlex.quote(output)}; printf %s {shlex.quote(complaint)} >&2")
    cluster = described(cls)
    ids = [f"{n}.0" if cls is HTCondorCluster else str(n) for n in (1, 2, 3, 4)]
    seen = asyncio.run(cluster.queue_system.survey(cluster._make_job(), ids))
    assert [seen.get(id, GroupStatus(None)).state for id in ids] == states


def test_why_a_job_waits_and_until_when(stand_in):
    def seen(cls):
        cluster = described(cls)
        return asyncio.run(cluster.queue_system.survey(cluster._make_job(), ["1", "2"]))

    start = (int(time.time()) // 60 + 90) * 60
    stand_in(
        "qstat",
        f"""printf 'Job Id: 1.head\\n    job_state = Q\\n'
        printf '    comment = Not Running: Insuffic\\n\\tient ngpus\\n'
        echo '    estimated.start_time = {time.ctime(start)}'
        printf 'Job Id: 2.head\\n    job_state = Q\\n    comment = Can Never Run: ncpus\\n'
        """,
    )
    assert seen(PBSCluster) == {
        "1": GroupStatus("queued", "Insufficient ngpus", starts_at=start),
        "2": GroupStatus("ended", "Can Never Run: ncpus", never_ran=True),
    }
    when = time.strftime("%b %d %H:%M", time.localtime(start))
    stand_in("bjobs", f"case $3 in *reason*) echo '1|{when}|No slots;';; *) echo 1 PEND;; esac")
    assert seen(LSFCluster) == {"1": GroupStatus("queued", "No slots", starts_at=start)}
    # Slurm says this of job 1 while its other partition is only full.
    row = "PENDING|N/A|10:00|N/A|N/A|{}|PartitionTimeLimit"
    stand_in("squeue", f"echo '1|{row.format('gpu,brief')}'; echo '2|{row.format('brief')}'")
    assert [own.state for own in seen(SLURMCluster).values()] == ["queued", "ended"]


def test_a_cached_listing_neither_loses_a_new_job_nor_requeues_a_running_one(stand_in):
    cluster = described(PBSCluster)

    async def submit(name):
        job = cluster._make_job()
        job.job_id = "1"
        return job

    async def states(*listings):
        for listing in listings:
            known = f"printf 'Job Id: 1.head\\n job_state = {listing}\\n'"
            stand_in("qstat", known if listing else "echo 'qstat: Unknown Job Id 1.head' >&2")
            yield [seen.state for seen in (await jobs.survey(["a"])).values()]

    async def main():
        await jobs.start("a", lambda: True)
        assert [found async for found in states("", "Q")] == [[], ["queued"]]
        jobs.note_ready("a")
        later = [found async for found in states("Q", "R", "Q", "")]
        assert later == [[], ["running"], ["queued"], ["ended"]]

    jobs = Jobs(cluster.queue_system, submit, None, 1, None)
    asyncio.run(main())


def test_two_lsf_nodes_drain_when_all_their_processes_get_sigint_and_then_sigterm(stand_in):
    """The queue is a stand-in. It has the nodes a and b, and miscounts their cores."""
    stand_in(
        "bsub",
        """cat >job.$$; export LSB_MCPU_HOSTS='a 1 b 1' LSB_DJOB_NUMPROC=1
        env --default-signal=INT sh job.$$ >log.$$ 2>&1 & echo "Job <$!> is submitted." """,
    )
    stand_in(
        "blaunch",
        """trap : INT TERM; hosts=$2; shift 3
        for host in $hosts; do SLURMD_NODENAME=$host env --default-signal=INT "$@" & done
        until wait; do :; done""",
    )
    stand_in("bjobs", "exit 1")
    stand_in("bkill", "true")
    options = {**USUAL, "cores": 2, "processes": 1, "dashboard_address": None, "nodes_per_job": 2}
    options.update(env={"TOKEN": (secret := new_secret())}, shared_temp_directory="private")
    with LSFCluster(1, **options) as cluster, Client(cluster) as client:
        cluster.wait_for_workers(2, timeout=90)
        assert list(client.nthreads().values()) == [min(2, len(os.sched_getaffinity(0)))] * 2
        assert set(client.run(os.getenv, "TOKEN").values()) == {secret}
        assert_hidden(secret, command_lines(), files_open_to_others("."))
        held = client.scatter([1, 2, 3, 4])
        (job,) = cluster.workers.values()
        script = psutil.Process(int(job.job_id))
        everything = [script, *script.children(recursive=True)]
        for signum in (signal.SIGINT, signal.SIGTERM):
            for process in filter(is_running, everything):
                process.send_signal(signum)
        wait_gone(everything, 60)
        assert client.gather(held) == [1, 2, 3, 4]


def test_an_lsf_script_runs_and_is_replaced_ahead_of_a_walltime_that_only_we_know(stand_in):
    """The queue is a stand-in that runs each script at once."""
    stand_in("bsub", 'cat >job.$$; sh job.$$ >log.$$ 2>&1 & echo "Job <$!> is submitted."')
    stand_in("bkill", 'kill "$@"')
    stand_in(
        "bjobs",
        "shift 3; for id; do grep -qs . /proc/$id/cmdline && echo $id RUN || echo $id DONE; done",
    )
    options = {**USUAL, "cores": 1, "dashboard_address": None, "env": {"ODD": AWKWARD}}
    options["shared_temp_directory"] = "private"
    with LSFCluster(1, walltime="0:00.25", **options) as cluster, Client(cluster) as client:
        cluster.wait_for_workers(1, timeout=60)
        held = client.scatter("held")
        assert client.submit(os.getenv, "ODD").result() == AWKWARD
        wait_until(lambda: f"{cluster.name}-0" not in cluster.observed, 60)
        assert client.submit(lambda value: (value, here().memory_limit), held).result() == (
            "held",
            2**33,
        )
        assert events(client, "group-expiring")

        stand_in("bsub", "echo 'Bad queue name. Job not submitted.' >&2; exit 255")
        cluster.scale(jobs=3)
        with pytest.raises(LaunchError, match="bsub said: Bad queue name"):
            cluster.wait_for_workers(3, timeout=60)
    # Closing waits for the queue to take the cancellation, and only briefly for the job's end.
    lines = ((own, own.info["cmdline"] or ()) for own in psutil.process_iter(["cmdline"]))
    wait_gone([own for own, line in lines if f"name {cluster.name}" in " ".join(line)], 45)


def test_requests_that_cannot_be_read_or_dropped_are_refused():
    reserved = {"job_extra_directives": ['-R "rusage[ngpus_physical=2]"']}
    with pytest.raises(OptionError, match="gpus_per_job"):
        described(LSFCluster, **reserved)
    assert "-gpu " not in described(LSFCluster, gpus_per_job=2, **reserved).job_script()
    with pytest.raises(OptionError, match="'request_gpus', which cannot be skipped"):
        described(HTCondorCluster, gpus_per_job=2, job_directives_skip=["request_gpus"])


def test_secrets_reach_the_nodes_of_a_pbs_job_on_no_command_line(stand_in):
    """The queue is a stand-in, whose pbsdsh passes on no variables."""
    stand_in(
        "qsub", 'cp "$1" job.$$; chmod 600 job.$$; setsid sh job.$$ >log.$$ 2>&1 & echo $!.head'
    )
    stand_in(
        "pbsdsh",
        """shift; for host in a b; do env -u OWN SLURMD_NODENAME=$host "$@" & done; wait""",
    )
    stand_in("qstat", "true")
    stand_in("qdel", 'kill -TERM "-$1"')
    secret = new_secret()
    options = {**USUAL, "cores": 1, "dashboard_address": None, "shared_temp_directory": "private"}
    prologue = [f"export OWN={secret} PATH={shlex.quote(os.environ['PATH'])}"]
    options.update(nodes_per_job=2, env={"TOKEN": secret}, job_script_prologue=prologue)
    with PBSCluster(1, **options) as cluster, Client(cluster) as client:
        cluster.wait_for_workers(2, timeout=90)
        for name in ("TOKEN", "OWN"):
            assert list(client.run(os.getenv, name).values()) == [secret] * 2
        shown = [client.get_worker_logs(), client.get_events(), client.scheduler_info()]
        assert "pbsdsh" in command_lines()
        assert_hidden(secret, command_lines(), files_open_to_others("."), *shown)
        script = psutil.Process(int(next(iter(cluster.workers.values())).job_id))
        everything = script.children(recursive=True)
    wait_gone(everything, 60)
    assert not os.listdir("private")


def test_a_secret_that_is_typed_as_a_flag_leaves_the_command_line(scheduler, commands):
    secret = new_secret()
    flags = ["--env", f"A={secret}", f"--env=B={secret}", "--nworkers", 1, "--host", "127.0.0.1"]
    launcher = commands.worker(scheduler.scheduler.address, *flags)
    launcher.wait_for("all workers have joined")
    assert [*scheduler.run(os.getenv, "A").values(), *scheduler.run(os.getenv, "B").values()] == [
        secret
    ] * 2
    status = commands.rig("status", "--json", scheduler.scheduler.address)
    plan = commands.rig("plan", "--json", *flags)
    assert (status.returncode, plan.returncode) == (0, 0) and '"A"' in plan.stdout
    slots = scheduler.run(here)
    assert_hidden(secret, command_lines(), launcher.output, status.stdout, plan.stdout, slots)
    launcher.send_signal(signal.SIGINT)
    launcher.wait(60)


LOST_ANSWERS = {
    PBSCluster: {
        "qsub": r"""printf 'Job Id: 7.head\n    Submit_arguments = \n\t%s' $1 >taken""",
        "qselect": "echo 6.head 7.head",
        "qstat": "printf 'Job Id: 6.head\\n    Submit_arguments = other.sh\\n'; cat listed",
        "qdel": 'echo "$@" >>cancelled; : >listed',
    },
    LSFCluster: {
        "bsub": "sed -n 's/#BSUB -Jd/7/p' >taken",
        "bjobs": "echo 6 -; cat listed",
        "bkill": 'echo "$@" >>cancelled; : >listed',
    },
}


@pytest.mark.parametrize("cls", LOST_ANSWERS)
@pytest.mark.parametrize("is_late", [False, True])
def test_a_job_whose_submission_timed_out_is_kept_or_else_cancelled(
    stand_in, monkeypatch, tmp_path, cls, is_late
):
    """The queues are stand-ins. Real ones are in tests/sites."""
    for name, body in LOST_ANSWERS[cls].items():
        hang = f"; {'' if is_late else 'cp taken listed; '}exec sleep 600"
        stand_in(name, body + hang * name.endswith("sub"))
    (tmp_path / "listed").touch()
    monkeypatch.setattr("dask_rig.jobqueue.commands.COMMAND_SECONDS", 2.0)
    cluster = described(cls)
    jobs = Jobs(cluster.queue_system, functools.partial(cluster._make_job, ""), None, 1, None)

    async def main():
        if is_late:
            with pytest.raises(LaunchError, match="did not answer within 2 s"):
                await jobs.start("a", lambda: True)
            (tmp_path / "taken").replace(tmp_path / "listed")
        else:
            await jobs.start("a", lambda: True)
            assert jobs.label("a") == "job 7"
        await jobs.stop(["a"])
        await jobs.close()

    asyncio.run(main())
    assert (tmp_path / "cancelled").read_text() == "7\n"


def test_the_submitting_hosts_gpus_are_not_passed_on(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "CUDA_VISIBLE_DEVICES" not in asyncio.run(run(["env"])).output
