"""A rank's partitions, straight from the workers that hold them."""

import asyncio
import collections
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from distributed import Security

from dask_rig import rows
from dask_rig._upstream.distributed import ConnectionPool, gather_from_workers
from dask_rig.errors import GangError
from dask_rig.gang.sharding import PartitionSlice, ShardPlan

# A partition whose worker has died may be on its way to being computed again.
_FETCH_SECONDS = 60.0

#: The scheduler's address, and the keys for it.
Contact = tuple[str, Security]


def read(
    scheduler: Contact, plans: Sequence[ShardPlan], numbers: Iterable[int], ahead: int
) -> Iterator[list[Any]]:
    """Those partitions of each plan, with `ahead` more on their way meanwhile."""
    # A coarse collection's partition serves many of a fine one's, so the latest is kept.
    latest: list[dict[Any, Any]] = [{} for _ in plans]

    def fetch(number: int) -> list[list[Any]]:
        return [
            [_piece(scheduler, piece, kept) for piece in plan.partitions[number]]
            for plan, kept in zip(plans, latest, strict=True)
        ]

    # Even with nothing ahead, since the caller may be running an event loop of its own.
    thread = ThreadPoolExecutor(1, thread_name_prefix="dask-rig shard")
    coming: collections.deque[Future[list[list[Any]]]] = collections.deque()
    try:
        # Joined in the caller's thread, whose current device is the rank's.
        for number in numbers:
            coming.append(thread.submit(fetch, number))
            if len(coming) > ahead:
                yield list(map(rows.concat_rows, coming.popleft().result()))
        while coming:
            yield list(map(rows.concat_rows, coming.popleft().result()))
    finally:
        thread.shutdown(wait=False, cancel_futures=True)


def _piece(scheduler: Contact, piece: PartitionSlice, kept: dict[Any, Any]) -> Any:
    key, start, stop, length = piece
    value = kept[key] if key in kept else asyncio.run(_fetch(scheduler, key))
    kept.clear()
    if length is not None and (count := rows.count_rows(value)) != length:
        raise GangError(
            f"the partition {key} had {length} rows, and has {count} now that it was computed "
            "again; give whatever samples or filters the data a seed"
        )
    if stop is None or stop - start == length:
        return value
    kept[key] = value
    return rows.slice_rows(value, start, stop)


async def _fetch(scheduler: Contact, key: Any) -> Any:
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
