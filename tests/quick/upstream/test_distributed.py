"""Messages and tasks that dask_rig._upstream builds or takes apart."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from distributed import Client, Scheduler, Worker, get_worker
from distributed.core import ConnectionPool

from dask_rig._upstream import distributed as upstream
from dask_rig._upstream import worker_protocol as protocol
from dask_rig._upstream.departed_peers import dial_briefly
from dask_rig.worker.worker_class import compose, take_task_key


def test_a_handover_store_registers_with_the_fields_that_the_scheduler_takes():
    fields = protocol.registration("tcp://127.0.0.1:1", "name", "folder", {})
    del fields["op"], fields["reply"]
    inspect.signature(Scheduler.add_worker).bind("self", "comm", **fields)


def test_inputs_that_come_only_inside_containers_are_told_apart():
    from dask._task_spec import Alias, Dict, List, Task, TaskRef, Tuple

    items = List(TaskRef("a"), Tuple(Alias("b"), TaskRef("c")), Task("t", abs, TaskRef("d")))
    task = Task("key", lambda *a, **k: (a, k), items, TaskRef("c"), named=Dict(k=TaskRef("e")))
    wrapped = upstream.defer_contained_inputs(task, lambda c: {"in": c}, None)
    assert wrapped == {"a", "b", "e"}
    assert task(dict(zip("abcde", range(5), strict=True))) == (
        ({"in": [0, {"in": (1, 2)}, 3]}, 2),
        {"named": {"in": {"k": 4}}},
    )


def test_only_the_run_of_a_task_has_a_key_on_its_way_to_the_executor():
    taken = []

    class RecordingThreadPoolExecutor(ThreadPoolExecutor):
        def submit(self, *args):
            taken.append(take_task_key())
            return super().submit(*args)

    async def main(pool):
        page = SimpleNamespace(record_scratch=lambda folder: None)
        composed = compose(Worker, page, (), lambda: None)
        where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
        async with (
            Scheduler(**where) as scheduler,
            composed(scheduler.address, executor=pool, **where),
            Client(scheduler.address, asynchronous=True) as client,
        ):
            await client.submit(submits_more, key="plain")
            await client.submit(awaits_more, key="coroutine")

    with RecordingThreadPoolExecutor(2) as pool:
        asyncio.run(main(pool))
    assert taken == ["plain", None, None]


def submits_more():
    return get_worker().executor.submit(int).result(60)


async def awaits_more():
    return await asyncio.wrap_future(get_worker().executor.submit(int))


def test_a_peer_that_was_removed_is_dialled_briefly_unless_it_is_back():
    timeouts, present = [], set()

    async def connect(address, timeout):
        timeouts.append(timeout)

    async def main():
        pool = await ConnectionPool()
        pool.connect = connect
        dial_briefly(pool, present)
        await pool.connect("peer", 30)
        pool.remove("peer")
        await pool.connect("peer", 30)
        present.add("peer")
        await pool.connect("peer", 30)

    asyncio.run(main())
    assert timeouts == [30, 2, 30]
