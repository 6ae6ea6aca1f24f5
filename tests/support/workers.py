"""For a scheduler and workers that run on the test's own event loop."""

from distributed import Worker

from dask_rig.worker.connections import ConnectionsMixin

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}


class OurWorker(ConnectionsMixin, Worker):
    pass
