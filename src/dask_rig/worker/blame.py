from dask_rig.worker.fault_attribution import FaultTracker as Blame  # noqa: F401
