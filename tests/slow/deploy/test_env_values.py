"""The values of `env` reach the workers, and show nowhere else."""

import logging
import os
import signal

import psutil
import pytest
from support.clusters import on, pid_of, running, wait_replaced, workers

from dask_rig import LaunchError, RigWorker

SECRET = "hf_7c1e90d4aa"


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_no_value_of_env_is_shown(method, caplog, capfd):
    caplog.set_level(logging.DEBUG, "dask_rig")
    # The second is read at exec, so the template has it too.
    env = {"HF_TOKEN": SECRET, "TORCH_HUB_TOKEN": SECRET}
    options = {"env": env, "multiprocessing_method": method, "silence_logs": logging.INFO}
    with running(n_workers=1, **options) as (cluster, client):
        assert on(client, "cpu0", lambda: os.environ["HF_TOKEN"] == SECRET[:3] + SECRET[3:])
        address = workers(client)["cpu0"]["address"]
        os.kill(pid_of(client, "cpu0"), signal.SIGKILL)
        wait_replaced(client, "cpu0", address)
        with pytest.raises(LaunchError) as failed:
            RigWorker(cluster, n_workers=1, host="127.0.0.1", preload="no_such_module", **options)
        shown = [
            *(process.cmdline() for process in psutil.Process().children(recursive=True)),
            *(cluster, cluster._repr_html_(), cluster.options, cluster.rig_plan, cluster.slots),
            *(cluster.workers, cluster.worker_spec, cluster.scheduler_info, cluster.get_logs()),
            *(workers(client), client.get_events(), failed.value, failed.value.__notes__),
        ]
    assert not [each for each in (*shown, caplog.text, *capfd.readouterr()) if SECRET in repr(each)]
