"""A step's tasks: one factory, and one task for each partition."""

from dataclasses import dataclass
from typing import Any

import cloudpickle
import dask
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.utils import funcname
from distributed import Future

from dask_rig._upstream.graphs import Task, TaskRef, UnfusedTask
from dask_rig.errors import OptionError
from dask_rig.pipeline.batching import run_partition
from dask_rig.pipeline.contract import BatchFormat
from dask_rig.pipeline.factory import StepFactory
from dask_rig.pipeline.placement import SCHEDULING, StepPlacement


@dataclass(frozen=True)
class StepRequest:
    """The checked arguments of `map_batches`."""

    step: Any
    batch_size: int | None
    resources: dict[str, float] | None
    #: The step's `init_args` by position, and its `init_kwargs` by name.
    arguments: dict[int | str, Any]
    max_bad_rows: float
    timeout: float | None
    fill_value: Any


class StepLayer:
    def __init__(
        self, request: StepRequest, batches: BatchFormat, has_device_data: bool = False
    ) -> None:
        self.name = funcname(request.step)
        lazy = {at: value for at, value in request.arguments.items() if _is_lazy(value)}
        plain = {at: value for at, value in request.arguments.items() if at not in lazy}
        try:
            pickled = cloudpickle.dumps((request.step, plain))
        except Exception as error:
            raise OptionError(
                f"the step {self.name} or its arguments cannot be sent to workers ({error}); "
                "give a class, and make such things in its __init__"
            ) from error
        self._lazy = dask.delayed(dict, pure=True)(list(lazy.items())) if lazy else None  # type: ignore[attr-defined]
        self._fields = pickled, cloudpickle.dumps(batches), request.batch_size
        # A dataframe reaches the scheduler as this layer, and its tasks are made there.
        self._requirement = SCHEDULING
        self._request, self._has_device_data = request, has_device_data
        self._identity = tokenize(self._fields, self._lazy, request.max_bad_rows, request.timeout)

    def __dask_tokenize__(self) -> Any:
        return self._identity, self._request.resources

    def tasks(self, name: str, inputs: list[Any]) -> dict[Any, Any]:
        factory, request = f"step-factory-{tokenize(name)}", self._request
        placement = StepPlacement(
            name=self.name,
            identity=self._identity,
            use=factory,
            partitions=len(inputs),
            resources=request.resources,
            has_device_data=self._has_device_data,
            max_bad_rows=request.max_bad_rows,
            timeout=request.timeout,
        )
        graph = {} if self._lazy is None else dict(self._lazy.dask)
        computed: Any = {} if self._lazy is None else TaskRef(self._lazy.key)
        graph[factory] = UnfusedTask(factory, StepFactory, placement, *self._fields, computed)
        for number, partition in enumerate(inputs):
            key = name, number
            graph[key] = UnfusedTask(key, run_partition, TaskRef(factory), number, partition)
        return graph

    def over(self, collections: list[Any], inputs: list[Any], *more: Any) -> tuple[str, Any]:
        """Its name, and its graph with theirs. `more` is what else the inputs depend on."""
        name = f"{self.name}-{tokenize(self, collections, *more)}"
        return name, HighLevelGraph.from_collections(name, self.tasks(name, inputs), collections)


def placement_in(node: object) -> StepPlacement | None:
    """If this task of a graph makes a step's factory."""
    if not (isinstance(node, Task) and node.func is StepFactory):
        return None
    placement: StepPlacement = node.args[0]
    return placement


def _is_lazy(value: Any) -> bool:
    return isinstance(value, Future) or dask.is_dask_collection(value)  # type: ignore[attr-defined]
