"""The private names of Dask's task graphs that steps and writes rely on."""

import uuid
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from dask._expr import HLGExpr, LLGExpr
from dask._task_spec import Alias as Alias
from dask._task_spec import DataNode as DataNode
from dask._task_spec import GraphNode as GraphNode
from dask._task_spec import List as List
from dask._task_spec import Task as Task
from dask._task_spec import TaskRef as TaskRef
from dask._task_spec import convert_legacy_graph
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

Graph = Mapping[Any, GraphNode]


class UnfusedTask(Task):
    """One that the optimisers of arrays, bags and delayed values keep apart from the rest."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


class PartitionKeys(Sequence[Any]):
    def __init__(self, name: str, count: int) -> None:
        self._name, self._numbers = name, range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, number: Any) -> Any:
        return self._name, self._numbers[number]


def meta_of(collection: Any) -> Any:
    """The empty frame or array that stands for its partitions."""
    return collection._meta


def as_tasks(graph: Mapping[Any, Any], more_keys: Iterable[Any] = ()) -> dict[Any, GraphNode]:
    """With tuples and plain values turned into nodes."""
    tasks: dict[Any, GraphNode] = convert_legacy_graph(graph, {*graph, *more_keys})
    return tasks


def needed(tasks: Graph, keys: Iterable[Any], known: Container[Any] = ()) -> dict[Any, GraphNode]:
    """The tasks that it takes to compute these, when the values of `known` are there already."""
    found: dict[Any, GraphNode] = {}
    stack = list(keys)
    while stack:
        key = stack.pop()
        if key not in found and key not in known and (task := tasks.get(key)) is not None:
            found[key] = task
            stack += task.dependencies
    return found


def annotated(tasks: dict[Any, GraphNode], annotations: Mapping[Any, Any]) -> Any:
    """A graph that a scheduler's `get` takes."""
    if not annotations:
        return tasks
    groups: dict[int, tuple[Any, dict[Any, Any]]] = {}
    for key, task in tasks.items():
        own = annotations.get(key)
        groups.setdefault(id(own), (own, {}))[1][key] = task
    layers = {str(n): MaterializedLayer(part, own) for n, (own, part) in groups.items()}
    return HighLevelGraph(layers, {name: set() for name in layers})


def as_expression(graph: Any) -> Any:
    """For a client's `get`, which would otherwise hash the whole graph to give it a name."""
    kind = HLGExpr if isinstance(graph, HighLevelGraph) else LLGExpr
    return kind(graph, _determ_token=uuid.uuid4().hex)


def fused_parts(task: Task) -> tuple[dict[Any, GraphNode], Any, dict[Any, Any]] | None:
    """Of a task that was fused: its inner tasks, the key of the last, and its inputs by key."""
    if not task.has_subgraph():
        return None
    inner, last, keys, *inputs = task.args
    return inner, last, dict(zip(keys, inputs, strict=True))


def is_shuffle_barrier(node: object) -> bool:
    from distributed.shuffle._core import P2PBarrierTask

    return isinstance(node, P2PBarrierTask)
