"""Moving results off workers that are about to leave."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from distributed import rpc

_RETRY_SECONDS = 0.5


async def hand_over(
    addresses: Sequence[str | None],
    scheduler_address: str,
    connection_args: dict[str, Any],
    timeout: float,
    finish_tasks: Callable[[], Awaitable[None]] | None,
    close: bool = False,
) -> str | None:
    """Take these workers out of the cluster, their results first.

    They go to the scheduler in one request, so none is chosen to receive from another.
    `finish_tasks` waits for their running tasks. Returns what went wrong, if anything.
    """
    try:
        async with (
            asyncio.timeout(timeout),
            rpc(scheduler_address, connection_args=connection_args) as scheduler,
        ):
            remaining, peers = await _survey(scheduler, addresses)
            if peers and finish_tasks:
                await asyncio.gather(
                    scheduler.retire_workers(workers=remaining, remove=False),
                    finish_tasks(),
                )
            while remaining and peers:
                able = [peer for peer, status in peers.items() if status == "running"]
                await scheduler.retire_workers(workers=remaining, close_workers=close)
                remaining, peers = await _survey(scheduler, addresses)
                if remaining and able and all(peers.get(peer) == "running" for peer in able):
                    # Dask moves nothing off a worker that holds an actor.
                    for address in remaining:
                        await _copy_results(scheduler, address, able, connection_args)
                    break
                if remaining and peers:
                    # The others are paused for want of memory, which may pass.
                    await asyncio.sleep(_RETRY_SECONDS)
            for address in remaining:
                # Expected, so that the tasks it was running are not suspected of killing it.
                await scheduler.unregister(
                    address=address, expected=True, close=close, stimulus_id="dask-rig-drain"
                )
    except TimeoutError:
        return f"time ran out after {timeout:.3g} s"
    except OSError as error:
        return f"the scheduler could not be reached ({error})"
    return None


async def _survey(
    scheduler: Any, addresses: Sequence[str | None]
) -> tuple[list[str], dict[str, str]]:
    """Those that the scheduler still lists, and the others that could take data."""
    workers = (await scheduler.identity(n_workers=-1))["workers"]
    staying = {at: info["status"] for at, info in workers.items() if at not in addresses}
    peers = {at: status for at, status in staying.items() if status in ("running", "paused")}
    return [address for address in workers if address in addresses], peers


async def _copy_results(
    scheduler: Any, source: str, peers: list[str], connection_args: dict[str, Any]
) -> None:
    async with rpc(source, connection_args=connection_args) as leaving:
        keys = await leaving.keys()
    for number, peer in enumerate(peers[: len(keys)]):
        async with rpc(peer, connection_args=connection_args) as receiver:
            wanted = keys[number :: len(peers)]
            reply = await receiver.gather(who_has={key: [source] for key in wanted})
        failed = set(reply.get("keys", ()))
        await scheduler.add_keys(worker=peer, keys=[key for key in wanted if key not in failed])
