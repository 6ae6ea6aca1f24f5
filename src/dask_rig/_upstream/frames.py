"""A dataframe expression that the optimiser does not fuse. Importing this needs pandas."""

# mypy: disable-error-code="no-untyped-call"

from typing import Any, ClassVar, Protocol

from dask._collections import new_collection
from dask.dataframe.dask_expr._expr import Blockwise, Expr

from dask_rig._upstream.graphs import TaskRef


class Layer(Protocol):
    @property
    def name(self) -> str: ...

    def tasks(self, name: str, inputs: list[Any]) -> dict[Any, Any]:
        """With a task `(name, i)` for each input."""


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
        inputs = [TaskRef(key) for key in self.frame.__dask_keys__()]
        return self.operand("layer").tasks(self._name, inputs)
