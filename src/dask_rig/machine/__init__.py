"""What this host has, and what we may use of it. Never initialises CUDA in the caller."""

from dask_rig.machine.host import probe
from dask_rig.machine.records import Gpu, Machine

__all__ = ["Gpu", "Machine", "probe"]
