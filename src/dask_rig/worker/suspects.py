from dask_rig.worker.fault_reports import SHARING_SECONDS, follow, share  # noqa: F401
