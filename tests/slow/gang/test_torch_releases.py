"""What depends on torch's release. `make test-old-torch` runs this on the oldest supported."""

import numpy
import pytest
from support.clusters import running

from dask_rig import gang


@pytest.fixture(scope="module")
def client():
    with running(n_workers=2, gpus="none", pre_import="torch") as (_, client):
        yield client


def test_ranks_meet_and_train_on_their_shards(client):
    def train():
        import torch

        torch.distributed.init_process_group("gloo")
        model = torch.nn.Linear(1, 1, bias=False)
        shared = torch.nn.parallel.DistributedDataParallel(model)
        for batch in gang.current().shard.loader(2, shuffle=True, num_workers=1):
            shared(batch[:, None].float()).sum().backward()
        gang.report(
            one=model.weight, nested={"half": [torch.tensor([0.5])]}, two=model.weight[0, [0, 0]]
        )
        return model.weight.grad.item()

    handle = gang.submit(client, train, data=client.map(numpy.arange, [0, 4], [4, 8]), timeout=120)
    assert handle.result() == [sum(range(8)) / 2] * 2
    for report in handle.reports():
        assert type(report["one"]) is type(report["nested"]["half"][0]) is float
        assert report["two"].tolist() == [report["one"]] * 2 and not report["two"].requires_grad


def test_a_store_that_cannot_start_is_an_error_even_if_the_import_is_guarded(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '1.0'")

    def train():
        import sys
        import time

        sys.path.insert(0, str(tmp_path))
        try:
            __import__("torch")
        finally:
            time.sleep(600)

    with (
        running(n_workers=1, gpus="none", multiprocessing_method="spawn") as (_, client),
        pytest.raises(gang.GangError, match=r"rank 0 .* could not start the store .* torch 1\.0"),
    ):
        gang.run(client, train, timeout=120)
