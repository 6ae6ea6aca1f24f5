from dask_rig.worker.store_mixin import StoreMixin as StandInMixin  # noqa: F401
