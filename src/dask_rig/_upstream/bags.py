"""The tasks of a bag, optimised a partition at a time as they are looked up."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from dask._task_spec import convert_legacy_graph

from dask_rig._upstream.graphs import Graph, GraphNode, PartitionKeys, as_tasks


def tasks_of(bag: Any) -> Graph | None:
    """Tasks that are made on demand, if each partition is computed by itself."""
    graph, count = bag.__dask_graph__(), bag.npartitions
    own = {
        name: layer
        for name, layer in graph.layers.items()
        if len(layer) == count and (name, 0) in layer and (name, count - 1) in layer
    }
    shared = {}
    for name, layer in graph.layers.items():
        if layer.annotations:
            return None
        if name not in own:
            if len(layer) > 1 or not own.keys().isdisjoint(graph.dependencies[name]):
                return None
            shared.update(layer)
    return _TasksOnDemand(bag, own, as_tasks(shared)) if bag.name in own else None


class _TasksOnDemand(Mapping[Any, GraphNode]):
    def __init__(self, bag: Any, layers: dict[str, Any], shared: dict[Any, GraphNode]) -> None:
        self._bag, self._layers, self._shared = bag, layers, shared
        self._of_partition = functools.lru_cache(2)(self._optimised)

    def _optimised(self, number: int) -> Graph:
        own = {(name, number): layer[name, number] for name, layer in self._layers.items()}
        tasks = convert_legacy_graph(own, _AllKeys(self._layers, self._shared))
        return {**tasks, **self._bag.__dask_optimize__(tasks, [(self._bag.name, number)])}

    def __getitem__(self, key: Any) -> GraphNode:
        if key in self._shared:
            return self._shared[key]
        if not (isinstance(key, tuple) and key[-1] in range(self._bag.npartitions)):
            raise KeyError(key)
        return self._of_partition(key[-1])[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self._shared
        for name in self._layers:
            yield from PartitionKeys(name, self._bag.npartitions)

    def __len__(self) -> int:
        return len(self._shared) + sum(map(len, self._layers.values()))


class _AllKeys:
    def __init__(self, layers: dict[str, Any], shared: Graph) -> None:
        self._layers, self._shared = layers, shared

    def __contains__(self, key: Any) -> bool:
        layer = self._layers.get(key[0], ()) if isinstance(key, tuple) and key else ()
        return key in layer or key in self._shared
