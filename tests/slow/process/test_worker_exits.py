"""A worker that closes, restarts or drains finishes what its tasks left in the background."""

import atexit
import concurrent.futures
import gzip
import multiprocessing
import os
import signal
import threading
import time

from support.clusters import events, on, pid_of, running, wait_replaced, workers
from support.processes import wait_until


def leave_work(folder):
    def save(name):
        while threading.main_thread().is_alive():
            time.sleep(0.02)
        time.sleep(0.2)
        (folder / name).write_text("whole")

    def save_in_child():
        wait_until((folder / "thread").exists, 60)
        (folder / "child").write_text("whole")

    multiprocessing.Process(target=save_in_child).start()
    thread = threading.Thread(target=save, args=["thread"])
    assert not thread.daemon, "it should not inherit that from Dask's thread"
    thread.start()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    concurrent.futures.ThreadPoolExecutor(1).submit(
        lambda: (wait_until(has_closed, 60), time.sleep(0.2), (folder / "pool").write_text("whole"))
    )
    atexit.register(save, "handler")
    threading.kept = gzip.open(folder / "gzip", "wt")  # noqa: SIM115
    threading.kept.write("whole")


def has_closed():
    return any(thread.name == "dask-rig-loop" for thread in threading.enumerate())


def test_background_work_is_finished_at_a_restart_a_drain_and_a_close(tmp_path):
    def begin(name):
        (tmp_path / name).mkdir()
        on(client, "cpu0", leave_work, tmp_path / name)
        return workers(client)["cpu0"]["address"]

    with running(n_workers=1) as (_, client):
        begin("restart")
        client.restart()
        address = begin("drain")
        os.kill(pid_of(client, "cpu0"), signal.SIGTERM)
        wait_replaced(client, "cpu0", address)
        begin("close")
        # Longer than a worker is given to close.
        on(client, "cpu0", lambda: atexit.register(time.sleep, 4.2) and None)
        assert not events(client, "worker-exit-cut-off")
    for folder in (tmp_path / name for name in ("restart", "drain", "close")):
        for name in ("thread", "pool", "child", "handler"):
            assert (folder / name).read_text() == "whole"
        assert gzip.decompress((folder / "gzip").read_bytes()) == b"whole"


def test_work_that_never_ends_is_cut_off_with_an_error_and_the_rest_is_done(tmp_path):
    def leave_stuck():
        threading.Thread(target=threading.Event().wait, name="saver", daemon=False).start()
        atexit.register((tmp_path / "handler").write_text, "ran")

    with running(n_workers=1, drain_timeout=1) as (_, client):
        on(client, "cpu0", leave_stuck)
        abandoned = client.submit(time.sleep, 600)
        wait_until(lambda: any(client.call_stack().values()) and not abandoned.done(), 30)
        client.restart_workers(["cpu0"])
        wait_until(lambda: events(client, "worker-exit-cut-off"), 30)
        assert "for thread 'saver', so" in events(client, "worker-exit-cut-off")[0]["message"]
    assert (tmp_path / "handler").read_text() == "ran"
