"""What `monitor` and `deploy` still call, until they install these parts themselves."""

from distributed import Scheduler

from dask_rig import extension
from dask_rig.launch.draining_part import Draining
from dask_rig.launch.losses import LossReporter
from dask_rig.worker.messages import SAFEKEEPING_KEY


class _Flag(extension.Part):
    name = SAFEKEEPING_KEY

    async def start(self, scheduler: Scheduler) -> None:
        self.restart(scheduler)

    def restart(self, scheduler: Scheduler) -> None:
        scheduler.set_metadata([SAFEKEEPING_KEY], True)


def attach(scheduler: Scheduler) -> None:
    extension.install(scheduler, LossReporter)
    extension.install(scheduler, Draining)
    extension.install(scheduler, _Flag).restart(scheduler)
