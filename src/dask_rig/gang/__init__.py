"""One function on many workers at once, as torchrun would run it. See docs/training.md."""

from dask_rig.errors import GangCancelledError, GangError, GangInterruptedError, GangTimeoutError
from dask_rig.gang.handle import Gang, Report
from dask_rig.gang.rank import Rank, current, report
from dask_rig.gang.shard import Shard
from dask_rig.gang.submission import run, submit
from dask_rig.gang.waiting import as_completed, gather, wait

__all__ = [
    "Gang",
    "GangCancelledError",
    "GangError",
    "GangInterruptedError",
    "GangTimeoutError",
    "Rank",
    "Report",
    "Shard",
    "as_completed",
    "current",
    "gather",
    "report",
    "run",
    "submit",
    "wait",
]
