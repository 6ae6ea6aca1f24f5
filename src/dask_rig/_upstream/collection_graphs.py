"""The tasks of a collection, as its optimiser leaves them."""

from collections.abc import Sequence
from typing import Any

from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from dask_rig._upstream.graphs import Graph, PartitionKeys, as_tasks


def task_graph(parts: list[Any]) -> tuple[Graph, Sequence[Any], dict[Any, Any]]:
    """The optimised tasks, the key of each partition, and the annotations that are left, by key.

    `parts` is one collection, or several arrays. Unless the tasks are a dict, each partition has
    its own, but for some that all of them share, and those are made only when they are looked up.
    """
    if hasattr(parts[0], "expr"):
        from dask_rig._upstream.frames import tasks_of

        expr = parts[0].optimize().expr  # This may merge the partitions of small files.
        keys = PartitionKeys(expr._name, expr.npartitions)
        tasks = tasks_of(expr)
        return as_tasks(expr.__dask_graph__(), keys) if tasks is None else tasks, keys, {}
    if hasattr(parts[0], "to_textfiles"):
        from dask_rig._upstream import bags

        if (tasks := bags.tasks_of(parts[0])) is not None:
            return tasks, PartitionKeys(parts[0].name, parts[0].npartitions), {}
    listed = list(flatten([each.__dask_keys__() for each in parts]))
    merged = HighLevelGraph.merge(*(each.__dask_graph__() for each in parts))
    graph = parts[0].__dask_optimize__(merged, listed)
    layers = (layer for layer in getattr(graph, "layers", {}).values() if layer.annotations)
    annotations = {key: layer.annotations for layer in layers for key in layer}
    return as_tasks(dict(graph), listed), listed, annotations
