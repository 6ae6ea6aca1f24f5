"""The memory that no worker's limit covers, in which a shuffle's shards may rest."""

from collections.abc import Sequence
from typing import Any

import dask.config

from dask_rig.planning import Slot

# The rest is for the launcher, a scheduler, and whatever else comes to the host.
_SHARE_OF_SPARE = 0.5
_MOST_OF_LIMIT = 0.4


def spare_memory(
    slot: Slot, slots: Sequence[Slot], host_memory: int, config: dict[str, Any]
) -> int:
    """This slot's share of what is left if all `slots` grow until they are terminated."""
    terminate = dask.config.get("distributed.worker.memory.terminate", config=config) or 1
    even_share = host_memory / len(slots)
    promised = terminate * sum(each.memory_limit or even_share for each in slots)
    share = _SHARE_OF_SPARE * max(0, host_memory - promised) / len(slots)
    return int(min(share, _MOST_OF_LIMIT * (slot.memory_limit or even_share)))
