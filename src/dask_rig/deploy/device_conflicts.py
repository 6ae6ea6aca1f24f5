"""Keeping clusters and RigWorkers from taking the same GPUs, or the whole host, unawares."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Protocol

import psutil

from dask_rig.deploy.preparation import warn
from dask_rig.errors import OptionError
from dask_rig.machine import Gpu, vendors
from dask_rig.options import Options
from dask_rig.planning import Slot
from dask_rig.planning.devices import labels

_FIX = (
    "one RigWorker is all the workers of a host, so give it nprocs instead of repeating it "
    "(as SSHCluster's n_workers does)"
)
_CONSEQUENCE = (
    "and each plans for all of the memory there; close that one, or give each its own gpus"
)
_WORKER_TITLE = "dask-rig worker ["


class Owner(Protocol):
    """A RigWorker, or a cluster on this host."""

    options: Options

    @property
    def slots(self) -> list[Slot]: ...
    @property
    def scheduler_address(self) -> str | None: ...
    @property
    def is_closed(self) -> bool: ...


_hosts: "weakref.WeakSet[Owner]" = weakref.WeakSet()
_clusters: "weakref.WeakSet[Owner]" = weakref.WeakSet()


def add_workers(new: Owner) -> None:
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


def add_cluster(new: Owner) -> None:
    """It has the GPUs of whatever slots it has filled, until it closes."""
    _clusters.add(new)


def warn_if_taken(slots: Iterable[Slot]) -> None:
    slots = list(slots)
    owners = [owner for owner in (*_hosts, *_clusters) if not owner.is_closed]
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


def _fills_the_host(workers: Owner) -> bool:
    options = workers.options
    return not (options.n_workers or options.workers or options.total_cores)
