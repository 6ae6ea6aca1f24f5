"""The tasks that compute and write the partitions which are missing."""

import collections
import uuid
from collections.abc import Collection
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.utils import key_split

from dask_rig._upstream import graphs
from dask_rig._upstream.graphs import Task, TaskRef, UnfusedTask
from dask_rig.pipeline.bad_rows import BadRowLog
from dask_rig.pipeline.files import Folder
from dask_rig.pipeline.layer import placement_in
from dask_rig.pipeline.placement import StepPlacement
from dask_rig.writing.checks import checked
from dask_rig.writing.fingerprint import in_order
from dask_rig.writing.sinks.base import Sink


class WriteGraph:
    def __init__(self, parts: list[Any], is_positional: bool) -> None:
        self.tasks, self.outputs, self._annotations = graphs.task_graph(parts)
        self.numbers = in_order(self.tasks, self.outputs)
        self._dependents: dict[Any, list[Any]] = collections.defaultdict(list)
        for key in self.numbers:
            for each in self.tasks[key].dependencies:
                self._dependents[each].append(key)
        found = filter(None, (placement_in(self.tasks[key]) for key in self.numbers))
        #: The first to run comes first.
        self.steps: list[StepPlacement] = list(found)[::-1]
        self._divided = [] if is_positional else list(filter(self._is_divided, self._shared()))

    @property
    def is_regrouped(self) -> bool:
        return bool(self._divided)

    def _shared(self) -> set[Any]:
        """The tasks that more than one partition needs."""
        owners: dict[Any, int] = {}
        shared = set()
        for number, output in enumerate(self.outputs):
            stack = [output]
            while stack:
                if (key := stack.pop()) not in self.tasks or key in shared:
                    continue
                if owners.get(key, number) != number:
                    shared.add(key)
                elif key in owners:
                    continue
                owners.setdefault(key, number)
                stack += self.tasks[key].dependencies
        return shared

    def _is_divided(self, key: Any) -> bool:
        task, dependents = self.tasks[key], self._dependents[key]
        if type(task) not in (Task, UnfusedTask) or placement_in(task):
            return False
        later = (self.tasks[k] for each in (key, *dependents) for k in self._dependents[each])
        return len(dependents) > 1 or any(map(graphs.is_shuffle_barrier, later))

    def step_partitions(self, numbers: Collection[int]) -> list[set[int]]:
        """For each step, those of its partitions that these of the output need."""
        if not self.steps:
            return []
        needed = graphs.cull(self.tasks, [self.outputs[number] for number in numbers])
        return [{key[-1] for key in self._dependents[s.use] if key in needed} for s in self.steps]

    def build(
        self, folder: Folder, sink: Sink, missing: list[int], logs: list[BadRowLog]
    ) -> tuple[Any, list[Any]]:
        """A graph, and the key of each missing partition's write."""
        tasks = dict(graphs.cull(self.tasks, [self.outputs[number] for number in missing]))
        for step, log in zip(self.steps, logs, strict=True):
            if step.max_bad_rows and isinstance(factory := tasks.get(step.use), Task):
                tasks[step.use] = UnfusedTask(step.use, factory.func, *factory.args, log)
        after_steps = self._after([step.use for step in self.steps])
        for key in tasks.keys() & self._divided:
            about = folder, self.numbers[key], key_split(key), key in after_steps
            tasks[key] = Task(key, checked, *about, tasks[key])
        name = f"write-{uuid.uuid4().hex}"
        keys = [(name, number) for number in missing]
        for key in keys:
            partition = TaskRef(self.outputs[key[1]])
            tasks[key] = Task(key, sink.write, folder, key[1], partition)
        return self._annotated(tasks), keys

    def _after(self, keys: list[Any]) -> set[Any]:
        found: set[Any] = set()
        while keys and self._divided:
            fresh = set(self._dependents[keys.pop()]) - found
            found |= fresh
            keys += fresh
        return found

    def _annotated(self, tasks: dict[Any, Any]) -> Any:
        if not self._annotations:
            return tasks
        groups: dict[int, tuple[Any, dict[Any, Any]]] = {}
        for key, task in tasks.items():
            own = self._annotations.get(key)
            groups.setdefault(id(own), (own, {}))[1][key] = task
        layers = {str(n): MaterializedLayer(part, own) for n, (own, part) in groups.items()}
        return HighLevelGraph(layers, {name: set() for name in layers})
