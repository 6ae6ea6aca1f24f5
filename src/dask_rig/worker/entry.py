"""The start of a worker, which a launcher can name without importing all that a worker needs."""

import io
import sys

from dask_rig.process.channel import Channel
from dask_rig.process.shared_page import SharedPage
from dask_rig.worker.messages import Setup


def main(setup: Setup, launcher: Channel, page: SharedPage) -> int:
    from dask_rig.worker import runner

    if isinstance(sys.stdout, io.TextIOWrapper):
        # In a pipe or a job's log, what a task printed would be lost with a killed worker.
        sys.stdout.reconfigure(line_buffering=True)
    return runner.main(setup, launcher, page)
