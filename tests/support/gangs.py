"""Finding the ranks of a running gang."""

import os

from dask_rig import gang, here


def introduce():
    """In a rank."""
    gang.report(worker=here().name, pid=os.getpid())


def introduced(handle, attempt=0):
    """Each rank's first report in that attempt, once all have made one."""
    found = {}
    for report in handle.reports():
        if report.attempt == attempt:
            found.setdefault(report.rank, report)
        if len(found) == handle.size:
            return found
    raise AssertionError(handle.exception())
