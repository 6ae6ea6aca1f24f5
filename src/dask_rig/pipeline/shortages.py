"""The former name of `missing_resources`, until its importers have changed."""

from distributed import Scheduler

from dask_rig import extension
from dask_rig.pipeline.missing_resources import MissingResources
from dask_rig.pipeline.missing_resources import announce_guess as announce_guess
from dask_rig.pipeline.missing_resources import announce_slots as announce_slots


def attach(scheduler: Scheduler) -> None:
    extension.install(scheduler, MissingResources)
