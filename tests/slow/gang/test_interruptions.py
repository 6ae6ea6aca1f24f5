"""Gangs whose workers leave, and gangs that hang."""

import ctypes
import os
import re
import signal
import threading
import time

import pytest
from support.clusters import events, pid_of, running, workers
from support.gangs import introduce, introduced
from support.processes import wait_until

from dask_rig import gang


@pytest.fixture(scope="module")
def client():
    with running(n_workers=3) as (_, client):
        yield client


def test_ranks_save_at_one_step_and_go_on_without_using_a_retry(client, tmp_path, capsys):
    def train():
        me = gang.current()
        assert not me.stopping
        if me.attempt == 3:
            return "trained"
        introduce()
        step = 0
        while not me.should_stop():
            time.sleep(0.002 * (1 + me.rank))
            step += 1
        time.sleep(0.3)
        (tmp_path / f"{me.attempt}-{me.rank}").write_text(f"{step} {me.stopping}")
        return threading.Lock()  # It is never sent.

    handle = gang.submit(client, train, size=2, timeout=90)
    drained = introduced(handle)[1]["worker"]
    held = client.scatter("held", workers=[drained])
    os.kill(pid_of(client, drained), signal.SIGTERM)
    os.kill(introduced(handle, 1)[0]["pid"], signal.SIGTERM)
    retired = introduced(handle, 2)[0]["worker"]
    assert client.retire_workers([workers(client)[retired]["address"]])

    assert handle.result() == ["trained"] * 2
    for attempt in range(3):
        first, second = (path.read_text() for path in tmp_path.glob(f"{attempt}-*"))
        assert first == second and first.endswith(" True")
    assert held.result() == "held" and not events(client, "drain-incomplete")
    said = capsys.readouterr().err
    assert f"worker {drained} is leaving, so the gang has up to 20 s to save" in said
    assert "the gang was interrupted: rank 0 got SIGTERM; starting the gang again" in said
    client.cluster.scale(3)


def test_a_gang_that_had_notice_never_succeeds(client):
    def careful():
        introduce()
        while not gang.current().stopping:
            time.sleep(0.01)
        return "half trained"

    def with_its_own_handler():
        signalled = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: signalled.set())
        introduce()
        signalled.wait()
        return "half trained"

    cases = [
        (careful, "it has used up max_interruptions=0"),
        (with_its_own_handler, "returned without having looked for that notice"),
    ]
    for function, complaint in cases:
        handle = gang.submit(client, function, size=1, max_interruptions=0, timeout=60)
        os.kill(introduced(handle)[0]["pid"], signal.SIGTERM)
        with pytest.raises(gang.GangInterruptedError, match=complaint):
            handle.result()
        assert handle.status == "failed"


def test_a_worker_that_is_lost_before_the_ranks_start_uses_no_retry(client):
    client.wait_for_workers(3, timeout=30)
    frozen = pid_of(client, min(workers(client)))
    os.kill(frozen, signal.SIGSTOP)
    handle = gang.submit(client, lambda: gang.current().attempt, size=3, timeout=60)
    wait_until(lambda: "are finishing" in (handle.reason or ""))
    os.kill(frozen, signal.SIGKILL)
    assert handle.result() == [0] * 3


def hang():
    introduce()
    if gang.current().rank == 1:
        ctypes.PyDLL(None).sleep(600)  # With the GIL.
        gang.report(was_disturbed=True)
    threading.Event().wait()


def check_stacks(text):
    odd, others = re.split(r"Ranks 0, 2 of 3, on \S+:\n", text)
    assert re.search(r"Rank 1 of 3, on \S+:\n.*holds the GIL.\n.*in hang\n.*PyDLL", odd)
    assert re.match(r" +File .*test_interruptions.py.*in hang\n +threading.Event", others)


def test_a_time_limit_shows_every_ranks_stack(client):
    client.wait_for_workers(3, timeout=30)
    handle = gang.submit(client, hang, timeout=4)
    with pytest.raises(gang.GangTimeoutError, match="still running after 4 s") as raised:
        handle.result()
    check_stacks(str(raised.value))
    assert not any("was_disturbed" in report for report in handle.reports())
    check_stacks(client.get_metadata(["dask-rig-activities", "recent_gangs"])[0]["error"])
