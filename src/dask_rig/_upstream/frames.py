"""Dataframe expressions: one that is never fused, and the tasks of any. This needs pandas."""

# mypy: disable-error-code="no-untyped-call"

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Protocol

from dask._collections import new_collection
from dask.dataframe.dask_expr._expr import Blockwise, Expr

from dask_rig._upstream.graphs import Graph, GraphNode, PartitionKeys, TaskRef, as_tasks


class Layer(Protocol):
    @property
    def name(self) -> str: ...

    def shared_tasks(self, name: str, partitions: int) -> dict[Any, Any]: ...

    def partition_tasks(self, name: str, number: int, partition: Any) -> dict[Any, Any]:
        """With a task `(name, number)`. The others' keys differ only in their names."""


def map_unfused(frame: Any, layer: Layer, meta: Any) -> Any:
    """Like `map_partitions`, with the layer's own tasks."""
    return new_collection(MapUnfused(frame.expr, layer, meta))


class MapUnfused(Blockwise):
    """Blockwise until it is lowered, so that it lines up with its input, as in `assign`."""

    _parameters: ClassVar[list[str]] = ["frame", "layer", "meta"]  # type: ignore[misc]

    @property
    def _meta(self) -> Any:
        return self.operand("meta")

    def _lower(self) -> Expr:
        return Unfused(*self.operands)


class Unfused(Expr):
    _parameters: ClassVar[list[str]] = ["frame", "layer", "meta"]  # type: ignore[misc]

    @property
    def _meta(self) -> Any:
        return self.operand("meta")

    @property
    def _name(self) -> str:
        return f"{self.operand('layer').name}-{self.deterministic_token}"

    def _divisions(self) -> Any:
        return self.frame.divisions

    def _layer(self) -> Any:
        tasks = self.shared_tasks()
        for number in range(self.npartitions):
            tasks.update(self.partition_tasks(number))
        return tasks

    def shared_tasks(self) -> Any:
        return self.operand("layer").shared_tasks(self._name, self.npartitions)

    def partition_tasks(self, number: int) -> Any:
        partition = TaskRef((self.frame._name, number))
        return self.operand("layer").partition_tasks(self._name, number, partition)


def tasks_of(root: Any) -> Graph | None:
    """Tasks that are made on demand, if each partition of `root` is computed by itself."""
    exprs = list(root.walk())
    for expr in exprs:
        is_plain = isinstance(expr, Blockwise) and type(expr)._layer is Expr._layer
        if not (is_plain or isinstance(expr, Unfused)):
            return None
        if expr.npartitions not in (1, root.npartitions):
            return None
    return _TasksOnDemand(exprs)


class _TasksOnDemand(Mapping[Any, GraphNode]):
    def __init__(self, exprs: list[Any]) -> None:
        self._shared: dict[Any, GraphNode] = {}
        self._exprs = {expr._name: expr for expr in exprs}
        for expr in exprs:
            if isinstance(expr, Unfused):
                self._shared.update(as_tasks(expr.shared_tasks()))
                self._exprs.update({name: expr for name, _ in expr.partition_tasks(0)})

    def __getitem__(self, key: Any) -> GraphNode:
        if key in self._shared:
            return self._shared[key]
        if not (isinstance(key, tuple) and key[0] in self._exprs):
            raise KeyError(key)
        expr, number = self._exprs[key[0]], key[1]
        task: GraphNode
        if isinstance(expr, Unfused):
            task = expr.partition_tasks(number)[key]
        elif not isinstance(task := expr._task(key, number), GraphNode):
            inputs = ((name, at) for name in self._exprs for at in (0, number) if name != key[0])
            task = as_tasks({key: task}, inputs)[key]
        return task

    def __iter__(self) -> Iterator[Any]:
        yield from self._shared
        for name, expr in self._exprs.items():
            yield from PartitionKeys(name, expr.npartitions)

    def __len__(self) -> int:
        return len(self._shared) + sum(expr.npartitions for expr in self._exprs.values())
