"""What each pool inherits, and what is refused before anything is queued."""

import asyncio

import pytest
from support.queues import USUAL, described

from dask_rig import OptionError, jobqueue
from dask_rig.jobqueue import SLURMCluster

POOLS = {"gpu": {"gpus_per_job": 2, "cores": 4, "max_jobs": 2}, "cpu": {}}


@pytest.mark.parametrize("name", jobqueue.__all__)
def test_a_pools_job_is_that_of_a_cluster_with_its_keywords(name):
    def script(cluster, pool=None):
        return sorted(cluster.job_script(pool).split())

    cls, shared = getattr(jobqueue, name), {"death_timeout": 7, "resources": {"SSD": 1}}
    pools = {"gpu": {**POOLS["gpu"], "nthreads": 2, "resources": {"NET": 1}}, "cpu": None}
    cluster = described(cls, pools=pools, threads_per_worker=4, **shared)
    assert script(cluster, "cpu") == script(described(cls, threads_per_worker=4, **shared))
    alone = {**shared, **pools["gpu"], "resources": {"SSD": 1, "NET": 1}}
    assert script(cluster, "gpu") == script(described(cls, **alone))


def test_a_pool_can_drop_what_it_would_inherit():
    pools = {"gpu": {}, "cpu": {"gpus_per_job": 0, "workers_per_gpu": None}}
    cluster = described(SLURMCluster, pools=pools, gpus_per_job=1, workers_per_gpu=2)
    assert ["--gres" in cluster.job_script(pool) for pool in pools] == [True, False]


@pytest.mark.parametrize(
    ("pools", "message"),
    [
        ({}, "pools must map 1 to 32 names"),
        (["gpu", "cpu"], "pools must map"),
        ({"queue": "gpu"}, "in the pool queue: expected a mapping of keywords to values, not str"),
        ({"a b": {}}, "bad pool name 'a b'"),
        ({1: {}}, "bad pool name 1"),
        ({"a": {}, "a-1": {}}, "pools a and a-1 would have the same names"),
        ({"a": {"gpu_per_job": 1}}, "in the pool a: .* did you mean 'gpus_per_job'"),
        ({"a": {"qeueu": "x"}}, "in the pool a: unknown option 'qeueu'"),
        ({"a": {"maximum_jobs": 1}}, "in the pool a: .* the limits are min_jobs and max_jobs"),
        ({"a": {"max_jobs": -1}}, "in the pool a: bad max_jobs '-1'"),
        ({"a": {"min_jobs": 3, "max_jobs": 2}}, "min_jobs=3 is above max_jobs=2"),
        ({"a": {"n_workers": 99, "max_jobs": 2}}, "takes 25 jobs, but max_jobs is 2"),
        ({"a": {}, "b": {"memory": "lots"}}, "in the pool b: bad memory"),
        ({"a": {"workers_per_gpu": 2}}, "in the pool a: those options need GPUs"),
        ({"a": {"security": True}}, "security is for the whole cluster"),
        ({"a": {"scheduler_options": {}}}, "scheduler_options is for the whole cluster"),
        ({"a": {"pools": {}}}, "pools is for the whole cluster"),
    ],
)
def test_a_bad_pool_is_refused_and_leaves_no_keys(pools, message, tmp_path):
    with pytest.raises(OptionError, match=message):
        described(SLURMCluster, pools=pools, security=None, shared_temp_directory=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.scale(1), "scale needs a pool, since the cluster has gpu, cpu"),
        (lambda c: c.scale(1, pool="tpu"), "no pool 'tpu'; give one of gpu, cpu"),
        (lambda c: c.scale(5, pool="gpu"), "pool gpu: that takes 3 jobs, but max_jobs is 2"),
        (lambda c: c.adapt(maximum_jobs=3), "a bound for adapt needs a pool"),
        (lambda c: c.adapt(minimum_jobs=3, pool="gpu"), "max_jobs is 2"),
        (lambda c: c.adapt(hard_maximum=True), "pool cpu: hard_maximum needs a maximum"),
        (lambda c: c.job_script(), "job_script needs a pool"),
    ],
)
def test_a_call_that_is_unclear_changes_nothing(call, message):
    async def main():
        cluster = SLURMCluster(pools=POOLS, min_jobs=1, asynchronous=True, **USUAL)
        with pytest.raises(OptionError, match=message):
            call(cluster)
        assert [fleet.wanted for fleet in cluster._fleets] == [1, 1]
        cluster.scale(0)
        assert [fleet.wanted for fleet in cluster._fleets] == [0, 0]
        await cluster.close()

    asyncio.run(main())
