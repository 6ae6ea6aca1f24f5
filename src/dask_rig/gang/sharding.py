"""Which rows of the data each rank gets. No I/O."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from dask.typing import Key

from dask_rig.gang.placement import RankSlot
from dask_rig.planning.records import counted

SPLITS = ("rows", "ordered", "partitions")


class CollectionInfo(NamedTuple):
    """One collection of the data, as measured."""

    keys: Sequence[Key]
    #: Of each partition, or None if they have no length.
    rows: Sequence[int] | None
    can_cut: bool
    #: Differs between collections whose rows Dask shuffled apart. None if it did not shuffle them.
    order: str | None = None


class PartitionSlice(NamedTuple):
    """Rows `start` to `stop` of a partition of `length` rows. The last two may be unknown."""

    key: Key
    start: int
    stop: int | None
    length: int | None


class ShardPlan(NamedTuple):
    """What a rank has of one collection."""

    #: Its partitions, each as the pieces that make it up.
    partitions: Sequence[Sequence[PartitionSlice]]
    #: How many rows every rank has.
    rows: Sequence[int] | None
    #: Collections with the same number here are aligned, partition by partition.
    group: int
    #: As in `CollectionInfo`.
    order: str | None = None


class TooLittleDataError(Exception):
    """Some rank would get nothing."""


Span = tuple[int, int]


def plan_shards(
    sources: Sequence[CollectionInfo],
    split: str,
    slots: Sequence[RankSlot],
    holders: Mapping[Key, Collection[str]],
    nodes: Mapping[str, str],
) -> list[list[ShardPlan]]:
    """For each rank, a plan of each collection. Those of one length are assigned alike.

    `holders` has the workers that hold each key, and `nodes` each worker's launcher.
    """
    is_cut = split != "partitions" and all(source.can_cut for source in sources)
    # What is shared out evenly: rows, or else whole partitions.
    units = [s.rows if is_cut and s.rows else [1] * len(s.keys) for s in sources]
    groups = defaultdict(list)
    for number, source in enumerate(sources):
        shape = sum(units[number]), () if is_cut else tuple(source.rows or ())
        groups[shape].append(number)
    plans: list[dict[int, ShardPlan]] = [{} for _ in slots]
    for group, ((total, _), members) in enumerate(groups.items()):
        # The most finely divided one sets the partitions, so that none grows.
        leader = max(members, key=lambda number: len(units[number]))
        keys = sources[leader].keys
        if total < len(slots):
            amount = f"{counted(total, 'row')} in " * is_cut + f"{len(keys)} partitions"
            fix = "lower size" if is_cut else "split it further, or lower size"
            raise TooLittleDataError(f"data has {amount} for {len(slots)} ranks; {fix}")
        if split == "ordered":
            spans = _in_order(units[leader], len(slots))
        else:
            spans = _nearest_first(units[leader], slots, [holders[key] for key in keys], nodes)
        for number in members:
            edges = [0, *itertools.accumulate(units[number])]
            source = sources[number]
            assigned = [[list(_pieces(source, edges, span, is_cut)) for span in s] for s in spans]
            rows = source.rows and [_rows_in(partitions) for partitions in assigned]
            for own, partitions in zip(plans, assigned, strict=True):
                own[number] = ShardPlan(partitions, rows, group, source.order)
    return [[own[number] for number in range(len(sources))] for own in plans]


def _rows_in(partitions: Sequence[Sequence[PartitionSlice]]) -> int:
    return sum((piece.stop or 0) - piece.start for pieces in partitions for piece in pieces)


def _overlaps(edges: Sequence[int], span: Span) -> Iterator[tuple[int, int, int]]:
    """The number of each partition that has some of the span, and where that starts and stops."""
    for number in range(
        bisect.bisect_right(edges, span[0]) - 1, bisect.bisect_left(edges, span[1])
    ):
        if edges[number] < edges[number + 1]:
            yield number, max(span[0], edges[number]), min(span[1], edges[number + 1])


def _pieces(
    source: CollectionInfo, edges: Sequence[int], span: Span, is_cut: bool
) -> Iterator[PartitionSlice]:
    for number, start, stop in _overlaps(edges, span):
        key, length = source.keys[number], source.rows[number] if source.rows else None
        if is_cut:
            yield PartitionSlice(key, start - edges[number], stop - edges[number], length)
        else:
            yield PartitionSlice(key, 0, length, length)


def _in_order(units: Sequence[int], ranks: int) -> list[list[Span]]:
    edges = [0, *itertools.accumulate(units)]
    shares = itertools.pairwise(edges[-1] * rank // ranks for rank in range(ranks + 1))
    return [[(start, stop) for _, start, stop in _overlaps(edges, share)] for share in shares]


def _nearest_first(
    units: Sequence[int],
    slots: Sequence[RankSlot],
    holders: Sequence[Collection[str]],
    nodes: Mapping[str, str],
) -> list[list[Span]]:
    """Totals differ by one at most. A partition is cut only where it fills a rank."""
    each, spare = divmod(sum(units), len(slots))
    spans: list[list[Span]] = [[] for _ in slots]
    totals = [0] * len(slots)
    near: defaultdict[str, list[int]] = defaultdict(list)
    for rank, slot in enumerate(slots):
        for place in (*slot.workers, slot.node, "anywhere"):
            near[place].append(rank)
    left = list(zip(itertools.pairwise([0, *itertools.accumulate(units)]), holders, strict=True))
    for places_of in (
        lambda at: at,
        lambda at: [nodes.get(w, "") for w in at],
        lambda _: ["anywhere"],
    ):
        unassigned = []
        for (start, stop), at in left:
            ranks = [rank for place in places_of(at) for rank in near.get(place, ())]
            while start < stop and ranks:
                rank = min(ranks, key=totals.__getitem__)
                if (step := min(stop - start, each + bool(spare) - totals[rank])) <= 0:
                    break
                spans[rank].append((start, start + step))
                start, totals[rank] = start + step, totals[rank] + step
                spare -= totals[rank] > each
            if start < stop:
                unassigned.append(((start, stop), at))
        left = unassigned
    return [sorted(own) for own in spans]
