"""CPU VMs beside GPU VMs, through the providers' real SDKs."""

import asyncio
import os
import shutil

import dask.bag
import pytest
from distributed import Client, Status
from support.labs import simulated_host
from support.processes import wait_until

from dask_rig import OptionError, here, map_batches

CPU_TYPES = {"aws": "c7i.large", "gcp": "n2-standard-2", "azure": "Standard_D2s_v5"}


@pytest.mark.parametrize("cloud", ["gcp"], indirect=True)
def test_each_pool_gets_its_own_vms_when_its_work_comes(cloud, vms, tmp_path, monkeypatch):
    def label(rows):
        import only_here

        return [(*row, only_here.OWN, len(here().gpus)) for row in rows]

    (project := tmp_path / "project").mkdir()
    (project / "only_here.py").write_text("import os; OWN = os.environ['OWN']")
    monkeypatch.syspath_prepend(project)
    vms.environ = simulated_host(tmp_path, "gpus", 1)
    gpu_type, cpu_type = cloud.gpu_types[0], CPU_TYPES[cloud.name]
    # The keyword that means every VM means only its workers in a pool.
    keyword = cloud.type_keyword.removeprefix("worker_")
    pools = {
        "gpu": {keyword: gpu_type, "spot": True, "env_vars": {"OWN": "gpu"}},
        "cpu": {"gpus": "none", "workers_per_vm": 1, "min_vms": 1},
    }
    shared = {cloud.type_keyword: cpu_type, "env_vars": {"OWN": "cpu"}, "max_vms": 1}
    with cloud.cluster(pools=pools, **shared) as cluster, Client(cluster) as client:
        assert cloud.asked == [(cpu_type, False)]
        shutil.rmtree(project)  # So the VM that joins later must be sent the module.
        cluster.adapt(interval="200ms")
        rows = dask.bag.range(2, npartitions=2).map(lambda n: (n, os.environ["OWN"]))
        held = client.persist(map_batches(rows, label))
        assert held.compute() == [(n, "cpu", "gpu", 1) for n in range(2)]
        wait_until(lambda: len(cloud.names()) == 2, 60)
        assert cloud.asked == [(cpu_type, False), (gpu_type, True)]
        assert ["--gpus=all" in vm.flags for vm in vms.values()] == [False, False, True]
        assert held.count().compute() == 2
    assert cloud.names() == []


def test_a_pools_type_of_vm_replaces_the_clusters_for_its_workers_alone(cloud):
    async def types():
        keyword = cloud.type_keyword.removeprefix("worker_")
        pools = {"gpu": {cloud.type_keyword: cloud.gpu_types}, "cpu": {}}
        cluster = cloud.cluster(pools=pools, asynchronous=True, **{keyword: CPU_TYPES[cloud.name]})
        cluster.status = Status.closed
        specs = (own.for_workers("group", "tls://127.0.0.1:1") for own in cluster._specs.values())
        return [[spec.type for spec in own] for own in specs]

    assert asyncio.run(types()) == [cloud.gpu_types, [CPU_TYPES[cloud.name]]]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"region": "eu-west-1"}, "region is for the whole cluster"),
        ({"scheduler_instance_type": "t3.micro"}, "scheduler_instance_type is for the whole"),
        ({"max_jobs": 2}, "the limits are min_vms and max_vms"),
        ({"on_demand_fallback": True}, "on_demand_fallback is for spot VMs"),
        ({"workers_per_gpu": 2}, "those options need GPUs"),
    ],
)
def test_a_bad_pool_starts_no_vm(aws, own, message):
    with pytest.raises(OptionError, match=f"in the pool b: .*{message}"):
        aws.cluster(pools={"a": {"min_vms": 1}, "b": own})
    assert aws.names() == []
