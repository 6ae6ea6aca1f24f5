"""Readying a process that has a scheduler, nannies or a client, but no GPU of its own."""

import importlib

from dask_rig._upstream import listeners
from dask_rig.network.ucx import start_ucx
from dask_rig.options import Options


def prepare_transport(options: Options) -> None:
    listeners.ignore_late_handshakes()
    if options.uses_ucx:
        start_ucx(options, has_gpu=False)
    # So that this program can scatter device arrays.
    importlib.import_module("dask_rig.store")
    if options.same_host_transfers:
        importlib.import_module("dask_rig.transfer.same_host").install()
