"""The client's `data=`, as lists of futures whose values are runs of rows."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from distributed import Client, Future, futures_of

from dask_rig import rows
from dask_rig._upstream import row_order
from dask_rig.errors import OptionError
from dask_rig.gang.sharding import CollectionInfo

_ONLY_VARIABLE = "dask-rig-values"


class Data(NamedTuple):
    #: The tuples and dicts that were given, with each collection's number in its place.
    layout: Any
    #: Each collection's partitions. They stay on the workers for as long as this is held.
    futures: list[list[Any]]
    #: For each collection, as in `CollectionInfo`.
    orders: list[str | None]


def start_computing(client: Client, data: Any, ranks: int | None) -> Data:
    collections: list[Any] = []

    def layout_of(part: Any) -> Any:
        if isinstance(part, tuple) and part and not _is_futures(part):
            return tuple(map(layout_of, part))
        if isinstance(part, Mapping) and part and not rows.is_xarray(part):
            return {name: layout_of(member) for name, member in part.items()}
        is_ready = _is_futures(part) or rows.is_xarray(part)
        collections.append(part if is_ready else _split_by_rows(part, ranks))
        return len(collections) - 1

    layout = layout_of(data)
    orders = [None if _is_futures(each) else row_order.order_token(each) for each in collections]
    futures = {n: list(each) for n, each in enumerate(collections) if _is_futures(each)}
    for number, collection in enumerate(collections):
        if rows.is_xarray(collection):
            futures[number] = _xarray_partitions(client, collection, ranks)
    lazy = {n: each for n, each in enumerate(collections) if n not in futures}
    frames = {n: each for n, each in lazy.items() if hasattr(each, "expr")}
    others = {n: each for n, each in lazy.items() if n not in frames}
    if frames:
        aligned = row_order.share_reorderings(list(frames.values()), client.persist)
        frames = dict(zip(frames, aligned, strict=True))
    # Together, so that what they share is computed once. Dask cannot mix these two kinds.
    for kind in (frames, others):
        futures.update(zip(kind, _persist(client, list(kind.values()), ranks), strict=True))
    return Data(layout, [futures[number] for number in range(len(collections))], orders)


async def measure(client: Client, data: Data) -> list[CollectionInfo]:
    """Once the partitions are computed. Raises what any of them raised."""
    sources = []
    for futures, order in zip(data.futures, data.orders, strict=True):
        counts, can_cut = zip(*await client.gather(client.map(_measure, futures)), strict=True)
        keys = [future.key for future in futures]
        sources.append(
            CollectionInfo(keys, None if None in counts else counts, all(can_cut), order)
        )
    return sources


def _measure(partition: Any) -> tuple[int | None, bool]:
    try:
        return rows.count_rows(partition), rows.can_slice(partition)
    except TypeError:
        return None, False


def _is_futures(part: Any) -> bool:
    return isinstance(part, list | tuple) and {isinstance(f, Future) for f in part} == {True}


def _split_by_rows(collection: Any, ranks: int | None) -> Any:
    """An array gets whole rows in each block, and a block for each rank at least."""
    if getattr(collection, "ndim", None) == 0:
        raise OptionError("a scalar has no rows to split; compute it, and pass it as an argument")
    if hasattr(collection, "rechunk"):
        chunks: dict[int, Any] = dict.fromkeys(range(1, collection.ndim), -1)
        if ranks and collection.numblocks[0] < ranks <= collection.shape[0]:
            chunks[0] = collection.shape[0] // ranks
        return collection.rechunk(chunks)
    if hasattr(collection, "repartition"):
        return collection
    raise OptionError(
        "data must be a Dask array, dataframe or bag, an xarray object, a list of futures, or a "
        f"tuple or dict of those, not {type(collection).__name__}; pass small values as arguments "
        "instead"
    )


def _persist(
    client: Client, collections: Sequence[Any], ranks: int | None = None
) -> list[list[Any]]:
    """A dataframe or bag gets a partition for each rank, or all would fetch the same large one."""

    def fine_enough(each: Any) -> Any:
        # Not before it is persisted: asking a sorted dataframe for this can deadlock Python 3.11.
        is_coarse = ranks and hasattr(each, "repartition") and each.npartitions < ranks
        return client.persist(each.repartition(npartitions=ranks)) if is_coarse else each

    persisted = map(fine_enough, client.persist(list(collections)) if collections else ())
    return [sorted(futures_of(each), key=lambda future: future.key[1:]) for each in persisted]


def _xarray_partitions(client: Client, labelled: Any, ranks: int | None) -> list[Any]:
    """Each is an xarray object in memory, with its coordinates."""
    if (dimension := rows.row_dimension(labelled)) is None:
        raise OptionError("this xarray object has no dimension to split; pass it as an argument")
    is_dataset = isinstance(labelled, Mapping)
    dataset = labelled if is_dataset else labelled.to_dataset(name=_ONLY_VARIABLE)
    dataset = dataset.chunk({name: -1 for name in dataset.dims if name != dimension}).unify_chunks()
    if ranks and len(dataset.chunksizes[dimension]) < ranks <= dataset.sizes[dimension]:
        dataset = dataset.chunk({dimension: dataset.sizes[dimension] // ranks})
    lazy = {name: dataset[name].variable for name in [*dataset.data_vars, *dataset.coords]}
    lazy = {name: variable for name, variable in lazy.items() if variable.chunks}
    blocks = _persist(client, [variable.data for variable in lazy.values()])
    described = {name: (v.dims, v.attrs, name in dataset.coords) for name, v in lazy.items()}
    rest, partitions = dataset.drop_vars(lazy), []
    edges = itertools.accumulate(dataset.chunksizes[dimension], initial=0)
    for number, span in enumerate(itertools.pairwise(edges)):
        labels = rest.isel({dimension: slice(*span)}, missing_dims="ignore")
        name = None if is_dataset else labelled.name
        assemble = functools.partial(_assemble, labels, described, name)
        # A variable without rows has one block, which goes with every partition.
        arrays = [own[number if len(own) > 1 else 0] for own in blocks]
        partitions.append(client.submit(assemble, *arrays, pure=False))
    return partitions


def _assemble(dataset: Any, described: Mapping[Any, Any], own_name: Any, *arrays: Any) -> Any:
    for (name, (dims, attrs, is_coordinate)), array in zip(described.items(), arrays, strict=True):
        assign = dataset.assign_coords if is_coordinate else dataset.assign
        dataset = assign({name: (dims, array, attrs)})
    return dataset[_ONLY_VARIABLE].rename(own_name) if _ONLY_VARIABLE in dataset else dataset
