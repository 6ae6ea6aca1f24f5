"""Hugging Face's Trainer in a gang: it takes shards, saves at a notice, and resumes by itself.

Its own loaders would split each shard again.
"""

import functools
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

from dask_rig._upstream.transformers import (
    AbandonableEvaluation,
    EvaluationAbandoned,
    LoaderHook,
    NoStepAfterTheLast,
)
from dask_rig.errors import GangError
from dask_rig.gang.checkpoints import STAMP, latest_checkpoint
from dask_rig.gang.loader import PassThroughDataset, as_array, named_columns
from dask_rig.gang.rank import current, is_rank, note_progress
from dask_rig.gang.shard import Shard

__all__ = ["ShardMixin", "Trainer", "latest_checkpoint"]

#: Each is `dataloader_` and this in TrainingArguments, if the release has it.
_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
)

# Each call of `train` in a rank has a number, which is the same in every attempt.
_calls_of_train = itertools.count()


class GangCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """It marks the checkpoints of one call of `train`, and saves and leaves at a notice."""

    #: Not of an instance, since a Trainer may make its callbacks afresh from a checkpoint.
    stamp: object = None
    _is_leaving = False

    @classmethod
    def check(cls, args: Any, state: Any, control: Any, is_evaluating: bool) -> bool:
        """Whether to save and leave, which `control` then asks for."""
        # To leave out an evaluation that chooses the best model would change the result.
        if not (is_evaluating and args.metric_for_best_model) and current().should_stop():
            cls._is_leaving = control.should_save = True
            control.should_evaluate = args.save_only_model = False
        # Without the optimiser's state, training cannot go on as it would have.
        state.stateful_callbacks[STAMP] = {} if args.save_only_model else cls.stamp
        return cls._is_leaving

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        note_progress()
        ends_epoch = state.epoch % 1 == 0 or control.should_training_stop
        is_due = control.should_evaluate or (ends_epoch and args.eval_strategy == "epoch")
        self.check(args, state, control, is_due)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        note_progress()

    def on_save(self, *_: Any, **__: Any) -> None:
        note_progress()
        if self._is_leaving:
            # If `train` returned, the caller would go on to publish a half-trained model.
            raise SystemExit


class ShardMixin(LoaderHook, NoStepAfterTheLast, AbandonableEvaluation):
    """Put it before any subclass of `transformers.Trainer`, to use that in a gang."""

    args: Any
    state: Any
    control: Any
    accelerator: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if is_rank():
            trainer: Any = self
            trainer.add_callback(GangCallback)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint that this call wrote in an earlier attempt replaces the given one."""
        if is_rank():
            trainer: Any = self
            # So that the last word on saving and evaluating is ours.
            trainer.remove_callback(GangCallback)
            trainer.add_callback(GangCallback)
            gang = os.environ["TORCHELASTIC_RUN_ID"]
            GangCallback.stamp = {"version": 1, "gang": gang, "call": next(_calls_of_train)}
            if current().attempt:
                resume_from_checkpoint = self._own_checkpoint() or resume_from_checkpoint
        return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """An evaluation may take longer than the grace time."""
        can_leave = self.may_abandon_evaluation and is_rank()
        if can_leave and GangCallback.check(self.args, self.state, self.control, True):
            raise EvaluationAbandoned
        return super().prediction_step(*args, **kwargs)  # type: ignore[misc]

    def _own_checkpoint(self) -> str | None:
        folder = self.args.output_dir
        found = latest_checkpoint(folder, GangCallback.stamp)
        names = [os.path.basename(found or "")] * self.args.world_size
        if len(names) > 1:
            torch.distributed.all_gather_object(names, names[0])
        if len(set(names)) > 1:
            raise GangError(
                f"the ranks see different checkpoints in {folder}; give TrainingArguments an "
                "output_dir that all the hosts share"
            )
        if current().rank == 0:
            missing = f"no earlier attempt has left a complete checkpoint in {folder}"
            print(f"resuming from {found}" if found else missing, file=sys.stderr)
        return found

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
