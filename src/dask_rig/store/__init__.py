"""Task results across device, host and disk, with one small adapter per array library.

Importing this also lets the process send device arrays, as with `client.scatter`.
"""

from dask_rig.store import wire
from dask_rig.store.adapters.base import Adapter, Placed, Span
from dask_rig.store.finding import register_adapter
from dask_rig.store.handles import unwrap
from dask_rig.store.mapping import Store

__all__ = ["Adapter", "Placed", "Span", "Store", "register_adapter", "unwrap"]

wire.install()
