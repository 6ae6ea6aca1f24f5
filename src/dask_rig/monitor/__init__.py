"""What a cluster is doing: for the terminal, Dask's dashboard, Prometheus and notebooks.

Workers report in their heartbeats, so no view asks them anything. This package is also a
scheduler preload: `dask scheduler --preload dask_rig.monitor`.
"""

from distributed import Scheduler

from dask_rig.monitor.notebook import cluster_html
from dask_rig.monitor.observer import forget_missing as forget_missing
from dask_rig.monitor.routes import attach

__all__ = ["attach", "cluster_html", "dask_setup"]


def dask_setup(dask_scheduler: Scheduler) -> None:
    """`attach`, for a preload or for `client.run_on_scheduler`."""
    attach(dask_scheduler)
