"""Machine + Options -> Slots. Pure: nothing here reads or starts anything."""

from dask_rig.planning.planner import plan
from dask_rig.planning.plans import Plan
from dask_rig.planning.records import Slot

__all__ = ["Plan", "Slot", "plan"]
