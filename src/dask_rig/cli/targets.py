"""What a command that watches a cluster is given: an address, a scheduler file or a run's name."""

import asyncio
import dataclasses
import os

from dask_rig.errors import RunError
from dask_rig.options import Options
from dask_rig.runs import folder
from dask_rig.runs.folder import Run


def run_named(given: str | None) -> Run | None:
    """None for an address or a scheduler file."""
    if not given or any(mark in given for mark in ":/") or given.endswith(".json"):
        return None
    try:
        return folder.find(given)
    except RunError:
        if os.path.isfile(given):
            return None
        raise


def scheduler_of(given: str | None, options: Options) -> tuple[str | None, Options]:
    """As they are, unless `given` names a run, whose address and keys are then filled in."""
    if (run := run_named(given)) is None:
        return given, options
    from dask_rig.detached import connection, control

    address, security = connection.contact_of(run, asyncio.run(control.state_of(run)))
    return address, dataclasses.replace(options, security=security)
