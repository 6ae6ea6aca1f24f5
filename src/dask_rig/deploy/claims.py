"""Keeping the RigWorkers of one process from each taking the whole host unawares."""

import weakref
from typing import TYPE_CHECKING

from dask_rig.deploy.preparation import warn
from dask_rig.errors import OptionError
from dask_rig.planning.devices import labels

if TYPE_CHECKING:
    from dask_rig.deploy.host import RigWorker

_MEND = (
    "one RigWorker is all the workers of a host, so give it nprocs instead of repeating it "
    "(as SSHCluster's n_workers does)"
)

_open: "weakref.WeakSet[RigWorker]" = weakref.WeakSet()


def claim(new: "RigWorker") -> None:
    wanted = {gpu.uuid for slot in new.slots for gpu in slot.gpus}
    for other in [other for other in _open if not other.is_closed]:
        shared = {gpu: None for slot in other.slots for gpu in slot.gpus if gpu.uuid in wanted}
        is_same_cluster = other.scheduler_address == new.scheduler_address
        if shared:
            text = f"another RigWorker in this process already has {labels(list(shared))}"
            if is_same_cluster:
                raise OptionError(f"{text}; {_MEND}, or give each its own gpus")
            warn(f"{text}; close that one, or give each its own gpus")
        elif is_same_cluster and not wanted and _fills_the_host(new) and _fills_the_host(other):
            warn(f"two RigWorkers in this process each plan for all of its cores; {_MEND}")
    _open.add(new)


def _fills_the_host(workers: "RigWorker") -> bool:
    options = workers.options
    return not (options.n_workers or options.workers or options.total_cores)
