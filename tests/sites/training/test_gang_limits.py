"""Gangs that run out of time: to report, or to stop after a notice. These mostly wait."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
from support.clusters import pid_of, running
from support.gangs import introduce, introduced
from support.processes import wait_until

from dask_rig import OptionError, gang


def wait_for_notice():
    introduce()
    while not gang.current().should_stop():
        time.sleep(0.01)


def test_a_gang_that_stops_reporting_is_retried(capsys):
    def train():
        me = gang.current()
        while me.attempt == 0:
            print("output is no report")
            time.sleep(0.2)
        for _ in range(40 * (me.rank == 1)):
            gang.report()
            time.sleep(0.1)
        return me.attempt

    with running(n_workers=2) as (_, client):
        assert gang.run(client, train, stall="3s", retries=1, timeout=60) == [1, 1]
        said = capsys.readouterr().err
        assert re.search(r"stalled: no rank has reported for 3 s(?s:.*), in train\n", said)
        with pytest.raises(
            gang.GangTimeoutError, match=r"stalled(?s:.*)Rank 0 of 1(?s:.*)in train"
        ):
            gang.run(client, train, size=1, stall=1, timeout=60)
        for bad in ({"stall": 0}, {"stall": "soon"}, {"max_interruptions": -1}):
            with pytest.raises(OptionError, match=next(iter(bad))):
                gang.submit(client, train, **bad)


def test_a_host_that_is_the_last_waits_for_its_ranks_but_not_for_ever(
    commands, scheduler, tmp_path
):
    def train():
        wait_for_notice()
        time.sleep(1)
        (tmp_path / str(gang.current().rank)).touch()
        if gang.current().rank == 1:
            time.sleep(600)

    launcher = commands.worker(scheduler.scheduler.address, "--nprocs", 2, "--drain-timeout", 8)
    handle = gang.submit(scheduler, train, size=2, timeout=90)
    introduced(handle)
    launcher.send_signal(signal.SIGTERM)
    late = r"had not ended \d s after their notice; save sooner(?s:.*)Rank 1 (?s:.*)sleep\(600\)"
    with pytest.raises(gang.GangInterruptedError, match=late):
        handle.result()
    assert (tmp_path / "0").exists() and (tmp_path / "1").exists()
    assert launcher.wait(30) == 0


def test_a_notice_that_finds_the_ranks_busy_elsewhere_uses_no_retry(capsys):
    def train():
        me = gang.current()
        if me.attempt == 0:
            wait_for_notice()
        elif me.attempt < 3:
            introduce()
            time.sleep(600)  # As if it were loading its model.
        return me.attempt

    with running(n_workers=1, drain_timeout=3) as (_, client):
        handle = gang.submit(client, train, timeout=90)
        for attempt in range(2):
            os.kill(introduced(handle, attempt)[0]["pid"], signal.SIGTERM)
        # A queue need not wait for as long as we would.
        rank = introduced(handle, 2)[0]
        worker = pid_of(client, rank["worker"])
        os.kill(rank["pid"], signal.SIGTERM)
        wait_until(lambda: "notice to stop" in (handle.reason or ""))
        os.kill(worker, signal.SIGKILL)
        assert handle.result() == [3]
    assert capsys.readouterr().err.count("did not reach their check for that notice") == 2


def test_a_script_that_gets_sigterm_lets_its_ranks_save_first(tmp_path):
    source = """if True:
        import pathlib, sys, time
        from dask_rig import gang
        from distributed import Client

        def train(folder):
            while not gang.current().should_stop():
                (folder / "began").touch()
                time.sleep(0.01)
            time.sleep(1)
            (folder / "saved").touch()

        folder = pathlib.Path(sys.argv[2])
        try:
            gang.run(Client(sys.argv[1]), train, folder)
        finally:
            (folder / "went on").touch()
    """
    with running(n_workers=1) as (cluster, _):
        command = [sys.executable, "-c", source, cluster.scheduler_address, tmp_path]
        with subprocess.Popen(command) as script:
            try:
                wait_until((tmp_path / "began").exists, 60)
            finally:
                script.terminate()
            assert script.wait(30) == -signal.SIGTERM
    assert (tmp_path / "saved").exists() and not (tmp_path / "went on").exists()


def test_a_long_grace_time_is_not_spent_on_a_gang_that_never_looks():
    def train():
        introduce()
        time.sleep(600 * (gang.current().attempt == 0))
        return "trained"

    with running(n_workers=1, drain_timeout="10m") as (_, client):
        handle = gang.submit(client, train, retries=1, timeout=90)
        os.kill(introduced(handle)[0]["pid"], signal.SIGTERM)
        assert handle.result() == ["trained"]
        (why,) = client.get_metadata(["dask-rig-activities", "recent_gangs"])[0]["retries"]
        assert "save and return when gang.current().should_stop() is true" in why
