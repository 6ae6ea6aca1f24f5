"""Waiting for gangs, choosing their workers, and seeing why they wait."""

import concurrent.futures

import distributed
import pytest
from support.clusters import running, workers
from support.processes import wait_until

from dask_rig import OptionError, gang, here


@pytest.fixture(scope="module")
def client():
    with running(n_workers=2, threads_per_worker=2, resources={"GPU": 1}) as (_, client):
        yield client


def until(path):
    wait_until(path.exists, 90)
    return here().name


def reasons(client):
    waiting = client.get_metadata(["dask-rig-activities", "waiting_gangs"], [])
    assert all(
        entry["name"] in entry["text"] and entry["reason"] in entry["text"] for entry in waiting
    )
    return [entry["reason"] for entry in waiting]


def test_waiting_for_several(client, tmp_path):
    slow = gang.submit(client, until, tmp_path / "go", workers="cpu1")
    quick = gang.submit(client, lambda: here().name, workers=[workers(client)["cpu0"]["address"]])
    assert gang.wait([slow, quick], 60, "FIRST_COMPLETED") == ({quick}, {slow})
    assert concurrent.futures.wait([slow, quick], 0) == ({quick}, {slow})
    with pytest.raises(TimeoutError, match="1 of the gangs had not ended"):
        gang.wait([slow, quick], timeout="50ms")

    for dasks in (distributed.wait, distributed.as_completed, client.gather):
        with pytest.raises(TypeError, match=r"use gang\.wait, gang\.as_completed or gang\.gather"):
            dasks([slow, quick])
    with pytest.raises(OptionError, match="not Future"):
        gang.wait([client.submit(int)])

    ending = gang.as_completed([slow, quick], timeout=60)
    assert next(ending) is quick
    ending.add(failing := gang.submit(client, lambda: 1 / 0, size=1))
    assert next(ending) is failing
    with pytest.raises(gang.GangError, match="ZeroDivisionError"):
        gang.gather([slow, failing], timeout=60)
    (tmp_path / "go").touch()
    assert list(ending) == [slow]
    assert gang.gather({"a": slow, "b": quick}) == {"a": ["cpu1"], "b": ["cpu0"]}


def test_each_reason_for_waiting_is_published(client, tmp_path):
    def expect(*starts):
        def matches():
            found = reasons(client)
            return len(found) == len(starts) and all(map(str.startswith, found, starts))

        wait_until(matches, 30, lambda: reasons(client))

    task = client.submit(until, tmp_path / "task", resources={"GPU": 1}, workers=["cpu0"])
    wait_until(lambda: any(client.call_stack().values()), 30)
    gangs = [gang.submit(client, until, tmp_path / "gang", workers="cpu0")]
    expect("GPU tasks are finishing, or results are spilling, on cpu0")
    (tmp_path / "task").touch()
    assert task.result(60) == "cpu0"
    expect()

    late = client.map(until, [tmp_path / "data"] * 2, pure=False)
    gangs += [gang.submit(client, int, **given) for given in ({"data": late}, {}, {"size": 1})]
    too_large = gang.submit(client, int, size=3)
    expect(
        "its data is being computed",
        "it needs 2 dask-rig workers, with 1 free and the rest held by until (",
        "it is behind int (",
        "the cluster has 2 dask-rig workers for it",
    )
    wait_until(lambda: too_large.reason == reasons(client)[3], 30)
    with pytest.raises(gang.GangTimeoutError, match="still waiting after 1 s, since it is behind"):
        gang.run(client, int, timeout=1)
    with pytest.raises(gang.GangError, match="or host cpu7; the names are cpu0, cpu1"):
        gang.run(client, int, workers=["cpu0", "cpu7"], wait=0)

    too_large.cancel()
    for name in ("gang", "data"):
        (tmp_path / name).touch()
    assert gang.gather(gangs, timeout=60) == [["cpu0"], [0, 0], [0, 0], [0]]
    assert not client.get_metadata(["dask-rig-activities", "waiting_gangs"])


def test_more_gangs_than_the_client_has_connections_leave_it_working(client):
    gangs = [gang.submit(client, int, size=3) for _ in range(client.rpc.limit + 1)]
    wait_until(lambda: len(reasons(client)) >= 256, 60)
    assert client.submit(abs, -1).result(30) == 1
    for each in reversed(gangs):
        each.cancel()
    assert {each.status for each in gangs} == {"cancelled"}
    assert all(each.cancelled() for each in concurrent.futures.as_completed(gangs, 0))
    wait_until(lambda: not reasons(client), 30)
