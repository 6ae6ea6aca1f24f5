"""A rank's partitions, straight from the workers that hold them."""

import asyncio
import collections
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from dask.typing import Key
from distributed import Security

from dask_rig import rows
from dask_rig._upstream.distributed import ConnectionPool, gather_from_workers
from dask_rig.errors import GangError
from dask_rig.gang.sharding import PartitionSlice, ShardPlan
from dask_rig.store import serialization

# A partition whose worker has died may be on its way to being computed again.
_FETCH_SECONDS = 60.0

#: The scheduler's address, and the keys for it.
Contact = tuple[str, Security]


def read(
    scheduler: Contact, plans: Sequence[ShardPlan], numbers: Iterable[int], ahead: int
) -> Iterator[list[Any]]:
    """Those partitions of each plan, with `ahead` more on their way meanwhile.

    The fetching thread never touches the GPU, which would break a CUDA graph that the rank is
    capturing. Device values stay in host memory until the caller's thread asks for them.
    """
    readers = [_Reader(scheduler, plan) for plan in plans]

    def fetch(number: int) -> list[dict[int, Any]]:
        with serialization.staying_packed():
            return [reader.fetch(number) for reader in readers]

    def take() -> list[Any]:
        number, fetching = coming.popleft()
        return [r.assemble(number, own) for r, own in zip(readers, fetching.result(), strict=True)]

    # Even with nothing ahead, since the caller may be running an event loop of its own.
    thread = ThreadPoolExecutor(1, thread_name_prefix="dask-rig shard")
    coming: collections.deque[tuple[int, Future[list[dict[int, Any]]]]] = collections.deque()
    try:
        for number in numbers:
            coming.append((number, thread.submit(fetch, number)))
            if len(coming) > ahead:
                yield take()
        while coming:
            yield take()
    finally:
        thread.shutdown(wait=False, cancel_futures=True)


class _Reader:
    """Of one collection. `assemble` is called for the same partitions as `fetch`, in that order.

    A coarse collection's partition serves many of a fine one's, so the latest cut one is kept.
    """

    def __init__(self, scheduler: Contact, plan: ShardPlan) -> None:
        self._scheduler, self._plan = scheduler, plan
        self._kept_key: Key | None = None
        self._kept: Any = None

    def fetch(self, number: int) -> dict[int, Any]:
        """What is not kept, by its slice's position."""
        arrived = {}
        for position, part in enumerate(self._plan.partitions[number]):
            if part.key != self._kept_key:
                arrived[position] = asyncio.run(_fetch(self._scheduler, part.key))
            self._kept_key = part.key if _is_cut(part) else None
        return arrived

    def assemble(self, number: int, arrived: dict[int, Any]) -> Any:
        slices = []
        for position, part in enumerate(self._plan.partitions[number]):
            value, self._kept = self._kept, None
            if position in arrived:
                value = serialization.unpack_arrival(arrived.pop(position))
            if part.length is not None and (count := rows.count_rows(value)) != part.length:
                raise GangError(
                    f"the partition {part.key} had {part.length} rows, and has {count} now that it "
                    "was computed again; give whatever samples or filters the data a seed"
                )
            if _is_cut(part):
                self._kept, value = value, rows.slice_rows(value, part.start, part.stop or 0)
            slices.append(value)
        return rows.concat_rows(slices)


def _is_cut(part: PartitionSlice) -> bool:
    return part.stop is not None and part.stop - part.start != part.length


async def _fetch(scheduler: Contact, key: Key) -> Any:
    address, security = scheduler
    pool = await ConnectionPool(connection_args=security.get_connection_args("worker"))
    deadline = time.monotonic() + _FETCH_SECONDS
    try:
        while time.monotonic() < deadline:
            data, _, failed, _ = await gather_from_workers(
                await pool(address).who_has(keys=[key]), pool
            )
            if key in data:
                return data[key]
            if failed:
                break
            await asyncio.sleep(0.2)
    finally:
        await pool.close()
    raise GangError(f"the partition {key} could not be fetched; see its worker's log")
