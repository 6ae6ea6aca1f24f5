"""Not waiting for a worker that is known to have gone.

Dask cancels the connections to a worker that it removes. But one that is begun a moment later,
as the next step of a transfer, is dialled for the whole connect timeout, while tasks wait.
"""

import time
from collections.abc import Container

from distributed.comm.core import Comm
from distributed.core import ConnectionPool

from dask_rig._upstream import patches

# It is still dialled, since a new worker may have taken its port.
_DIALLING_SECONDS = 2.0
_REMEMBERED_SECONDS = 60.0


def dial_briefly(pool: ConnectionPool, present: Container[str] = ()) -> None:
    """`pool` is a server's `rpc`. `present` has the workers that are known to be there."""
    remove, connect = pool.remove, pool.connect
    removed_at: dict[str, float] = {}

    def has_gone(address: str) -> bool:
        oldest = time.monotonic() - _REMEMBERED_SECONDS
        while removed_at and removed_at[first := next(iter(removed_at))] < oldest:
            del removed_at[first]
        return address in removed_at and address not in present

    def note_and_remove(addr: str, **kwargs: str) -> None:
        removed_at.pop(addr, None)
        removed_at[addr] = time.monotonic()
        remove(addr, **kwargs)

    async def dial(addr: str, timeout: float | None = None) -> Comm:
        return await connect(addr, _DIALLING_SECONDS if has_gone(addr) else timeout)

    patches.apply(
        patches.DEPARTED_PEERS, pool, remove=lambda _: note_and_remove, connect=lambda _: dial
    )
