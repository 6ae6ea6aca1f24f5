"""The slot of the worker that this code runs in."""

import functools
import json
import os
from typing import TYPE_CHECKING

from dask_rig.errors import RigError

if TYPE_CHECKING:
    from dask_rig.options import Options
    from dask_rig.planning import Slot

# In the environment, so that a task's child processes can ask too.
SLOT_VARIABLE = "_DASK_RIG_SLOT"
#: Those of the worker in this process, once it has been made.
options: "Options | None" = None


def here() -> "Slot":
    """This worker's slot: its name, GPUs, CPUs and limits.

    It works in tasks, in their child processes, in plugins and under `client.run`.
    """
    described = os.environ.get(SLOT_VARIABLE)
    if described is None:
        raise RigError(
            "here() was called outside a dask-rig worker; call it in a task, or with client.run"
        )
    return _parse(described)


@functools.lru_cache(maxsize=1)
def _parse(described: str) -> "Slot":
    from dask_rig.planning import Slot

    return Slot.from_description(json.loads(described))
