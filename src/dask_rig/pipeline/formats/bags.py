"""A bag: a batch is a list."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dask.bag import Bag
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_rig._upstream.graphs import Task, TaskRef
from dask_rig.errors import RigError
from dask_rig.pipeline.contract import BatchFormat
from dask_rig.pipeline.copying import as_numpy, host_copy
from dask_rig.pipeline.formats import foreign
from dask_rig.pipeline.layer import StepLayer
from dask_rig.pipeline.request import StepRequest
from dask_rig.rows import concat_rows


def map_over(data: Any, request: StepRequest, meta: Any) -> Bag:
    layer = StepLayer(request, BagFormat())
    name = layer.name_over([data])
    shared = layer.shared_tasks(name, data.npartitions)
    graph = HighLevelGraph.from_collections(name, _Calls(layer, name, data), [data])
    factory = f"factory-of-{name}"
    graph = HighLevelGraph(
        {factory: MaterializedLayer(shared), **graph.layers},
        {**graph.dependencies, factory: set(), name: {factory, *graph.dependencies[name]}},
    )
    return Bag(graph, name, data.npartitions)


class _Calls(Mapping[Any, Any]):
    """A task for each partition, made when it is looked up."""

    def __init__(self, layer: StepLayer, name: str, data: Bag) -> None:
        self._layer, self._name, self._source = layer, name, data.name
        self._numbers = range(data.npartitions)

    def __getitem__(self, key: Any) -> Any:
        if not (isinstance(key, tuple) and key[0] == self._name and key[1] in self._numbers):
            raise KeyError(key)
        partition = Task(None, _as_list, TaskRef((self._source, key[1])))
        return self._layer.partition_tasks(self._name, key[1], partition)[key]

    def __iter__(self) -> Iterator[Any]:
        return ((self._name, number) for number in self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)


def _as_list(partition: Iterable[Any]) -> list[Any]:
    """Not `list` itself, which the optimiser of bags removes."""
    return list(partition)


def _as_items(result: Any) -> Any:
    if foreign.is_arrow_table(result):
        return result.to_pylist()
    if foreign.is_model_output(result):
        fields = foreign.fields_of(result)
        rows = zip(*map(as_numpy, fields.values()), strict=True)
        return [dict(zip(fields, row, strict=True)) for row in rows]
    return as_numpy(result)


class BagFormat(BatchFormat):
    #: Of the last array that the step returned. A bag has no `meta` to compare one with.
    _shape: tuple[int, ...] = ()

    def assemble(self, parts: list[Any], rows: Any) -> Any:
        """A list is a part, as is an array or a table. Anything else is one item."""
        items: list[Any] = []
        for part in map(_as_items, parts):
            is_many = isinstance(part, list) or getattr(part, "ndim", 0) > 0
            items += list(part) if is_many else [part]
        return items

    def conform(self, result: Any, rows: Any) -> list[Any]:
        result = _as_items(result)
        # Iterating over these would quietly give letters, keys or column names.
        is_one_thing = isinstance(result, str | bytes | Mapping) or hasattr(result, "columns")
        shape = getattr(result, "shape", None)
        if is_one_thing or not isinstance(result, Iterable) or shape == ():
            raise RigError(
                f"the step returned a {type(result).__name__}; for a bag, return a list of items"
            )
        if shape and shape[0]:
            self._check_axes(shape)
        if isinstance(result, Iterator):
            return [host_copy(item) for item in result]
        items: list[Any] = host_copy(list(result))
        return items

    def _check_axes(self, shape: tuple[int, ...]) -> None:
        """`squeeze()` on a batch of one row would turn that row's numbers into items."""
        before, self._shape = self._shape, shape
        if before and len(before) != len(shape):
            raise RigError(
                f"the step returned shape {before} for one batch and {shape} for another; keep "
                "the first axis for the rows, also in a batch of one, or return a list"
            )

    def concat(self, results: list[Any], rows: Any) -> Any:
        return concat_rows(results) if results else []
