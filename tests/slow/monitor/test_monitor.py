"""`dask-rig status`, the dashboard's page, Prometheus and notebook views."""

import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
import time

import pytest
from support.clusters import on, pid_of, running, wait_replaced, workers
from support.monitoring import (
    ODD_NAME,
    SMALL_CARDS,
    fetch,
    make_busy,
    reported,
    scraped,
    status,
    vector,
)
from support.processes import RIG, free_ports, wait_until
from support.simulator import MiB, allocate
from support.tls import write_tls_files

from dask_rig import RigWorker, gang, monitor


def start_children(count):
    sys.kept = [subprocess.Popen(["sleep", "600"]) for _ in range(count)]


def bytes_copied_to_host():
    from distributed import get_worker

    return get_worker().data.cumulative_metrics["device-to-host", "bytes"]


def train():
    time.sleep(600)


@SMALL_CARDS
def test_every_view_agrees_with_what_the_workers_hold():
    from distributed import wait

    config = {"distributed.worker.memory": {"target": 40 / 1024, "spill-compression": False}}
    options = {"config": config, "memory_limit": "1GiB", "device_memory_limit": "40MiB"}
    unlike = [{"gpus": "0,1", "name": "pair"}, {"gpus": "1"}, {"gpus": "none", "name": ODD_NAME}]
    with running(workers=unlike, **options) as (cluster, client):
        address = cluster.scheduler_address
        before = workers(client)["gpu1"]["address"]
        os.kill(pid_of(client, "gpu1"), signal.SIGKILL)
        wait_replaced(client, "gpu1", before)
        held = [client.submit(vector, 16, workers=["pair"], pure=False) for _ in range(6)]
        held.append(client.submit(os.urandom, 3 * MiB, workers=[ODD_NAME]))
        wait(held, timeout=60)
        on(client, "gpu1", allocate, 100 * MiB)
        on(client, ODD_NAME, start_children, 2)
        make_busy(1, 80)

        def summary():
            return {
                name: (
                    [size // MiB for size in worker["stored"].values()],
                    [(gpu["memory_used"] or 0) // MiB for gpu in worker["gpus"]],
                    worker["running_tasks"],
                    worker["children"],
                    worker["restarts"],
                )
                for name, worker in reported(address)[1].items()
            }

        expected = {
            "pair": ([32, 32, 32], [33, 101], 0, 0, 0),
            "gpu1": ([0, 0, 0], [101], 0, 0, 1),
            ODD_NAME: ([0, 3, 0], [], 0, 2, 0),
        }
        wait_until(lambda: summary() == expected, 60, summary)
        wait_until(
            lambda: (
                [gpu["utilization"] for gpu in reported(address)[0]["hosts"][0]["gpus"]] == [80, 0]
            )
        )
        whole, by_name = reported(address)
        assert (whole["version"], whole["totals"]["gpus"], whole["gangs"]) == (1, 2, [])
        assert by_name["gpu1"]["last_fault"] == "was killed by SIGKILL"
        # Four values have left the device. The store's count includes copies that it discarded.
        copied = on(client, "pair", bytes_copied_to_host)
        assert by_name["pair"]["moved"]["device-to-host"] == copied >= 64 * MiB
        assert by_name["pair"]["device_memory_limit"] == 40 * MiB

        lines = [" ".join(line.split()) for line in status(address).stdout.splitlines()]
        assert "3 workers with 2 GPUs on 1 host; 32.00 MiB on device" in lines[0]
        assert "2 GPUs 40% 134.0/512 MiB 32.00 MiB" in lines[3]
        assert lines[4] == f"{ODD_NAME} 3.00 MiB 0 B 0 2 0"
        assert lines[5].endswith("0 0 1 last fault: killed by SIGKILL")
        assert lines[-1].endswith("ago worker gpu1 was killed by SIGKILL; restarting it")
        assert "  pair" not in status(address, "--hosts").stdout

        values = scraped(cluster.dashboard_link)
        assert sum(values("dask_scheduler_workers")) == 3
        assert sorted(values("dask_rig_gpu_memory_used_bytes")) == [33 * MiB, 101 * MiB]
        assert values("dask_rig_gpu_utilization_ratio", gpu="1") == [0.8]
        assert values("dask_rig_worker_gpu_info", gpu="1") == [1, 1]
        assert values("dask_rig_worker_stored_bytes", worker="pair", tier="device") == [32 * MiB]
        assert values("dask_rig_worker_child_processes", worker=ODD_NAME) == [2]
        assert values("dask_rig_worker_restarts_total", worker="gpu1") == [1]
        (written,) = values(
            "dask_rig_worker_moved_bytes_total", worker="pair", activity="disk-write"
        )
        assert written // MiB == 32

        for html in (cluster._repr_html_(), fetch(cluster.dashboard_link, "rig")):
            assert "134.0/512 MiB" in html and "&lt;b id=" in html and "<b id=" not in html
        assert "bokeh" not in sys.modules

        def ranks():
            return sorted(
                rank for worker in reported(address)[1].values() for rank in worker["ranks"]
            )

        training = gang.submit(client, train)
        wait_until(
            lambda: ranks() == [0, 1] and reported(address)[0]["totals"]["children"] == 4, 60
        )
        wait_until(lambda: reported(address)[1]["gpu1"]["gang"])
        (listed,) = reported(address)[0]["gangs"]
        assert (listed["name"], listed["size"], listed["workers"]) == ("train", 2, ["gpu1", "pair"])
        assert "Gang train (" in status(address).stdout
        assert scraped(cluster.dashboard_link)("dask_rig_gang_ranks", function="train") == [2]
        training.cancel()
        held.append(client.submit(train, workers=[ODD_NAME]))
        wait_until(lambda: not reported(address)[0]["gangs"])
        wait_until(lambda: reported(address)[1][ODD_NAME]["running_tasks"] == 1)
    assert "This cluster is closed" in cluster._repr_html_()


def test_a_stock_scheduler_with_tls(commands, tmp_path, monkeypatch):
    from distributed import Client, Worker

    monkeypatch.chdir(tmp_path)
    security, tls = write_tls_files(tmp_path)
    flags = ["--host", "127.0.0.1", "--port", 0, "--dashboard-address", "127.0.0.1:0", *tls]
    flags += ["--no-dashboard", "--scheduler-file", "s.json"]
    stock = commands.start(sys.executable, "-m", "distributed.cli.dask_scheduler", *flags)
    wait_until(lambda: status("s.json", *tls).stdout.endswith(": no workers\n"), 60)
    joining = {"scheduler_file": "s.json", "security": security, "host": "127.0.0.1"}
    with (
        RigWorker(n_workers=1, gpus="none", name="ours", dashboard=False, **joining),
        Client(scheduler_file="s.json", security=security) as client,
    ):

        async def start_theirs():
            address = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
            return await Worker(name="theirs", nthreads=1, **address, **joining)

        theirs = client.sync(start_theirs)
        whole, by_name = reported("--scheduler-file", "s.json", *tls)
        assert [host["totals"]["workers"] for host in whole["hosts"]] == [2]
        assert [by_name[name]["restarts"] for name in ("ours", "theirs")] == [0, None]
        assert by_name["theirs"]["moved"]["disk-write"] is None
        refused = status(theirs.address, *tls)
        assert refused.exit_code == 1 and "not a worker's" in refused.stderr
        client.sync(theirs.close)
        assert "needs TLS; give --tls-ca-file" in status("s.json").stderr

        check_that_a_fault_stays_visible(client, joining, tls)
        check_the_view_of_a_remote_scheduler(client, stock)

        assert "dask_rig_" not in fetch(client.dashboard_link, "metrics")
        for _ in range(2):
            client.run_on_scheduler(monitor.dask_setup)
        assert scraped(client.dashboard_link)("dask_rig_worker_restarts_total", worker="ours") == [
            0
        ]
        assert scraped(client.dashboard_link)("dask_rig_faults_total", kind="worker") == [1]
        assert ">ours<" in fetch(client.dashboard_link, "rig")

        command = [
            *RIG,
            "status",
            "s.json",
            "--watch",
            "--interval",
            "50ms",
            "--timeout",
            "60s",
            *tls,
        ]
        as_lines = commands.start(*command, "--json")

        def has_warned(text):
            """Stalls the scheduler after a few updates, until the terminal says so."""
            is_old = "These figures are" in text and text.count("ours") > 2
            if text.count("ours") > 2:
                stock.send_signal(signal.SIGCONT if is_old else signal.SIGSTOP)
            return is_old

        assert "Restarts" in watched_in_a_terminal(command, until=has_warned)
        wait_until(lambda: as_lines.output.count('"version"') > 2, 60)
    stock.kill()
    assert as_lines.wait(60) == 1
    updates = [json.loads(line) for line in as_lines.output.splitlines() if line.startswith("{")]
    assert updates[0]["time"] < updates[1]["time"] and updates[0]["hosts"]
    assert "has gone" in as_lines.output and "Traceback" not in as_lines.output


def check_that_a_fault_stays_visible(client, joining, tls):
    """With nothing of ours in the scheduler."""
    step = {"text": "embed: 3 of 9 partitions", "done": 3, "token": b"\xff"}
    client.set_metadata(["dask-rig-activities", "steps"], [step])
    client.log_event("dask-rig", ["not", "ours"])
    options = {"gpus": "none", "name": "lone", "dashboard": False, "nanny": False}
    with RigWorker(n_workers=1, **options, **joining):
        os.kill(pid_of(client, "lone"), signal.SIGKILL)
        wait_until(lambda: reported("s.json", *tls)[0]["faults"], 60)
    whole, by_name = reported("s.json", *tls)
    assert [fault["action"] for fault in whole["faults"]] == ["worker-died"]
    assert whole["activities"]["steps"][0]["done"] == 3
    assert 0 <= time.time() - whole["time"] < 60 and list(by_name) == ["ours"]
    text = status("s.json", *tls).stdout
    assert "\n  embed: 3 of 9 partitions\n" in text and "worker lone was killed by SIGKILL" in text


def check_the_view_of_a_remote_scheduler(client, stock):
    from distributed import rpc
    from distributed.deploy import Cluster

    async def on_its_loop():
        return monitor.cluster_html(remote)

    remote = Cluster(loop=client.loop)
    remote.scheduler_comm = rpc(client.scheduler.address, connection_args=client.connection_args)
    remote.sync(remote._start)
    with remote:
        held = client.submit(bytes, 5 * MiB, workers=["ours"])
        wait_until(lambda: "5.00 MiB on host" in monitor.cluster_html(remote), 60)
        held.release()
        wait_until(lambda: " 0 B on host" in remote.sync(on_its_loop), 60)
        html = remote.sync(on_its_loop)
        assert "embed: 3 of 9" in html and "worker lone was killed" in html
        stock.send_signal(signal.SIGSTOP)
        try:
            html = monitor.cluster_html(remote)
        finally:
            stock.send_signal(signal.SIGCONT)
        assert "The scheduler does not answer. These figures are" in html and ">ours<" in html


def watched_in_a_terminal(command, until):
    """What it drew before Ctrl-C, which must end it well."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    settings = {"stdout": theirs, "stderr": theirs, "env": {**os.environ, "TERM": "xterm"}}
    process = subprocess.Popen(["env", "--default-signal=INT", *command], stdin=theirs, **settings)
    drawn = []

    def text():
        while select.select([ours], [], [], 0)[0]:
            drawn.append(os.read(ours, 65536))
        return b"".join(drawn).decode(errors="replace")

    try:
        wait_until(lambda: until(text()), 60, text)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: text() and process.poll() is not None, 60, text)
        assert process.returncode == 0 and "\x1b[2K" in text()
        return text()
    finally:
        process.kill()
        process.wait(10)
        os.close(ours)
        os.close(theirs)


def test_the_preload_serves_its_own_scheduler_alone(scheduler):
    from distributed import LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    preloading = {"dashboard": False, "preload": ["dask_rig.monitor"]}
    with LocalCluster(n_workers=0, scheduler_kwargs=preloading, **settings) as cluster:
        assert scraped(cluster.dashboard_link)("dask_rig_gangs") == [0]
        assert "no workers" in fetch(cluster.dashboard_link, "rig")
        wrong_port = status(cluster.dashboard_link.split("/")[2], "--timeout", "100ms")
        assert wrong_port.exit_code == 1 and "not the dashboard's port" in wrong_port.stderr
        assert "dask_rig_" not in fetch(scheduler.dashboard_link, "metrics")
    with pytest.raises(ValueError, match="is for a scheduler, not a Client"):
        monitor.attach(scheduler)


def test_bad_requests_get_one_clear_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key.pem").touch()
    for arguments, code, complaint in [
        ([], 2, "no scheduler address"),
        (["missing.json"], 2, "missing.json; check the path, and that the scheduler is running"),
        (["tcp://127.0.0.1:1", "--scheduler-file", "s.json"], 2, "not both"),
        (["http://127.0.0.1:8787/status"], 2, "is a dashboard"),
        (["tcp://127.0.0.1:port"], 2, "bad scheduler address"),
        (["--tls-key", "key.pem"], 2, "all three"),
        (["--interval", "0"], 2, "a time above 0"),
        ([f"127.0.0.1:{free_ports(1)}", "--timeout", "200ms"], 1, "could not reach a scheduler"),
    ]:
        done = status(*arguments)
        assert (done.exit_code, done.stdout) == (code, ""), arguments
        assert complaint in done.stderr and "Traceback" not in done.stderr
