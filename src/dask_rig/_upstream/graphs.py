"""The private names of Dask's task graphs that steps and writes rely on."""

from typing import Any

from dask._task_spec import Alias as Alias
from dask._task_spec import DataNode as DataNode
from dask._task_spec import GraphNode as GraphNode
from dask._task_spec import Task as Task
from dask._task_spec import TaskRef as TaskRef
from dask._task_spec import convert_legacy_graph
from dask._task_spec import cull as cull
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph


class UnfusedTask(Task):
    """One that the optimisers of arrays, bags and delayed values keep apart from the rest."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


def meta_of(collection: Any) -> Any:
    """The empty frame or array that stands for its partitions."""
    return collection._meta


def task_graph(parts: list[Any]) -> tuple[dict[Any, GraphNode], list[Any], dict[Any, Any]]:
    """The optimised tasks, the key of each partition, and the annotations that are left, by key.

    `parts` is one collection, or several arrays.
    """
    if hasattr(parts[0], "expr"):
        collection = parts[0].optimize()  # This may merge the partitions of small files.
        keys, graph = collection.__dask_keys__(), collection.expr.__dask_graph__()
    else:
        keys = list(flatten([each.__dask_keys__() for each in parts]))
        merged = HighLevelGraph.merge(*(each.__dask_graph__() for each in parts))
        graph = parts[0].__dask_optimize__(merged, keys)
    annotated = (layer for layer in getattr(graph, "layers", {}).values() if layer.annotations)
    annotations = {key: layer.annotations for layer in annotated for key in layer}
    tasks = dict(graph)
    return convert_legacy_graph(tasks, {*tasks, *keys}), keys, annotations


def fused_parts(task: Task) -> tuple[dict[Any, GraphNode], Any, dict[Any, Any]] | None:
    """Of a task that was fused: its inner tasks, the key of the last, and its inputs by key."""
    if not task.has_subgraph():
        return None
    inner, last, keys, *inputs = task.args
    return inner, last, dict(zip(keys, inputs, strict=True))


def is_shuffle_barrier(node: object) -> bool:
    from distributed.shuffle._core import P2PBarrierTask

    return isinstance(node, P2PBarrierTask)
