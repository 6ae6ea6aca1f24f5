"""A rank that succeeds ends as a Python program does."""

import atexit
import concurrent.futures
import gzip
import multiprocessing
import subprocess
import threading
import time
import zipfile

import psutil
import pytest
from support.clusters import running
from support.processes import wait_until

from dask_rig import RigWarning, gang


@pytest.fixture(scope="module")
def client():
    with running(n_workers=2) as (_, client):
        yield client


def test_what_a_rank_left_running_or_open_is_finished(client, tmp_path):
    def save(name):
        wait_until((tmp_path / "go").exists, 60)
        (tmp_path / name).write_text("whole")

    def train():
        if gang.current().rank == 0:
            return
        concurrent.futures.ThreadPoolExecutor(1, "uploader").submit(save, "pool")
        threading.Thread(target=lambda: (save("thread"), gang.report(saved=True))).start()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        multiprocessing.Process(
            target=lambda: (save("child"), time.sleep(0.2), save("late"))
        ).start()
        multiprocessing.Process(target=time.sleep, args=[600], daemon=True).start()
        atexit.register(lambda: (time.sleep(1.6), save("handler")))
        until_exit = "read line; sleep 0.2; printf whole >program"
        threading.kept = [
            subprocess.Popen(["sh", "-c", until_exit], cwd=tmp_path, stdin=subprocess.PIPE)
        ]
        archive = zipfile.ZipFile(tmp_path / "zip", "w")
        archive.writestr("member", "whole")
        files = open(tmp_path / "file", "w"), gzip.open(tmp_path / "gzip", "wt")  # noqa: SIM115
        threading.kept += [archive, files, [file.write("whole") for file in files]]

    handle = gang.submit(client, train, timeout=90)
    wait_until(
        lambda: "rank 1 has returned, and waits for thread 'uploader" in str(handle.reason), 60
    )
    (tmp_path / "go").touch()
    assert handle.result() == [None, None] and list(handle.reports()) == [{"saved": True}]
    for name in ("pool", "thread", "child", "late", "handler", "program", "file"):
        assert (tmp_path / name).read_text() == "whole"
    assert gzip.decompress((tmp_path / "gzip").read_bytes()) == b"whole"
    with zipfile.ZipFile(tmp_path / "zip") as archive:
        assert archive.read("member") == b"whole"


def test_a_time_limit_that_cuts_the_exit_off_is_an_error_and_is_not_retried(client):
    def stuck():
        gang.report()
        threading.Thread(target=threading.Event().wait, name="saver").start()

    handle = gang.submit(client, stuck, exit_timeout="200ms", retries=1)
    with pytest.raises(gang.GangError, match=r"rank 0 .* thread 'saver' after 0.2 s.*exit_timeout"):
        handle.result(60)
    assert {report.attempt for report in handle.reports()} == {0}


def test_a_file_that_cannot_be_written_out_is_an_error(client):
    def train():
        threading.kept = open("/dev/full", "w")  # noqa: SIM115
        threading.kept.write("checkpoint")

    with pytest.raises(gang.GangError, match="No space left"):
        gang.run(client, train, size=1, timeout=60)


def test_a_rank_that_fails_keeps_its_log_and_a_daemons_file_does_not_look_whole(client, tmp_path):
    def fail():
        threading.kept = open(tmp_path / "log", "w")  # noqa: SIM115
        threading.kept.write("why")
        raise KeyError

    with pytest.raises(gang.GangError, match="KeyError"):
        gang.run(client, fail, size=1, timeout=60)
    assert (tmp_path / "log").read_text() == "why"

    def write_for_ever(has_begun):
        with gzip.open(tmp_path / "part", "wt") as file:
            file.write("part")
            has_begun.set()
            threading.Event().wait()

    def train():
        has_begun = threading.Event()
        threading.Thread(target=write_for_ever, args=[has_begun], daemon=True).start()
        has_begun.wait()

    gang.run(client, train, size=1, timeout=60)
    with pytest.raises(EOFError):
        gzip.decompress((tmp_path / "part").read_bytes())


def test_a_program_that_does_not_end_is_killed_and_named(client):
    with pytest.warns(RigWarning, match="rank 0 left sleep running"):
        (pid,) = gang.run(client, lambda: subprocess.Popen(["sleep", "600"]).pid, size=1)
    assert not psutil.pid_exists(pid)
