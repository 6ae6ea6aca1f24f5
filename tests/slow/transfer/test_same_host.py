"""Large values between the processes of one host."""

import asyncio
import ctypes
import os
import signal
from pathlib import Path

import numpy
import pandas
import psutil
import pytest
from distributed import connect, get_worker, wait
from distributed.comm import listen
from distributed.protocol import to_serialize
from distributed.worker import get_data_from_worker
from support.clusters import on, pid_of, running, wait_replaced, workers
from support.monitoring import reported
from support.processes import wait_until
from support.simulator import MiB

from dask_rig.transfer import peer_memory, same_host, traffic


def received():
    return dict(traffic.received)


def segments_open():
    links = (path.resolve().name for path in Path("/proc/self/fd").iterdir())
    return sum(link.startswith("memfd:dask-rig") for link in links)


@pytest.fixture(scope="module")
def client():
    with running(n_workers=4, security=True) as (_, client):
        client.amm.stop()  # Every 2 s it would drop a broadcast's spare copies.
        yield client


def ramp(mebibytes):
    return numpy.arange(mebibytes * MiB // 8, dtype=float)


def awkward():
    frozen = ramp(2)
    frozen.flags.writeable = False
    frame = pandas.DataFrame({"n": ramp(2), "text": "abc"})
    pieces = [numpy.full(300, n) for n in range(1500)]
    return {"f": ramp(4).reshape(512, -1).T, "frozen": frozen, "frame": frame, "pieces": pieces}


def test_values_come_as_they_went_with_one_copy(client):
    def check(value):
        right = awkward()
        assert value["f"].flags.f_contiguous and not value["frozen"].flags.writeable
        pandas.testing.assert_frame_equal(value.pop("frame"), right.pop("frame"))
        numpy.testing.assert_equal(value, right)

    before = on(client, "cpu1", received).get("same_host", 0), received().get("same_host", 0)
    made = client.submit(awkward, workers=["cpu0"])
    on(client, "cpu1", lambda value: check(dict(value)), made)
    check(made.result())
    assert on(client, "cpu1", received)["same_host"] - before[0] > 10 * MiB
    assert received()["same_host"] - before[1] > 10 * MiB
    for direct in (False, True):
        scattered = client.scatter(ramp(4) + direct, workers=["cpu2"], direct=direct)
        assert on(client, "cpu2", numpy.min, scattered) == direct
    assert on(client, "cpu2", received)["same_host"] > 8 * MiB


def test_the_programs_array_and_the_clusters_stay_apart(client):
    scattered = client.scatter(own := ramp(4), hash=False)
    first, second = scattered.result(), scattered.result()
    own[0], first[1] = -1, -1
    assert (own[1], first[0]) == (1, 0) and (second == ramp(4)).all()
    assert client.submit(numpy.min, scattered).result(60) == 0


def fetch_in_turn(client, function, value, names):
    """Straight from its holder, whereas Dask would ask any worker that has it."""

    async def fetch(dask_worker):
        reply = await get_data_from_worker(dask_worker.rpc, [key], holder, who=dask_worker.address)
        dask_worker.fetched = reply["data"][key]
        return function(dask_worker.fetched)

    key, [[holder]] = value.key, client.who_has([value]).values()
    addresses = [workers(client)[name]["address"] for name in names]
    return [client.run(fetch, workers=[address])[address] for address in addresses]


def test_a_broadcast_is_shared_and_a_write_is_the_writers_own(client):
    def mapped_size():
        maps = psutil.Process().memory_maps()
        return sum(each.size for each in maps if "memfd:dask-rig" in each.path) // MiB

    def spoil(array):
        before, array[5] = array[5], -1
        return before

    wait(array := client.submit(ramp, 40, workers=["cpu0"]))
    assert fetch_in_turn(client, spoil, array, ["cpu1", "cpu2", "cpu3"]) == [5] * 3
    assert [on(client, f"cpu{n}", mapped_size) for n in range(4)] == [0, 0, 40, 40]
    assert on(client, "cpu0", segments_open) == 1
    assert on(client, "cpu0", spoil, array) == 5
    assert fetch_in_turn(client, lambda got: got[5], array, ["cpu2", "cpu3"]) == [-1, -1]

    os.kill(pid_of(client, "cpu0"), signal.SIGKILL)
    assert on(client, "cpu3", lambda: get_worker().fetched[6:].sum()) == ramp(40)[6:].sum()
    del array
    client.wait_for_workers(4, timeout=60)
    client.run(lambda dask_worker: vars(dask_worker).pop("fetched", None) is None)
    wait_until(lambda: not any(client.run(segments_open).values()))


def test_a_broadcast_replaces_no_workers_value(client):
    def mark(array):
        array.flags.writeable = False
        get_worker().marked = array

    def is_as_it_was(array):
        return array is vars(get_worker()).pop("marked") and not array.flags.writeable

    array = client.submit(ramp, 40, workers=["cpu0"], pure=False)
    for name in ("cpu0", "cpu1"):
        on(client, name, mark, array)
    client.replicate(array)
    assert on(client, "cpu0", is_as_it_was, array) and on(client, "cpu1", is_as_it_was, array)


def test_a_refusal_falls_back_to_the_network_and_is_remembered(client):
    def forbid_reading():
        """As a container's filter does: process_vm_readv fails in every thread."""
        number = {"x86_64": (310, 317), "aarch64": (270, 277)}[os.uname().machine]
        steps = [
            (0x20, 0, 0, 0),
            (0x15, 0, 1, number[0]),
            (6, 0, 0, 0x50001),
            (6, 0, 0, 0x7FFF0000),
        ]
        code = numpy.array(steps, "u2,u1,u1,u4")
        program = (ctypes.c_size_t * 2)(len(steps), code.ctypes.data)
        libc = ctypes.CDLL(None)
        assert libc.prctl(38, 1, 0, 0, 0) == libc.syscall(number[1], 1, 1, program) == 0

    on(client, "cpu3", forbid_reading)
    before = on(client, "cpu3", received)
    for size in (4, 16):
        made = client.submit(ramp, size, workers=["cpu2"])
        assert on(client, "cpu3", numpy.sum, made) == ramp(size).sum()
    after = on(client, "cpu3", received)
    assert after["network"] - before.get("network", 0) > 20 * MiB
    assert after.get("same_host") == before.get("same_host")
    assert on(client, "cpu2", lambda: len(same_host._unable)) == 1


def test_a_sender_that_dies_after_its_offer_gives_a_retry(client):
    def die_when_read(pid):
        read = peer_memory.read

        def late(*args):
            peer_memory.read, sender = read, psutil.Process(pid)
            sender.kill()
            sender.wait(30)
            read(*args)

        peer_memory.read = late

    address = workers(client)["cpu0"]["address"]
    made = client.submit(ramp, 12, workers=["cpu0"], allow_other_workers=True)
    on(client, "cpu1", die_when_read, on(client, "cpu0", lambda _: os.getpid(), made))
    assert on(client, "cpu1", numpy.sum, made) == ramp(12).sum()
    wait_replaced(client, "cpu0", address)


def test_a_message_that_was_withdrawn_is_not_read():
    async def main():
        arrived = asyncio.Queue()
        async with listen("tcp://127.0.0.1:0", arrived.put) as listener:
            writer = await connect(listener.contact_address)
            reader = await arrived.get()
            message = {"status": "OK", "data": to_serialize(ramp(2))}
            writing = asyncio.ensure_future(writer.write(message))
            await asyncio.wait([writing], timeout=1)
            writing.cancel()
            await asyncio.wait([writing])
            with pytest.raises(OSError):
                await asyncio.wait_for(reader.read(), 30)

    same_host.install()
    asyncio.run(main())


@pytest.mark.parametrize(("is_on", "route"), [(True, "same_host"), (False, "network")])
def test_the_switch_and_what_status_shows(is_on, route):
    def routes():
        totals = reported(cluster.scheduler_address)[0]["totals"]["received"]
        return [name for name, size in totals.items() if size >= 4 * MiB]

    with running(n_workers=2, same_host_transfers=is_on) as (cluster, client):
        made = client.submit(ramp, 4, workers=["cpu0"])
        assert on(client, "cpu1", numpy.sum, made) == ramp(4).sum()
        assert wait_until(routes) == [route]
