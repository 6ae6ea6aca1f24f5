"""A dataset that is made from a shard must not be split among the ranks again."""

import numpy
import pytest
from support.clusters import running

from dask_rig import gang


@pytest.fixture(scope="module")
def client():
    imports = "torch,torch._dynamo"
    with running(n_workers=2, gpus="none", pre_import=imports, env={"HF_HUB_OFFLINE": "1"}) as both:
        yield both[1]


def run(client, train):
    return gang.run(client, train, data=client.map(numpy.arange, [0, 8], [8, 16]), timeout=170)


def own_rows():
    import torch

    return torch.utils.data.TensorDataset(torch.tensor(gang.current().shard.concat()).float())


def by_hand():
    import torch

    dataset = own_rows()
    sampler = torch.utils.data.DistributedSampler(dataset, 2, gang.current().rank)
    list(torch.utils.data.DataLoader(dataset, sampler=sampler))


def with_lightning():
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def predict_step(self, batch):
            return batch

    model = Model()
    model.layer = torch.nn.Linear(1, 1)
    trainer = lightning.Trainer(strategy="ddp", devices=2, logger=False, accelerator="cpu")
    trainer.predict(model, torch.utils.data.DataLoader(own_rows()))


def with_accelerate():
    import accelerate
    import torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(torch.tensor, gang.current().shard.batches(1))

    accelerator = accelerate.Accelerator(cpu=True)
    with pytest.raises(gang.GangError, match="Accelerate would split"):
        accelerator.prepare(gang.current().shard.loader(2))
    accelerator.prepare(torch.utils.data.DataLoader(Stream()))
    with pytest.raises(gang.GangError, match="Accelerate would split"):
        next(iter(Stream()))


def with_hugging_face():
    import torch
    import transformers

    arguments = transformers.TrainingArguments(".", use_cpu=True, report_to=[])
    rows = [{"input": row} for (row,) in own_rows()]
    transformers.Trainer(
        torch.nn.Linear(1, 1), arguments, train_dataset=rows
    ).get_train_dataloader()


@pytest.mark.parametrize("train", [by_hand, with_lightning, with_hugging_face])
def test_a_dataset_of_the_shards_rows_is_refused(client, train):
    with pytest.raises(gang.GangError, match=r"was stopped: a shard is already split"):
        run(client, train)


def test_a_stream_of_the_shard_and_its_loader_are_refused(client):
    assert run(client, with_accelerate) == [None, None]


def test_a_dataset_that_every_rank_has_whole_may_be_split(client):
    def train():
        import torch

        class Augmented:
            def __len__(self):
                return 8

            def __getitem__(self, number):
                return number, torch.rand(2), numpy.random.rand()

        own, before = own_rows(), torch.get_rng_state()
        sampler = torch.utils.data.DistributedSampler(Augmented(), 2, gang.current().rank, False)
        loader = torch.utils.data.DataLoader(Augmented(), sampler=sampler)
        assert torch.equal(before, torch.get_rng_state())
        return len(torch.utils.data.DataLoader(own)), [int(number) for number, _, _ in loader]

    assert run(client, train) == [(8, [0, 2, 4, 6]), (8, [1, 3, 5, 7])]
