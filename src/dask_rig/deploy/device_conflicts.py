"""Keeping clusters and RigWorkers from taking the same GPUs, or the whole host, unawares."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import psutil

from dask_rig.deploy.preparation import warn
from dask_rig.errors import OptionError
from dask_rig.machine import Gpu, vendors
from dask_rig.planning import Slot
from dask_rig.planning.devices import labels

if TYPE_CHECKING:
    from dask_rig.deploy.host import RigWorker
    from dask_rig.deploy.local import LocalRigCluster

_FIX = (
    "one RigWorker is all the workers of a host, so give it nprocs instead of repeating it "
    "(as SSHCluster's n_workers does)"
)
_CONSEQUENCE = (
    "and each plans for all of the memory there; close that one, or give each its own gpus"
)
_WORKER_TITLE = "dask-rig worker ["

_hosts: "weakref.WeakSet[RigWorker]" = weakref.WeakSet()
_clusters: "weakref.WeakSet[LocalRigCluster]" = weakref.WeakSet()


def add_workers(new: "RigWorker") -> None:
    for other in [other for other in _hosts if not other.is_closed]:
        if other.scheduler_address != new.scheduler_address:
            continue
        if shared := _shared(new.slots, other.slots):
            raise OptionError(
                f"another RigWorker in this process already has {labels(shared)}; {_FIX}, or "
                "give each its own gpus"
            )
        if not _gpus(new.slots) and _fills_the_host(new) and _fills_the_host(other):
            warn(f"two RigWorkers in this process each plan for all of its cores; {_FIX}")
    warn_if_taken(new.slots)
    _hosts.add(new)


def add_cluster(new: "LocalRigCluster") -> None:
    """It has the GPUs of whatever slots it has filled, until it closes."""
    _clusters.add(new)


def warn_if_taken(slots: Iterable[Slot]) -> None:
    slots = list(slots)
    owners: list[RigWorker | LocalRigCluster] = [host for host in _hosts if not host.is_closed]
    owners += [cluster for cluster in _clusters if cluster.status.name not in ("closed", "failed")]
    left = _gpus(slots)
    for other in owners:
        if shared := _shared(slots, other.slots):
            kind = type(other).__name__
            warn(f"another {kind} in this process already has {labels(shared)}, {_CONSEQUENCE}")
            left = [gpu for gpu in left if gpu not in shared]
    pids = {gpu: pid for gpu in left for pid in vendors.processes_using(gpu) if _is_worker(pid)}
    if pids:
        warn(
            f"another cluster already has {labels(list(pids))} (one of its workers is process "
            f"{min(pids.values())}), {_CONSEQUENCE}"
        )


def _gpus(slots: Iterable[Slot]) -> list[Gpu]:
    return list({gpu: None for slot in slots for gpu in slot.gpus})


def _shared(ours: Iterable[Slot], theirs: Iterable[Slot]) -> list[Gpu]:
    taken = {gpu.uuid for gpu in _gpus(theirs)}
    return [gpu for gpu in _gpus(ours) if gpu.uuid in taken]


def _is_worker(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return " ".join(psutil.Process(pid).cmdline()).startswith(_WORKER_TITLE)
    return False


def _fills_the_host(workers: "RigWorker") -> bool:
    options = workers.options
    return not (options.n_workers or options.workers or options.total_cores)
