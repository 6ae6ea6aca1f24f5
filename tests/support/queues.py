"""Clusters for queues that are not there."""

import asyncio
import os
from unittest import mock

from dask_rig.jobqueue.cluster import JOB_TAG_VARIABLE

USUAL = {"cores": 8, "memory": "8GiB", "security": False, "host": "127.0.0.1"}


def described(cls, **options):
    """A cluster that is never started, and so needs no queue."""

    async def make():
        disk = {"disk": "1GB"} if cls.__name__ == "HTCondorCluster" else {}
        cluster = cls(asynchronous=True, **{**USUAL, **disk, **options})
        await cluster.close()
        return cluster

    with mock.patch.dict(os.environ, {JOB_TAG_VARIABLE: "dask-rig-test"}):
        return asyncio.run(make())


def lines_of(cls, **options):
    return described(cls, **options).job_script().splitlines()
