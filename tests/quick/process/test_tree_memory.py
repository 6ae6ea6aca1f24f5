"""Children's memory is the worker's, with shared pages counted once."""

import os
import subprocess
import sys
import time

import psutil
from support.clusters import events, on, running, wait_replaced, workers
from support.processes import wait_gone, wait_until
from support.simulator import MiB


def start_child_holding(mebibytes):
    program = f"import time; held = b'x' * {mebibytes * MiB}; print(flush=True); time.sleep(600)"
    child = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE)
    child.stdout.readline()
    return child.pid


def reported(client):
    return workers(client)["cpu0"]["metrics"]["memory"] / MiB


def test_a_childs_memory_shows_then_pauses_then_ends_the_worker():
    # The worker's own size depends on what this process has imported, so it is given room.
    config = {"distributed.worker.memory.pause": 0.6}
    with running(n_workers=1, memory_limit="800MiB", config=config) as (_, client):
        base = psutil.Process(on(client, "cpu0", os.getpid)).memory_info().rss / MiB
        address = workers(client)["cpu0"]["address"]
        child = psutil.Process(on(client, "cpu0", start_child_holding, 470))
        wait_until(lambda: workers(client)["cpu0"]["status"] == "paused")
        wait_until(lambda: 470 < reported(client) < 490 + base, 20, lambda: reported(client))
        child.kill()
        wait_until(lambda: workers(client)["cpu0"]["status"] == "running")

        child = psutil.Process(on(client, "cpu0", start_child_holding, 100))
        client.run(start_child_holding, 700, on_error="ignore")
        wait_gone([child], 10)
        wait_replaced(client, "cpu0", address)
        (event,) = events(client, "worker-restarting")
        assert "worker cpu0 and its child processes used" in event["message"]
        assert "budget of 760.00 MiB" in event["message"]
        assert client.get_events("worker-restart-memory")[0][1]["worker"] == address


def test_pages_shared_with_forks_count_once_until_they_are_written():
    def fork_holders(trigger):
        sys.held = bytearray(b"x") * (200 * MiB)
        for number in range(4):
            if os.fork() == 0:
                while number or not os.path.exists(trigger):
                    time.sleep(0.1)
                sys.held[::4096] = bytes(len(sys.held) // 4096)
                time.sleep(600)

    with running(n_workers=1, memory_limit="900MiB") as (_, client):
        trigger = os.path.join(workers(client)["cpu0"]["local_directory"], "write")
        base = psutil.Process(on(client, "cpu0", os.getpid)).memory_info().rss / MiB
        on(client, "cpu0", fork_holders, trigger)
        time.sleep(1.5)
        wait_until(lambda: 200 < reported(client) < 240 + base, 20, lambda: reported(client))
        open(trigger, "w").close()
        wait_until(lambda: 400 < reported(client) < 440 + base, 60, lambda: reported(client))
        assert not client.get_events("dask-rig")


def test_the_templates_pages_are_not_charged_in_full():
    with running(n_workers=4) as (cluster, client):
        rss = psutil.Process(cluster.workers["cpu0"].pid).memory_info().rss / MiB
        wait_until(lambda: 5 < reported(client) < rss / 2, 20, lambda: (reported(client), rss))
