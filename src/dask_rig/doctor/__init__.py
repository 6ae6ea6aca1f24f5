"""Whether this host is fit to run workers, and what to do about it if not."""

from dask_rig.doctor.checks import OPTIONS, examine
from dask_rig.doctor.findings import Finding

__all__ = ["OPTIONS", "Finding", "examine"]
