"""A step's tasks: one factory, and one task for each partition."""

from collections.abc import Callable
from typing import Any

import cloudpickle
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from dask_rig._upstream.graphs import Task, TaskRef, UnfusedTask
from dask_rig.pipeline.batching import run_partition
from dask_rig.pipeline.contract import BatchFormat
from dask_rig.pipeline.factory import StepFactory
from dask_rig.pipeline.placement import SCHEDULING, StepPlacement
from dask_rig.pipeline.request import StepRequest


class StepLayer:
    def __init__(
        self,
        request: StepRequest,
        batches: BatchFormat,
        has_device_data: bool = False,
        around: tuple[Callable[[Any], Any], Callable[[Any, Any], Any]] | None = None,
    ) -> None:
        """`around` makes the step's input from a partition, and the output from the step's result
        and that partition. Those are tasks of their own, so they run on CPU workers."""
        self.name, self._request = request.name, request
        self._format, self._is_sample = cloudpickle.dumps(batches), batches.is_sample
        self._keeps_rows = batches.keeps_rows
        self._has_device_data, self._around = has_device_data, around
        # A dataframe reaches the scheduler as this layer, and its tasks are made there.
        self._requirement = SCHEDULING

    def __dask_tokenize__(self) -> Any:
        request = self._request
        settings = request.resources, request.workers, request.spans_partitions
        return request.identity, settings, self._format, cloudpickle.dumps(self._around)

    def shared_tasks(self, name: str, partitions: int) -> dict[Any, Any]:
        factory, request = _factory_of(name), self._request
        placement = StepPlacement(
            name=self.name,
            identity=request.identity,
            use=factory,
            partitions=partitions,
            resources=request.resources,
            has_device_data=self._has_device_data,
            max_bad_rows=request.max_bad_rows,
            timeout=request.timeout,
            batch_size=request.batch_size,
            spans_partitions=request.spans_partitions and not self._is_sample,
            workers=request.workers,
            concurrency=request.concurrency,
            is_sample=self._is_sample,
            keeps_rows=self._keeps_rows,
        )
        graph = {} if request.lazy is None else dict(request.lazy.dask)
        computed: Any = {} if request.lazy is None else TaskRef(request.lazy.key)
        arguments = placement, request.pickled, self._format, computed
        return {**graph, factory: UnfusedTask(factory, StepFactory, *arguments)}

    def partition_tasks(self, name: str, number: int, partition: Any) -> dict[Any, Any]:
        """With the task `(name, number)`."""
        factory, key = TaskRef(_factory_of(name)), (name, number)
        if self._around is None:
            return {key: UnfusedTask(key, run_partition, factory, number, partition)}
        given, call = (f"input-{name}", number), (f"{name}-call", number)
        return {
            given: Task(given, self._around[0], partition),
            call: UnfusedTask(call, run_partition, factory, number, TaskRef(given)),
            key: Task(key, self._around[1], TaskRef(call), partition),
        }

    def name_over(self, collections: list[Any], *more: Any) -> str:
        """`more` is what else the step's inputs depend on."""
        return f"{self.name}-{tokenize(self, collections, *more)}"

    def over(self, collections: list[Any], inputs: list[Any], *more: Any) -> tuple[str, Any]:
        """Its name, and its graph with theirs."""
        name = self.name_over(collections, *more)
        tasks = self.shared_tasks(name, len(inputs))
        for number, partition in enumerate(inputs):
            tasks.update(self.partition_tasks(name, number, partition))
        return name, HighLevelGraph.from_collections(name, tasks, collections)


def _factory_of(name: str) -> str:
    return f"step-factory-{name.rpartition('-')[2]}"


def placement_in(node: object) -> StepPlacement | None:
    """If this task of a graph makes a step's factory."""
    if not (isinstance(node, Task) and node.func is StepFactory):
        return None
    placement: StepPlacement = node.args[0]
    return placement


def call_in(node: object) -> tuple[Any, int, Any] | None:
    """If this task runs a step on one partition: its factory's key, the number, and the input."""
    if not (isinstance(node, Task) and node.func is run_partition):
        return None
    factory, number, partition = node.args
    return getattr(factory, "target", factory.key), number, partition
