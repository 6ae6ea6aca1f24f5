"""A shard as a torch DataLoader.

The sampler yields the batches themselves, and the dataset passes them through. So partitions are
fetched once, by the rank, and order and length are the same with any number of loader workers.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, DistributedSampler

from dask_rig.errors import OptionError
from dask_rig.gang.epochs import Epochs
from dask_rig.rows import is_xarray, library_of

_NUMBERS = (int, float, complex, numpy.number, numpy.bool_)


@dataclass
class _Index:
    """Tells our sampler's batches from another sampler's numbers."""

    batch: Any


class BatchSampler(DistributedSampler):  # type: ignore[misc]
    """Of this class, since Lightning then leaves it in place and tells it each epoch."""

    def __init__(self, epochs: Epochs) -> None:
        is_shuffled = epochs.seed is not None
        super().__init__(range(sum(epochs.counts)), len(epochs.counts), epochs.rank, is_shuffled)
        self._epochs = epochs
        #: Where the latest pass began, or where the next has been told to.
        self.epoch: int = 0
        self.skip = 0
        self._is_told = True
        self._is_restored = False

    def __len__(self) -> int:
        return len(self._epochs)

    def set_epoch(self, epoch: int) -> None:
        """The epoch of a state that has just been loaded goes on from where that left off."""
        if not (self._is_restored and epoch == self.epoch):
            self.epoch, self.skip = epoch, 0
        self._is_told = True

    def restore(self, epoch: int, skip: int) -> None:
        self.epoch, self.skip = epoch, skip
        self._is_told, self._is_restored = skip < len(self), True

    def __iter__(self) -> Iterator[Any]:
        # A generator, since DataLoader makes iterators that it never starts.
        if not self._is_told:
            self.epoch, self.skip = self.epoch + 1, 0
        self._is_told = self._is_restored = False
        yield from map(_Index, self._epochs.batches(self.epoch, self.skip))

    @property
    def is_waiting_to_start(self) -> bool:
        return self._is_told or self._is_restored


class PassThroughDataset:
    """The dataset. Its length is the rows of all the ranks, as with any DistributedSampler."""

    def __init__(self, rows: int) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: object) -> Any:
        if not isinstance(index, _Index):
            raise OptionError(
                "a shard's loader is already split among the ranks, and its dataset cannot be "
                "indexed; use the loader as it is, or dask_rig.gang.huggingface.Trainer"
            )
        if torch.utils.data.get_worker_info() is not None:
            _take_sigterm_only_from_parent()
        return index.batch

    __getitems__ = __getitem__


@functools.cache
def _take_sigterm_only_from_parent() -> None:
    """In a loader's worker. Its rank could not save, if a queue's signal to all had ended it."""
    parent = multiprocessing.parent_process()

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != (parent and parent.pid):
            pass
        os._exit(0)  # As torch's own handler does.

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=wait, name="dask-rig-sigterm", daemon=True).start()


class ShardLoader(DataLoader):  # type: ignore[misc]
    """It keeps DataLoader's constructor, which Lightning calls to make copies."""

    _delivered = 0

    def __iter__(self) -> Iterator[Any]:
        # A generator, since Lightning asks for the iterator before it sets the epoch.
        self._delivered = 0
        for batch in super().__iter__():
            self._delivered += 1
            yield batch

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """Where it is, not counting batches that its workers have made ready."""
        delivered = 0 if self.sampler.is_waiting_to_start else self._delivered
        return {"version": 1, "epoch": self.sampler.epoch, "batches": self.sampler.skip + delivered}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.sampler.restore(state["epoch"], state["batches"])


def batch_loader(
    epochs: Epochs, collate_fn: Callable[[Any], Any] | None, options: Mapping[str, Any]
) -> ShardLoader:
    for name in sorted({"dataset", "batch_size", "sampler", "batch_sampler"} & set(options)):
        raise OptionError(f"a shard's loader makes its own batches; drop {name}")
    return ShardLoader(
        PassThroughDataset(sum(epochs.counts)),
        batch_size=None,
        sampler=BatchSampler(epochs),
        collate_fn=collate_fn or as_tensors,
        **options,
    )


def named_columns(batch: Any) -> dict[Any, Any] | None:
    """Of a dict, an xarray dataset, a dataframe or an Arrow table."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if library_of(batch) == "pyarrow" and hasattr(batch, "column_names"):
        return {name: batch[name] for name in batch.column_names}
    is_frame = hasattr(batch, "iloc") and batch.ndim == 2
    return {name: batch[name] for name in batch.columns} if is_frame else None


def as_array(column: Any) -> Any:
    """Without its labels. Device arrays stay on the device."""
    if is_xarray(column):
        return column.data
    if library_of(column) == "cudf":
        return column.values
    if library_of(column) == "pyarrow":
        return numpy.asarray(column)
    return column.to_numpy() if hasattr(column, "to_numpy") else column


def as_tensors(batch: Any) -> Any:
    """Numbers become tensors, with rows first. Text, and rows of unlike lengths, become lists."""
    if isinstance(batch, tuple):
        return tuple(map(as_tensors, batch))
    if (columns := named_columns(batch)) is not None:
        return {name: as_tensors(column) for name, column in columns.items()}
    if isinstance(batch, list):
        return _collate(batch)
    array = as_array(batch)
    if not isinstance(array, numpy.ndarray):
        return torch.as_tensor(array) if hasattr(array, "__cuda_array_interface__") else array
    if array.dtype.kind not in "biufc":
        return _collate(list(array)) if array.dtype == object else list(array)
    # A copy: a view would be read-only, or take its whole partition to a loader's queue.
    return torch.from_numpy(numpy.array(array, array.dtype.newbyteorder("="), order="C"))


def _collate(rows: list[Any]) -> Any:
    """Not torch's `default_collate`, which turns lists of tokens into a list of positions."""
    if all(isinstance(row, Mapping) for row in rows):
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: _collate([row.get(name) for row in rows]) for name in names}
    if not all(map(_is_record, rows)):
        return _stacked(rows)
    if len(set(map(len, rows))) > 1:
        return rows
    fields = [_collate(list(field)) for field in zip(*rows, strict=True)]
    return rows[0]._make(fields) if hasattr(rows[0], "_make") else fields


def _is_record(row: Any) -> bool:
    """A tuple has fields. So has a list of unlike things, such as `[image, label]`."""
    if not isinstance(row, list):
        return isinstance(row, tuple)
    kinds = set(map(type, row)) - {type(None)}
    return len({"number" if issubclass(kind, _NUMBERS) else kind for kind in kinds}) > 1


def _stacked(rows: list[Any]) -> Any:
    """One tensor if they are numbers, nested to one shape. Otherwise the list."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if isinstance(rows[0], torch.Tensor) or hasattr(rows[0], "__cuda_array_interface__"):
            return torch.stack(list(map(torch.as_tensor, rows)))
        is_nested = isinstance(rows[0], (list, numpy.ndarray, *_NUMBERS))
        if is_nested and (array := numpy.array(_nested_lists(rows))).dtype.kind in "biufc":
            return as_tensors(array)
    return rows


def _nested_lists(value: Any) -> Any:
    """Arrow gives a list of lists as an array of objects, which NumPy does not look into."""
    is_list = isinstance(value, list) or (type(value) is numpy.ndarray and value.dtype == object)
    if is_list and len(value) and not isinstance(value[0], _NUMBERS):
        return list(map(_nested_lists, value))
    return value
