"""Which workers are for steps, and which for the work around them."""

from collections.abc import Mapping

from dask_rig._upstream.scheduling import WorkerState
from dask_rig.pipeline.placement import has_gpu

# An empty set of workers would be no restriction at all.
_NOBODY = "dask-rig-cpu-worker"


def slots_on(worker: WorkerState, resources: Mapping[str, float] | None) -> int:
    """How many calls of a step it can run at once."""
    if resources is None:
        return 0 if has_gpu(worker) else worker.nthreads
    fitting = (worker.resources.get(name, 0) / amount for name, amount in resources.items())
    instances = 1 if has_gpu(worker) else worker.nthreads
    return int(min(instances, *fitting) + 1e-9)


class Pools:
    """Tasks share these very sets as their restrictions, so all follow when workers change."""

    def __init__(self) -> None:
        #: Each of these is empty, so allows any worker, while there are none of its kind.
        self.cpus: set[str] = set()
        self.gpus: set[str] = set()
        self.only_cpus = {_NOBODY}
        self.feeding_threads = 0

    def update(self, workers: list[WorkerState]) -> None:
        gpus = {worker.address for worker in workers if has_gpu(worker)}
        cpus = {worker.address for worker in workers} - gpus
        if (cpus, gpus) == (self.cpus, self.gpus):
            return
        for pool, now in (self.cpus, cpus), (self.gpus, gpus), (self.only_cpus, {_NOBODY, *cpus}):
            pool.clear()
            pool.update(now)
        self.feeding_threads = sum(w.nthreads for w in workers if w.address in (cpus or gpus))
