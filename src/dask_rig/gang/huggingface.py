"""Hugging Face's Trainer on shards. Its own loaders would split each shard again."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from dask_rig._upstream.transformers import LoaderHook
from dask_rig.errors import GangError
from dask_rig.gang.loader import PassThroughDataset, as_array, named_columns
from dask_rig.gang.rank import current
from dask_rig.gang.shard import Shard

__all__ = ["ShardMixin", "Trainer"]

#: Each is `dataloader_` and this in TrainingArguments, if the release has it.
_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
)


class ShardMixin(LoaderHook):
    """Put it before any subclass of `transformers.Trainer`, and that takes shards as datasets."""

    args: Any
    accelerator: Any

    def takes(self, dataset: Any) -> bool:
        return isinstance(dataset, Shard)

    def make_loader(
        self, dataset: Any, batch_size: int, collator: Callable[[Any], Any], is_training: bool
    ) -> Any:
        args, me = self.args, current()
        if args.world_size != me.size:
            raise GangError(
                f"this Trainer sees {args.world_size} of the gang's {me.size} ranks, so each would "
                "train alone on its shard; without GPUs, give TrainingArguments use_cpu=True"
            )
        layout = getattr(self.accelerator, "parallelism_config", None)
        if getattr(layout, "non_data_parallel_size", 1) > 1:
            raise GangError(
                "with tensor, context or sequence parallelism several ranks need the same batch, "
                "and each shard has rows of its own; give this Trainer an ordinary dataset"
            )
        batches = dataset.loader(
            batch_size,
            shuffle=is_training and getattr(args, "train_sampling_strategy", "") != "sequential",
            seed=args.seed if args.data_seed is None else args.data_seed,
            drop_last=args.dataloader_drop_last,
        )
        options = {name: getattr(args, f"dataloader_{name}", None) for name in _LOADER_OPTIONS}
        # As a batch sampler, which Accelerate knows how to wind forward after a checkpoint.
        loader = torch.utils.data.DataLoader(
            PassThroughDataset(len(batches.dataset)),
            batch_sampler=batches.sampler,
            collate_fn=functools.partial(_collate, collator),
            **options,
        )
        loader.set_epoch = batches.set_epoch
        return loader


class Trainer(ShardMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, whose `train_dataset` and `eval_dataset` may be shards."""


def _collate(collator: Callable[[Any], Any], batch: Any) -> Any:
    return collator(_examples(batch))


def _examples(batch: Any) -> list[Any]:
    """One item for each row, as collators expect."""
    if isinstance(batch, tuple):
        return list(zip(*map(_examples, batch), strict=True))
    if (columns := named_columns(batch)) is not None:
        rows = zip(*map(_examples, columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]
    array = as_array(batch)
    # Python's own numbers: labels of any other type would be taken for floats.
    return list(array.tolist() if getattr(array, "ndim", None) == 1 else array)
