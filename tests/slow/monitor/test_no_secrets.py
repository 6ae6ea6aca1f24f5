"""No value of `env`, and no token from Dask's config, is in what a cluster or `doctor` shows."""

import os
import signal

import dask.config
from distributed import Client
from support.clusters import pid_of
from support.monitoring import fetch, status
from support.processes import wait_until

from dask_rig import LocalRigCluster
from dask_rig.monitor.observer import status_in

MARKER = "s3cr3t-marker"


def test_the_status_identity_and_logs_have_none(capfd):
    options = {"gpus": "none", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"coiled.token": f"config-{MARKER}"}),
        LocalRigCluster(1, env={"HF_TOKEN": MARKER}, silence_logs=False, **options) as cluster,
        Client(cluster) as client,
    ):
        assert client.submit(os.getenv, "HF_TOKEN").result(60) == MARKER
        os.kill(pid_of(client, cluster.slots[0].name), signal.SIGKILL)
        wait_until(lambda: status_in(cluster.scheduler)["totals"]["restarts"], 60)
        client.wait_for_workers(1, timeout=60)
        shown = [
            status(cluster.scheduler_address).stdout,
            status("--json", cluster.scheduler_address).stdout,
            fetch(cluster.dashboard_link, "rig"),
            fetch(cluster.dashboard_link, "metrics"),
            cluster._repr_html_(),
            cluster.scheduler.identity(),
            client.get_events(),
            cluster.get_logs(),
        ]
    assert all(shown) and "killed by SIGKILL" in shown[0]
    assert MARKER not in repr([shown, capfd.readouterr()])


def test_the_report_of_doctor_has_none(commands):
    given = {"DASK_COILED__TOKEN": MARKER, "DASK_RIG__ENV__HF_TOKEN": MARKER}
    # The worker fails, so its error is quoted too.
    flags = ["--gpus", "none", "--env", f"OTHER={MARKER}", "--pre-import", "fails"]
    commands.write("fails.py", "raise RuntimeError('on purpose')")
    env = {**os.environ, **given, "PYTHONPATH": f".{os.pathsep}{os.environ['PYTHONPATH']}"}
    done = commands.rig("doctor", *flags, env=env)
    assert "on purpose" in done.stdout and MARKER not in done.stdout + done.stderr
