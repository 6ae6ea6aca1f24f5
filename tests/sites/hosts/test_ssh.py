"""Clusters over a real sshd. Each imagined host is a Python with GPUs of its own."""

import os
import signal
import sys
import urllib.request

import dask.config
import distributed
import psutil
import pytest
from distributed import Client
from support import pipelines
from support.clusters import events, listening, on, on_each, workers
from support.labs import uuid_on
from support.leaks import assert_hidden, command_lines, new_secret
from support.offspring import start_stubborn_children
from support.processes import RIG, free_ports, wait_gone, wait_until

from dask_rig import LaunchError, OptionError, here
from dask_rig.ssh import SSHCluster, read_hostfile
from dask_rig.ssh.command import command_for
from dask_rig.ssh.hosts import parse_hosts

AWKWARD = "a b'c\"d$HOME;`x`"


def host(sshd, name, gpus=0, **overrides):
    return {"host": "127.0.0.1", "remote_python": sshd.python(name, gpus), **overrides}


def place():
    return (
        os.path.basename(os.environ["RIG_TEST_HOST"]),
        [gpu.uuid for gpu in here().gpus],
        here().nthreads,
    )


def test_each_host_sizes_itself_and_a_lost_one_comes_back(sshd, capfd):
    hosts = [host(sshd, "a", gpus=2), host(sshd, "b", nprocs=1, nthreads=3, env={"OWN": "b"})]
    options = {"threads_per_worker": 2, "env": {"ODD": AWKWARD}, "dashboard_address": "127.0.0.1:0"}
    with SSHCluster(hosts, sshd.connect_options, **options) as cluster, Client(cluster) as client:
        assert cluster.scheduler_address.startswith("tls://127.0.0.1:")
        places = on_each(client, place)
        assert list(places.values()).count(("b", [], 3)) == 1
        assert sorted(p for p in places.values() if p[0] == "a") == sorted(
            ("a", [uuid_on("a", n)], 2) for n in (0, 1)
        )
        assert set(client.run(os.getenv, "ODD").values()) == {AWKWARD}
        assert set().union(*client.run(listening).values()) == {"127.0.0.1"}
        assert not any("PRIVATE" in " ".join(process.cmdline()) for process in sshd.processes())
        health = cluster.dashboard_link.replace("/status", "/health")
        assert urllib.request.urlopen(health, timeout=30).read() == b"ok"

        (lone,) = [name for name, found in places.items() if found[0] == "b"]
        assert on(client, lone, os.getenv, "OWN") == "b"
        on(client, lone, print, "said remotely", flush=True)
        wait_until(lambda: "[127.0.0.1] said remotely" in capfd.readouterr().err)

        # Its connection drops: the sshd process that serves it dies.
        tree = [psutil.Process(pid) for pid in on(client, lone, start_stubborn_children)]
        before = sshd.processes("b")
        next(parent for parent in tree[0].parents() if parent.name().startswith("sshd")).kill()
        wait_gone([*tree, *before], 15)
        (lost,) = wait_until(lambda: events(client, "group-lost"))
        assert "the launcher on 127.0.0.1 has ended (the connection dropped)" in lost["message"]
        cluster.wait_for_workers(3, timeout=60)

        held = [client.scatter(name, workers=[name]) for name in workers(client)]
        values = client.gather(held)
        cluster.scale(hosts=1)
        wait_until(lambda: len(workers(client)) < 3 and len(cluster.workers) == 1)
        assert client.gather(held) == values
        with pytest.raises(OptionError, match="cannot scale to 3 hosts: there are 2"):
            cluster.scale(hosts=3)
    wait_gone(sshd.processes(), 5)


def test_all_output_arrives_and_no_secret_shows(sshd, capfd):
    secret = new_secret()
    # Not the shell's last command, so that the shell stays in the list of processes.
    python = f'python() {{ "{sshd.python("a")}" "$@"; true; }}; python'
    options = {"env": {"TOKEN": secret}, "prologue": f"export OWN={secret}", "nprocs": 1}
    options.update(remote_python=python, dashboard_address=None)
    lines = ["2026-01-01 - train - INFO - epoch 1", "dask-rig answers: 1", "dask-rig has started"]

    def secrets():
        return {os.environ["TOKEN"], os.environ["OWN"], dask.config.get("storage.token")}

    with dask.config.set({"storage.token": secret}):
        cluster = SSHCluster("127.0.0.1", sshd.connect_options, **options)
    with cluster, Client(cluster) as client:
        assert client.submit(secrets).result() == {secret}
        shown = cluster, cluster.scheduler, cluster.workers, vars(cluster), client.get_events()
        assert_hidden(secret, command_lines(), *shown)
        client.submit(print, "\n".join(lines), flush=True).result()
    assert capfd.readouterr().err.splitlines() == [f"[127.0.0.1] {line}" for line in lines]


def test_remote_errors_name_their_host_and_leave_nothing(sshd):
    good = host(sshd, "good", nprocs=1)
    closed = f"127.0.0.1:{free_ports(1)}"
    for hosts, complaint in [
        (
            [good, host(sshd, "bad", gpus=0) | {"gpus": "7"}],
            "launcher on 127.0.0.1 could not start its workers: GPUs were asked",
        ),
        ([good, closed], f"SSH to {closed} failed"),
        (
            [{**good, "remote_python": "/no/such python/bin/python"}],
            r"(?s)scheduler on 127.0.0.1 did not start \(exit status 127\).*remote_python",
        ),
    ]:
        with pytest.raises(LaunchError, match=complaint):
            SSHCluster(hosts, sshd.connect_options, dashboard_address=None)
        wait_gone(sshd.processes(), 5)


def test_a_pipeline_is_written_from_full_batches(sshd, tmp_path):
    hosts = [host(sshd, "a", gpus=1), host(sshd, "b", nprocs=1)]
    with (
        SSHCluster(hosts, sshd.connect_options, dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        client.wait_for_workers(2, timeout=60)
        pipelines.check_full_batches_are_written(tmp_path)


def test_run_over_hosts_and_a_killed_client_leaves_nothing(sshd, commands):
    commands.write("beside.py", "VALUE = 42")
    source = """
        import sys, time, beside
        from distributed import Client
        from dask_rig import here

        with Client() as client:
            found = client.run(lambda: (len(here().gpus), here().nthreads, beside.VALUE))
            print(client.scheduler.address[:3], sorted(found.values()), flush=True)
            time.sleep(int(sys.argv[1]))
        sys.exit(9)
    """
    script, config = commands.write("script.py", source), sshd.config("alpha", "beta")
    lines = [
        f'alpha slots=8 remote_python="{sshd.python("a", 2)}"  # two GPUs',
        f'beta remote_python="{sshd.python("b")}" nprocs=1 nthreads=3',
    ]
    hostfile = commands.write("hosts.txt", "\n".join(lines))
    done = commands.rig("run", "--hostfile", hostfile, "--ssh-config", config, script, 0)
    assert (done.returncode, done.stdout) == (9, "tls [(0, 3, 42), (1, 1, 42), (1, 1, 42)]\n"), (
        done.stderr
    )
    assert "Traceback" not in done.stderr
    wait_gone(sshd.processes(), 5)

    flags = [
        "--hosts",
        "alpha,beta",
        "--remote-python",
        sshd.python("c"),
        "--nprocs",
        1,
        "--nthreads",
        1,
    ]
    program = commands.start(
        *RIG,
        "run",
        *flags,
        "--ssh-config",
        config,
        script,
        600,
        env=os.environ | {"TMPDIR": str(commands.folder)},
    )
    program.wait_for("tls [(0, 1, 42), (0, 1, 42)]", 90)
    assert sshd.processes("c")
    program.kill()
    wait_gone(sshd.processes(), 15)


def test_stock_ssh_cluster_fills_the_host_and_will_not_take_its_gpus_twice(sshd):
    settings = {
        "connect_options": sshd.connect_options,
        "scheduler_options": {"host": "127.0.0.1", "port": 0, "dashboard_address": "127.0.0.1:0"},
        "worker_class": "dask_rig.RigWorker",
        "remote_python": '"{}"'.format(sshd.python("a", 2)),
    }
    with (
        distributed.SSHCluster(["127.0.0.1"] * 2, **settings) as cluster,
        Client(cluster) as client,
    ):
        client.wait_for_workers(2, timeout=60)
        assert sorted(found[1] for found in on_each(client, place).values()) == sorted(
            [uuid_on("a", n)] for n in (0, 1)
        )
        twice = cluster.worker_spec[0]["options"] | {"kwargs": {"n_workers": 2}}

        async def start_twice():
            worker = cluster.worker_spec[0]["cls"](cluster.scheduler_address, **twice)
            try:
                await worker
            finally:
                await worker.close()

        with pytest.warns(UserWarning, match="already has GPUs 0, 1.*give it nprocs"):
            with pytest.raises(Exception, match="Worker failed to start"):
                cluster.sync(start_twice)
            wait_until(lambda: events(client, "launch-failed"))
            client.get_events("warn")


def test_dask_ssh_starts_workers_that_may_have_children(sshd, commands):
    def child_pid():
        import multiprocessing

        with multiprocessing.Pool(1) as pool:
            return pool.apply(os.getpid) != os.getpid()

    # `dask ssh` gives its scheduler no host, so this Python adds one.
    python = commands.write(
        "python",
        f"""\
        #!/bin/sh
        case "$2" in
            *scheduler) set -- "$@" --host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0
        esac
        exec "{sshd.python("a")}" "$@"
        """,
    )
    python.chmod(0o755)
    port = free_ports(1)
    flags = ["--ssh-port", sshd.port, "--ssh-private-key", sshd.key, "--scheduler-port", port]
    flags += [
        "--remote-python",
        python,
        "--remote-dask-worker",
        "dask_rig.cli.worker",
        "--nworkers",
        2,
    ]
    program = commands.start(sys.executable, "-m", "distributed.cli.dask_ssh", *flags, "127.0.0.1")
    with Client(f"127.0.0.1:{port}", timeout=60) as client:
        client.wait_for_workers(2, timeout=60)
        assert list(on_each(client, child_pid).values()) == [True, True]
    program.send_signal(signal.SIGINT)
    program.wait(60)


def test_a_path_to_python_is_quoted_and_shell_text_is_kept():
    for given, start in {
        "/opt/my env/bin/python": "exec '/opt/my env/bin/python'",
        "~/env/bin/python": "exec ~/env/bin/python",
        "/usr/bin/env A=1 ~/env/bin/python": "/usr/bin/env A=1 ~/env/bin/python",
        "/usr/bin/env A=1 $ENV/bin/python": "/usr/bin/env A=1 $ENV/bin/python",
        '"$CONDA_EXE" run -n ml python': '"$CONDA_EXE" run --no-capture-output -n ml python',
        "conda run --live-stream python": "conda run --live-stream python",
    }.items():
        (host,) = parse_hosts("a", remote_python=given)
        assert command_for(host, "x") == (f"{start} -m x", "")


def test_hosts_as_people_write_them(tmp_path):
    parsed = parse_hosts("me@a:2222, [::1]:22 fe80::1 b b", {"username": "you"})
    assert [(h.name, h.connect_options) for h in parsed] == [
        ("a", {"username": "me", "port": 2222}),
        ("::1", {"username": "you", "port": 22}),
        ("fe80::1", {"username": "you"}),
        ("b", {"username": "you"}),
    ]
    assert parse_hosts({"a": {"gpus": [1]}, "b": None})[0].overrides == {"gpus": [1]}
    text = "version=1\n# it's ours\n\na slots=4 # Al's\n"
    text += """b, c  gpus = 0,1 env=A=1 env='B = x #y'  # the "old" two\n"""
    shared = {"gpus": "0,1", "env": ["A=1", "B = x #y"]}
    for encoding, ending in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        (tmp_path / "hosts").write_text(text, encoding, newline=ending)
        assert read_hostfile(tmp_path / "hosts") == [
            {"host": "a"},
            *({"host": h, **shared} for h in "bc"),
        ]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "names no host"),
        ("a\nb gpus=0 1", "line 2: '1' should look like option=value"),
        ("a 4", "for a count, write nworkers=4"),
        ("gpus=0", "no host"),
        ("a gpus=0 gpus=1", "given twice"),
        ("a;rm", "bad host"),
        ("a:99999", "bad port"),
        ("version=2", "upgrade dask-rig"),
        ("a nthreds=2", "for the host a: unknown option 'nthreds'"),
        ("a nworkers=0", "no host has any workers"),
    ],
)
def test_a_bad_host_file_is_refused_before_any_connection(tmp_path, text, complaint):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(OptionError, match=complaint):
        SSHCluster(read_hostfile(tmp_path / "hosts"), {"proxy_command": "false"})
