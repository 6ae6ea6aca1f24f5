"""Refusing to let a library split a dataset among the ranks when it is one rank's shard already.

Each rank would use a fraction of its rows. A dataset that every rank has whole is rightly split,
and a copy does not show where it came from. So the ranks compare a few rows, through the scheduler.
"""

import contextlib
import functools
import hashlib
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dask_rig.errors import GangError
from dask_rig.gang.messages import DatasetSplit


def split_again(library: str) -> str:
    return (
        f"a shard is already split among the ranks, and {library} would split its data again, so "
        "that many rows go unused; use shard.loader() as it is, give the shard itself to "
        "dask_rig.gang.huggingface.Trainer, or give Lightning use_distributed_sampler=False"
    )


class _Guard:
    def __init__(self) -> None:
        self.send: Callable[[DatasetSplit], None] = lambda _: None
        self._numbers = itertools.count()
        self._has_read = False
        #: The library that has split a stream. Its rows cannot be looked at without using them up.
        self._splits_a_stream: str | None = None

    def note_read(self) -> None:
        """The program uses the shard, other than through its loader."""
        self._has_read = True
        if self._splits_a_stream:
            raise GangError(split_again(self._splits_a_stream))

    def watch_torch(self) -> None:
        """Lightning splits by making a copy of the loader with a DistributedSampler."""
        from torch.utils.data import DataLoader, DistributedSampler

        usual = DataLoader.__init__

        @functools.wraps(usual)
        def checked(loader: Any, *args: Any, **kwargs: Any) -> None:
            usual(loader, *args, **kwargs)
            outer = loader.sampler, loader.batch_sampler
            samplers = *outer, *(getattr(each, "sampler", None) for each in outer)
            splits = any(isinstance(s, DistributedSampler) and s.num_replicas > 1 for s in samplers)
            if splits and not _is_our_own(loader.dataset):
                self._check("a DistributedSampler", loader.dataset)

        DataLoader.__init__ = checked

    def watch_accelerate(self) -> None:
        """Hugging Face's Trainer splits through it."""
        accelerator = sys.modules["accelerate"].Accelerator
        usual = accelerator.prepare_data_loader

        @functools.wraps(usual)
        def checked(own: Any, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
            if own.num_processes > 1:
                if _is_our_own(data_loader.dataset):
                    raise GangError(split_again("Accelerate"))
                self._check("Accelerate", data_loader.dataset)
            return usual(own, data_loader, *args, **kwargs)

        accelerator.prepare_data_loader = checked

    def _check(self, library: str, dataset: Any) -> None:
        number = next(self._numbers)
        if isinstance(dataset, sys.modules["torch"].utils.data.IterableDataset):
            self._splits_a_stream = library
            if self._has_read:
                self.note_read()
            return
        with contextlib.suppress(TypeError):
            len(dataset)  # One that reads the shard only on demand asks for its length now.
        if self._has_read:
            self.send(DatasetSplit(number, library, _fingerprint(dataset)))


guard = _Guard()


def _is_our_own(dataset: Any) -> bool:
    # Not when torch is imported, since that may be the loader's module importing it.
    from dask_rig.gang.loader import PassThroughDataset

    return isinstance(dataset, PassThroughDataset)


def _fingerprint(dataset: Any) -> str:
    seen = []
    with _same_randomness(), contextlib.suppress(Exception):  # Training will show what is wrong.
        seen.append(count := len(dataset))
        seen += [_contents(dataset[n]) for n in (0, count // 2, count - 1)]
    return hashlib.sha256(repr(seen).encode()).hexdigest()


def _contents(row: Any) -> Any:
    """Not its pickle, which for a tensor has the address and the whole storage."""
    if isinstance(row, Mapping):
        return sorted((str(name), _contents(value)) for name, value in row.items())
    if isinstance(row, list | tuple):
        return list(map(_contents, row))
    for method in ("tolist", "to_numpy", "tobytes"):
        if hasattr(row, method):
            return _contents(getattr(row, method)())
    return row if isinstance(row, str | bytes | int | float) else type(row).__name__


@contextlib.contextmanager
def _same_randomness() -> Iterator[None]:
    """So that augmentation gives every rank the same row, and training's own numbers are kept."""
    import numpy
    import torch

    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            for seed in (random.seed, numpy.random.seed, torch.default_generator.manual_seed):
                seed(0)
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
