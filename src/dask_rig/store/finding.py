from dask_rig.store.traversal import device_values, footprint  # noqa: F401
