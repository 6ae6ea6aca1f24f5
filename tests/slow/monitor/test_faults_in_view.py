"""What the views say of real workers that die, fall silent, spill or leave their data behind."""

import os
import signal
import sys
import time

import pytest
from support.clusters import pid_of, running, wait_replaced, workers
from support.monitoring import SMALL_CARDS, fetch, reported, scraped, status
from support.processes import wait_until
from support.simulator import MiB, lose_gpu

from dask_rig import RigWorker, extension, monitor
from dask_rig.launch.draining_part import Draining
from dask_rig.monitor.observer import status_in


def missing(scheduler):
    return {
        gone["name"]: gone for host in status_in(scheduler)["hosts"] for gone in host["missing"]
    }


def kill_and_see_replaced(client, name):
    before = workers(client)[name]["address"]
    os.kill(pid_of(client, name), signal.SIGKILL)
    wait_replaced(client, name, before, 60)


@SMALL_CARDS
@pytest.mark.filterwarnings("ignore:worker gpu1 left with the only copy")
def test_a_fault_stays_in_every_view():
    # With no context to break, a worker outlives its GPU.
    options = {"create_cuda_context": False, "scheduler_kwargs": {"http_prefix": "/a/b"}}
    with running(cpu_workers=1, **options) as (cluster, client):
        scheduler, address = cluster.scheduler, cluster.scheduler_address
        site = f"http://127.0.0.1:{scheduler.http_server.port}/a/b/"
        assert cluster.dashboard_link == client.dashboard_link == f"{site}status"
        client.restart(timeout=60)
        assert not status_in(scheduler)["faults"] and not missing(scheduler)

        kill_and_see_replaced(client, "gpu1")
        held = client.scatter(b"precious", workers=["gpu1"])
        pid = pid_of(client, "gpu1")
        lose_gpu(1)
        wait_until(lambda: "GPU 1 is lost" in cluster._repr_html_(), 60)
        assert scraped(site)("dask_rig_worker_up", worker="gpu1") == [0]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: "is lost" in missing(scheduler).get("gpu1", {}).get("reason", ""), 60)

        whole, by_name = reported(address)
        totals = whole["totals"]
        assert list(by_name) == ["cpu0", "gpu0"] and totals["restarts"] == 4
        assert [totals[key] for key in ("planned_workers", "gpus", "planned_gpus")] == [3, 1, 2]
        actions = ["data-lost", "worker-retired", "worker-restarting"]
        assert [fault["action"] for fault in whole["faults"]] == actions
        for view in (status(address).stdout, fetch(site, "rig/"), cluster._repr_html_()):
            assert "2 of 3 workers with 1 of 2 GPUs" in view and "missing since" in view
            assert "killed by SIGKILL; GPU 1 is lost" in view and held.key in view
        values = scraped(site)
        assert values("dask_rig_worker_restarts_total", worker="gpu1") == [2]
        assert values("dask_rig_worker_up") == [1, 1, 0]
        assert values("dask_rig_faults_total") == [2, 1, 0, 0]

        cluster.scale(2)
        wait_until(lambda: not missing(scheduler))
        pids = list(client.run(os.getpid).values())
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            wait_until(lambda: time.sleep(0.5) or ", 2 silent;" in cluster._repr_html_(), 60)
            assert status(address).stdout.count("silent for") == 2
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
        wait_until(lambda: scraped(site)("dask_rig_worker_up")[:2] == [1, 1], 60)
        assert reported(address)[0]["totals"]["restarts"] == 4


def test_a_plain_worker_spills_and_then_is_killed(scheduler, commands):
    from distributed import wait

    client, inner = scheduler, scheduler.cluster.scheduler
    client.run_on_scheduler(monitor.dask_setup)
    flags = ["--no-nanny", "--no-dashboard", "--host", "127.0.0.1", "--name", "plain"]
    flags += ["--dashboard-address", "127.0.0.1:0", "--nthreads", 1, "--memory-limit", "4GiB"]
    env = {**os.environ, "DASK_DISTRIBUTED__WORKER__MEMORY__TARGET": str(3 / 4096)}
    plain = commands.start(
        sys.executable, "-m", "distributed.cli.dask_worker", inner.address, *flags, env=env
    )
    client.wait_for_workers(1, timeout=60)

    def moved():
        sizes = status_in(inner)["hosts"][0]["workers"][0]["moved"]
        return sizes["disk-write"] // MiB, sizes["disk-read"] // MiB

    held = [client.scatter(os.urandom(4 * MiB))]
    wait_until(lambda: moved() == (4, 0), 60, moved)
    held += [client.submit(os.urandom, 8 * MiB, pure=False)]
    wait(held, timeout=60)
    assert client.submit(len, held[1]).result(timeout=60) == 8 * MiB
    wait_until(lambda: moved() == (12, 8), 60, moved)
    values = scraped(client.dashboard_link)
    assert values("dask_rig_worker_moved_bytes_total", activity="disk-read")[0] // MiB == 8

    del held
    wait_until(lambda: not inner.tasks)
    plain.kill()
    wait_until(lambda: missing(inner), 60)
    text = status(inner.address).stdout
    assert "0 of 1 worker on 0 of 1 host" in text and "worker plain went without closing" in text


def test_a_handover_store_is_listed_but_not_as_a_worker(scheduler, tmp_path):
    client, inner = scheduler, scheduler.cluster.scheduler
    client.run_on_scheduler(monitor.dask_setup)
    client.sync(extension.ensure_installed, client.scheduler, Draining)
    client.sync(client.scheduler.rig_allow_stores, folder=str(tmp_path))
    options = {"n_workers": 1, "gpus": "none", "dashboard": False, "host": "127.0.0.1"}
    with RigWorker(inner.address, name="parked-by-name", **options) as leaving:
        held = client.scatter(os.urandom(3 * MiB))
        assert list(reported(inner.address)[1]) == ["parked-by-name"]
        leaving.drain()
    wait_until(lambda: [each["bytes"] // MiB for each in status_in(inner)["parked"]] == [3], 60)
    whole, _ = reported(inner.address)
    assert not whole["hosts"] and not whole["faults"] and whole["totals"]["stored"]["disk"] == 0
    link = client.dashboard_link
    for view in (
        status(inner.address).stdout,
        fetch(link, "rig"),
        monitor.cluster_html(client.cluster),
    ):
        assert "no workers" in view and "3.00 MiB of results, until a worker joins" in view
    values = scraped(link)
    assert values("dask_rig_parked_bytes")[0] // MiB == 3 and not values("dask_rig_worker_up")
    held.release()
    wait_until(lambda: not inner.workers, 60)
    assert not status_in(inner)["faults"] and not missing(inner)
