import json
import os
import signal
import sys
import urllib.request

import psutil
import pytest
from distributed import Client, LocalCluster, get_worker
from distributed.cli import dask_worker
from support.clusters import on, on_each, workers
from support.processes import RIG, free_ports, titled, wait_gone, wait_until
from support.tls import write_tls_files

from dask_rig.cli import worker

# Those of `dask cuda worker` that `dask worker` lacks.
DASK_CUDA_FLAGS = """
    --device-memory-limit --pre-import --multiprocessing-method --enable-cudf-spill
    --disable-cudf-spill --cudf-spill-stats --rmm-pool-size --rmm-maximum-pool-size
    --rmm-managed-memory --no-rmm-managed-memory --rmm-async --no-rmm-async
    --set-rmm-allocator-for-libs --rmm-release-threshold --rmm-log-directory
    --rmm-track-allocations --no-rmm-track-allocations --enable-tcp-over-ucx
    --disable-tcp-over-ucx --enable-infiniband --disable-infiniband --enable-nvlink
    --disable-nvlink --enable-rdmacm --disable-rdmacm --enable-jit-unspill --shared-filesystem
    --net-devices
"""


def flags(command):
    options = [param for param in command.params if param.param_type_name == "option"]
    return {name: (o.is_flag, o.multiple) for o in options for name in (*o.opts, *o.secondary_opts)}


def test_every_flag_of_dask_worker_is_taken_in_the_same_way():
    ours, theirs = flags(worker.main), flags(dask_worker.main)
    assert len(theirs) > 25
    assert {name: ours.get(name) for name in theirs} == theirs
    assert {*DASK_CUDA_FLAGS.split(), "--nprocs", "--env"} <= ours.keys()


def test_dask_rig_is_a_dask_subcommand_that_loads_nothing_else(commands):
    source = """
        import sys
        from dask.__main__ import main
        try:
            main()
        finally:
            print(sorted(name for name in sys.modules if "dask_rig" in name))
    """
    output = commands.script(source, "--help")
    assert "  rig " in output and "['_dask_rig_command']" in output
    assert "--nprocs" in commands.script(source, "rig", "worker", "--help")


def test_worker_flags(commands, scheduler):
    commands.write(
        "setup_me.py",
        """
        import click

        @click.command()
        @click.option("--colour")
        def dask_setup(worker, colour):
            worker.colour = colour
        """,
    )
    commands.write("for_nanny.py", "def dask_setup(nanny): nanny.env['FROM_NANNY'] = 'yes'")
    port, awkward = free_ports(4), "a b='$c' \"d\""
    process = commands.start(
        *(sys.executable, "-m", "dask_rig.cli.worker", "--scheduler-file", "scheduler.json"),
        *("--nprocs", 2, "--nthreads", 3, "--name", "w", "--memory-limit", "1 GB"),
        *("--resources", "SSD=1,MEM=2e9", "--env", f"TEXT={awkward}", "--interface", "lo"),
        *("--worker-port", f"{port}:{port + 1}", "--nanny-port", f"{port + 2}:{port + 3}"),
        *("--pid-file", "pid", "--local-directory", "scratch", "--dashboard-prefix", "/under"),
        *("--preload-nanny", "for_nanny.py", "--preload", "setup_me.py", "--colour", "red"),
    )
    wait_until((commands.folder / "pid").exists)
    scheduler.write_scheduler_file(commands.folder / "scheduler.json")
    process.wait_for("all workers have joined")
    assert (commands.folder / "pid").read_text() == str(process.pid)
    listing = workers(scheduler)
    assert {name: (info["address"], info["nanny"]) for name, info in listing.items()} == {
        f"w-{n}": (f"tcp://127.0.0.1:{port + n}", f"tcp://127.0.0.1:{port + 2 + n}") for n in (0, 1)
    }
    info = listing["w-1"]
    assert (info["nthreads"], info["memory_limit"]) == (3, 10**9)
    assert info["resources"] == {"CPU": 3, "SSD": 1, "MEM": 2e9}
    assert info["local_directory"].startswith(str(commands.folder / "scratch"))
    seen = on(scheduler, "w-1", lambda: (get_worker().colour, dict(os.environ)))
    assert (seen[0], seen[1]["TEXT"], seen[1]["FROM_NANNY"]) == ("red", awkward, "yes")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"http://127.0.0.1:{info['services']['dashboard']}/under/status", timeout=60)
    assert b"Bokeh" in page.read()
    assert "[w-0]" in process.output and "afresh" not in process.output

    scheduler.cluster.close()
    assert process.wait(30) == 0, process.output
    assert not (commands.folder / "pid").exists()


def test_a_lone_worker_with_its_own_addresses(commands, scheduler):
    port = free_ports(1)
    addresses = ["--listen-address", f"tcp://127.0.0.1:{port}"]
    addresses += ["--contact-address", f"tcp://localhost:{port}"]
    env = {**os.environ, "DASK_SCHEDULER_ADDRESS": scheduler.scheduler.address}
    process = commands.worker("--nworkers", 1, "--name", 7, *addresses, env=env)
    process.wait_for("all workers have joined")
    assert on(scheduler, 7, lambda: get_worker().contact_address) == f"tcp://localhost:{port}"


def test_no_nanny_takes_several_workers_and_restarts_none(commands, scheduler):
    process = commands.worker(
        scheduler.scheduler.address, "--nprocs", 2, "--no-nanny", "--name", "w"
    )
    process.wait_for("all workers have joined")
    assert [info["nanny"] for info in workers(scheduler).values()] == [None, None]
    pids = on_each(scheduler, os.getpid)
    os.kill(pids["w-0"], signal.SIGKILL)
    process.wait_for("worker w-0 was killed by SIGKILL; not restarting it")
    assert on_each(scheduler, os.getpid) == {"w-1": pids["w-1"]}
    # Dask will not retire the last worker while it holds a result, and those go a moment later.
    wait_until(lambda: not any(scheduler.has_what().values()))
    scheduler.retire_workers([workers(scheduler)["w-1"]["address"]])
    assert process.wait(30) == 1


def test_a_jobs_launcher_ends_if_the_scheduler_dies_as_the_workers_join(commands):
    dies_at_the_report = """
def dask_setup(scheduler):
    import os
    scheduler.handlers["set_metadata"] = lambda **_: os._exit(1)
"""
    listening = ["--host", "127.0.0.1", "--port", 0, "--dashboard-address", "127.0.0.1:0"]
    flags = [*listening, "--no-dashboard", "--scheduler-file", "scheduler.json"]
    dask = [sys.executable, "-m", "dask"]
    scheduler = commands.start(*dask, "scheduler", *flags, "--preload", dies_at_the_report)
    worker = commands.worker("--scheduler-file", "scheduler.json", "--nprocs", 1, "--managed")
    worker.wait_for("all workers have joined")
    assert scheduler.wait(10) == 1
    worker.wait(20)  # Less than one of Dask's time limits for connecting.
    assert "lost the scheduler" in worker.output and "Traceback" not in worker.output


def test_tls(commands):
    security, tls_flags = write_tls_files(commands.folder)
    options = {"host": "127.0.0.1", "dashboard_address": None, "security": security}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster) as client:
        address = cluster.scheduler_address.removeprefix("tls://")
        process = commands.worker(address, "--nprocs", 1, "--scheduler-sni", "any", *tls_flags)
        process.wait_for("all workers have joined")
        client.restart()
        (info,) = workers(client).values()
        assert info["address"].startswith("tls://") and info["nanny"].startswith("tls://")
    refused = commands.rig("worker", "tcp://127.0.0.1:1", *tls_flags)
    assert refused.returncode == 2 and "use tls://" in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["127.0.0.1:1", "--death-timeout", "1"], 1, "reach a scheduler at tcp://127.0.0.1:1"),
        (["--scheduler-file", "never.json", "--death-timeout", "1"], 1, "never.json within"),
        (["127.0.0.1:1", "--tls-cert", __file__, "--tls-key", __file__], 2, "add --tls-ca-file"),
        (["127.0.0.1:1", "--nthread", "2"], 2, "did you mean --nthreads?"),
        (["127.0.0.1:1", "--gpus", "0-999999999"], 2, "1023"),
        (["127.0.0.1:1", "--nworkers", "1000000"], 2, "1024"),
        (["127.0.0.1:1", "--pid-file", "/proc/no/pid"], 2, "cannot write the pid file"),
        ([], 2, "no scheduler address"),
    ],
)
def test_worker_failures_are_one_clear_error(commands, arguments, status, complaint):
    done = commands.rig("worker", "--no-dashboard", *arguments)
    assert done.returncode == status
    assert complaint in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


def test_a_flag_that_no_preload_takes_is_not_ignored(commands, scheduler):
    done = commands.rig(
        "worker", scheduler.scheduler.address, "--no-dashboard", "--preload", "os", "--nthread", 2
    )
    assert done.returncode == 1 and "--nthread" in done.stderr.splitlines()[-1]


def test_plan_prints_a_table_and_its_reasons(commands):
    done = commands.rig("plan", "--machine", "slurm-job", "--cpu-workers", 2, "--name", "[red]")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["[red]-0", "2", "V100", "32GB", "25.60", "GiB", "32-39", "1", "25.00", "GiB"] in rows
    assert ["[red]-3", "-", "-", "24-39", "7", "25.00", "GiB"] in rows
    assert "the Slurm limit" in done.stdout and "grants GPUs 2, 3" in done.stdout
    done = commands.rig("plan", "--machine", "eight-gpus", "--gpus", 4, "--json")
    (slot,) = json.loads(done.stdout)["workers"]
    assert (slot["gpus"][0]["index"], slot["cpus"]) == (4, list(range(64, 128)))
    assert "chose GPU 4" in done.stderr


def test_run_gives_a_script_its_cluster_and_returns_its_status(commands):
    (commands.folder / "project").mkdir()
    commands.write("project/beside.py", "def triple(x): return 3 * x")
    script = commands.write(
        "project/main.py",
        """
        import sys, beside
        from distributed import Client
        client = Client()
        print(sys.argv[1:], len(client.nthreads()), client.submit(beside.triple, 2).result())
        print(client.scheduler.address)
        client.shutdown()
        sys.exit(7)
        """,
    )
    _, tls_flags = write_tls_files(commands.folder)
    # After the script's shutdown, dialling the scheduler again would take this long.
    env = {**os.environ, "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "10m"}
    for own_flags, scheme in [([], "tcp"), (tls_flags, "tls")]:
        done = commands.rig("run", "--nprocs", 3, *own_flags, script, "--nprocs", "a b", env=env)
        assert done.returncode == 7, done.stderr
        assert done.stdout.startswith(f"['--nprocs', 'a b'] 3 6\n{scheme}://127.0.0.1:")


@pytest.mark.parametrize(
    ("signum", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)]
)
def test_run_leaves_nothing_when_it_is_signalled(commands, signum, status):
    script = commands.write(
        "main.py",
        """
        import subprocess, time
        subprocess.Popen(["sleep", "300"], start_new_session=True)
        print("ready", flush=True)
        time.sleep(300)
        """,
    )
    process = commands.start(*RIG, "run", "--nprocs", 1, script)
    process.wait_for("ready")
    tree = psutil.Process(process.pid).children(recursive=True)
    assert titled("sleep", process.pid) and titled("dask-rig worker", process.pid)
    process.send_signal(signum)
    assert process.wait(30) == status
    wait_gone(tree)
