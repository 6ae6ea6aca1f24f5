"""UCX from one GPU to another, through Dask's CUDA serialisers, with no copy on the host."""

import logging
import math
from collections.abc import Hashable
from typing import Any

from dask_rig.machine import cuda_driver
from dask_rig.options import Options
from dask_rig.store.synchronization import activity
from dask_rig.transfer.route import Route

logger = logging.getLogger("dask_rig.store")


class UcxFromDevice(Route):
    name = "ucx"
    is_in_reply = True

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        return options.uses_ucx and cuda_driver.own_device.vendor == "nvidia"

    def handshake(self) -> bool:
        """Whether UCX here has a CUDA transport, and RMM works: arrivals go in its buffers."""
        try:
            import rmm
            import ucxx

            cuda_driver.ensure_context()
            rmm.DeviceBuffer(size=1)
            return "cuda" in ucxx.get_ucp_context_info()
        except Exception:
            logger.debug("device values will cross the host", exc_info=True)
            return False

    def send(self, key: Hashable) -> Any:
        if not self.store.is_plain(key, device_is_plain=True):
            return None
        activity.wait(cuda_driver.own_device.ordinal)  # UCX waits for the default stream alone.
        return self.store.only_on_device(key, 0, math.inf)
