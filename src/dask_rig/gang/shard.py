"""A rank's part of the data."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dask_rig.errors import GangError, OptionError, RigWarning
from dask_rig.gang import double_split, fetching
from dask_rig.gang.epochs import Epochs
from dask_rig.gang.sharding import ShardPlan
from dask_rig.options import values
from dask_rig.rows import concat_rows, slice_rows


class Shard(Sequence[Any]):
    """A sequence of partitions. Each is fetched when asked for, and not kept.

    If `data` was a tuple or a dict of collections, so is each partition and each batch.
    """

    def __init__(
        self, layout: Any, plans: Sequence[ShardPlan], rank: int, scheduler: fetching.Contact
    ) -> None:
        self._layout, self._plans, self._rank, self._scheduler = layout, plans, rank, scheduler

    @property
    def parts(self) -> Any:
        """For a tuple or dict of collections, a tuple or dict with a shard of each."""
        if isinstance(self._layout, int):
            raise GangError("this shard has one collection; give data a tuple or a dict of them")
        return _mapped(
            self._layout, lambda part: Shard(part, self._plans, self._rank, self._scheduler)
        )

    def __len__(self) -> int:
        double_split.guard.note_read()  # Indexing, iteration and `concat` all come through here.
        return len(self._aligned()[0].partitions)

    def __bool__(self) -> bool:
        return True  # No rank's is empty, and one with unaligned parts has no length.

    def __getitem__(self, index: Any) -> Any:
        """A partition by its number, or a dict's member as a shard of its own."""
        if isinstance(index, str):
            return self.parts[index]
        if isinstance(index, slice):
            return list(self._read(range(len(self))[index], ahead=1))
        return next(self._read([range(len(self))[index]], ahead=0))

    def __iter__(self) -> Iterator[Any]:
        return self._read(range(len(self)), ahead=0)

    @property
    def rows(self) -> int:
        return self._row_counts()[self._rank]

    @property
    def even_rows(self) -> int:
        """The rows of the smallest shard: what every rank can supply."""
        return min(self._row_counts())

    @property
    def left_out(self) -> int:
        """How many rows, over all the ranks, lie beyond `even_rows`."""
        return sum(count - self.even_rows for count in self._row_counts())

    def concat(self, even: bool = False) -> Any:
        """All of it as one value. With `even`, cut to the same length on every rank."""
        whole = concat_rows(self[:])
        if not even:
            return whole
        self._warn_unless_all(self.even_rows)
        return slice_rows(whole, 0, self.even_rows)

    def batches(
        self,
        size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        epoch: int = 0,
        mix: int = 4,
        prefetch: int | None = None,
        even: bool = True,
        drop_last: bool = False,
    ) -> Iterator[Any]:
        """Batches of `size` rows; the last may be short, unless `drop_last`.

        With `even`, every rank has as many, so that DDP cannot hang. `shuffle` orders the
        partitions by `seed` and `epoch`, and mixes the rows of `mix` of them at a time.
        `prefetch` more are fetched meanwhile: by default as many as are in use.
        """
        double_split.guard.note_read()
        epochs = self._epochs(size, shuffle, seed, mix, prefetch, even, drop_last)
        return epochs.batches(_whole("epoch", epoch, 0))

    def loader(
        self,
        size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        mix: int = 4,
        prefetch: int | None = None,
        even: bool = True,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> Any:
        """`batches` as a torch DataLoader, which has a length and moves on an epoch each pass.

        `collate_fn` gets each batch, in the loader's workers if it has any; the default makes
        tensors of it. Other options, such as `num_workers`, are DataLoader's.
        """
        from dask_rig.gang.loader import batch_loader

        epochs = self._epochs(size, shuffle, seed, mix, prefetch, even, drop_last)
        return batch_loader(epochs, collate_fn, options)

    def _epochs(
        self,
        size: int,
        shuffle: bool,
        seed: int,
        mix: int,
        prefetch: int | None,
        even: bool,
        drop_last: bool,
    ) -> Epochs:
        size, mix, seed = _whole("size", size, 1), _whole("mix", mix, 1), _whole("seed", seed, 0)
        window = mix if shuffle else 1
        ahead = window if prefetch is None else _whole("prefetch", prefetch, 0)
        counts = [self.even_rows if even else count for count in self._row_counts()]
        counts = [count - count % size * bool(drop_last) for count in counts]
        if even:
            self._warn_unless_all(counts[self._rank], stacklevel=4)
        return Epochs(
            read=lambda numbers: self._read(numbers, ahead),
            lengths=[
                sum((piece.stop or 0) - piece.start for piece in pieces)
                for pieces in self._aligned()[0].partitions
            ],
            rank=self._rank,
            counts=counts,
            size=size,
            seed=seed if shuffle else None,
            window=window,
        )

    def _warn_unless_all(self, each: int, stacklevel: int = 3) -> None:
        counts = self._row_counts()
        if self._rank or not (lost := sum(counts) - each * len(counts)):
            return
        why = "so that every rank takes the same steps"
        if max(counts) - min(counts) > 1:
            why += "; these partitions were assigned whole, so give them equal lengths"
        message = f"leaving out {lost:,} of {sum(counts):,} rows, {why}"
        warnings.warn(message, RigWarning, stacklevel=stacklevel)

    def _aligned(self) -> list[ShardPlan]:
        plans = [self._plans[number] for number in _numbers_in(self._layout)]
        if len({plan.group for plan in plans}) > 1:
            totals = _filled(self._layout, (plan.rows and sum(plan.rows) for plan in plans))
            raise GangError(
                f"these collections do not line up, with rows {totals}; if they are separate "
                "sets, take each from shard.parts, and otherwise give them the same rows"
            )
        if len({plan.order for plan in plans} - {None}) > 1:
            raise GangError(
                "these collections do not line up, since Dask shuffled, sorted or joined the rows "
                "of each separately; persist the dataframe before you take arrays from it, or give "
                "data its columns as dataframes"
            )
        return plans

    def _row_counts(self) -> Sequence[int]:
        if (counts := self._aligned()[0].rows) is None:
            raise GangError("these partitions have no length; iterate over the shard instead")
        return counts

    def _read(self, numbers: Iterable[int], ahead: int) -> Iterator[Any]:
        partitions = fetching.read(self._scheduler, self._aligned(), numbers, ahead)
        return (_filled(self._layout, iter(columns)) for columns in partitions)


def _whole(name: str, value: Any, lowest: int) -> int:
    if value is None:
        raise OptionError(f"bad {name} None: expected a whole number")
    number: int = values.checked(name, values.whole_number(lowest, 2**64), value)
    return number


def _mapped(layout: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(layout, Mapping):
        return {name: change(part) for name, part in layout.items()}
    return tuple(map(change, layout))


def _numbers_in(layout: Any) -> list[int]:
    if isinstance(layout, int):
        return [layout]
    parts = layout.values() if isinstance(layout, Mapping) else layout
    return [number for part in parts for number in _numbers_in(part)]


def _filled(layout: Any, columns: Iterator[Any]) -> Any:
    if isinstance(layout, int):
        return next(columns)
    return _mapped(layout, lambda part: _filled(part, columns))
