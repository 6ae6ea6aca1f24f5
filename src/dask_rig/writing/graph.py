"""The tasks of a collection that is being written: which are shared, and which are steps.

A collection may have hundreds of thousands of partitions, so it is read a block of them at a time.
"""

import collections
import dataclasses
import itertools
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from dask.utils import key_split

from dask_rig._upstream import graphs
from dask_rig._upstream.collection_graphs import task_graph
from dask_rig._upstream.graphs import GraphNode, Task, UnfusedTask
from dask_rig.pipeline.bad_rows import BadRowLog
from dask_rig.pipeline.files import Folder
from dask_rig.pipeline.layer import placement_in
from dask_rig.pipeline.placement import StepPlacement
from dask_rig.writing.checks import checked
from dask_rig.writing.fingerprint import Block, in_order
from dask_rig.writing.sinks.base import Sink

#: The partitions in a block. The last block also has the remainder. Stored outputs rely on it.
BLOCK = 250


class WriteGraph:
    def __init__(self, parts: list[Any], sink: Sink) -> None:
        self.tasks, keys, self.annotations = task_graph(parts)
        self.outputs, is_positional = sink.in_order(keys), sink.is_positional
        self.partitions = len(self.outputs)
        self._is_on_demand = not isinstance(self.tasks, dict)
        # Tasks that are made on demand are alike for all partitions, so two show all there is.
        count = min(2, self.partitions) if self._is_on_demand else self.partitions
        known = in_order(self.tasks, [self.outputs[number] for number in range(count)])
        #: The tasks that more than one partition needs, each with its number once it has one.
        self.shared: dict[Any, int | None] = dict.fromkeys(self._shared(known, count))
        #: The first to run comes first.
        self.steps: list[StepPlacement] = list(filter(None, map(placement_in, known.values())))[
            ::-1
        ]
        self.has_shuffle = any(map(graphs.is_shuffle_barrier, known.values()))
        self._dependents: dict[Any, list[Any]] = collections.defaultdict(list)
        for key, task in known.items():
            for each in task.dependencies:
                if each in self.shared or key in self.shared:
                    self._dependents[each].append(key)
        self._divided = set() if is_positional else set(filter(self._is_divided, self.shared))
        self._after_steps = self._after([step.use for step in self.steps])

    @property
    def is_regrouped(self) -> bool:
        return bool(self._divided)

    def _shared(self, tasks: dict[Any, GraphNode], count: int) -> set[Any]:
        owners: dict[Any, int] = {}
        shared = set()
        for number in range(count):
            stack = [self.outputs[number]]
            while stack:
                if (key := stack.pop()) not in tasks or key in shared:
                    continue
                if owners.get(key, number) != number:
                    shared.add(key)
                elif key in owners:
                    continue
                owners.setdefault(key, number)
                stack += tasks[key].dependencies
        return shared

    def _is_divided(self, key: Any) -> bool:
        task, dependents = self.tasks[key], self._dependents[key]
        if type(task) not in (Task, UnfusedTask) or placement_in(task):
            return False
        later = (self.tasks[k] for each in (key, *dependents) for k in self._dependents[each])
        return len(dependents) > 1 or any(map(graphs.is_shuffle_barrier, later))

    def _after(self, keys: list[Any]) -> set[Any]:
        found: set[Any] = set()
        while keys and self._divided:
            fresh = set(self._dependents[keys.pop()]) - found
            found |= fresh
            keys += fresh
        return found

    def blocks(self) -> Iterator[Block]:
        """Each has only the tasks that no earlier one had."""
        starts = range(0, max(1, self.partitions - BLOCK + 1), BLOCK)
        numbered: dict[Any, int] = {}
        serial = itertools.count()
        for start, stop in itertools.pairwise([*starts, self.partitions]):
            outputs = [self.outputs[number] for number in range(start, stop)]
            tasks = in_order(self.tasks, outputs, numbered)
            numbers = dict(zip(tasks, serial, strict=False))
            numbered.update((key, numbers[key]) for key in tasks if key in self.shared)
            self.shared.update((key, numbers[key]) for key in tasks if key in self.shared)
            yield Block(stop, tasks, collections.ChainMap(numbers, numbered), outputs)

    def step_partitions(self, numbers: Sequence[int]) -> list[Collection[int]]:
        """For each step, those of its partitions that these of the output need."""
        if self._is_on_demand or not (numbers and self.steps):
            own, only = frozenset(numbers), [0] if numbers else []
            return [own if step.partitions == self.partitions else only for step in self.steps]
        found: dict[Any, set[int]] = {step.use: set() for step in self.steps}
        for key, task in graphs.needed(self.tasks, map(self.outputs.__getitem__, numbers)).items():
            for use in task.dependencies & found.keys():
                found[use].add(key[-1])
        return list(found.values())

    def last_uses(self, missing: Sequence[int]) -> dict[Any, int]:
        """For each shared task, the last of these partitions for which its value is read."""
        if self._is_on_demand and len(missing) > 2:
            found = self.last_uses(missing[:2])
            return {key: sys.maxsize for key in found if found[key] == missing[1]}
        found, seen = {}, set[Any]()
        for number in missing:
            tasks = graphs.needed(self.tasks, [output := self.outputs[number]], seen)
            read = [output, *(key for task in tasks.values() for key in task.dependencies)]
            found.update((key, number) for key in read if key in self.shared)
            seen.update(key for key in tasks if key in self.shared)
        return found

    def prepared(self, key: Any, task: Any, folder: Folder, logs: list[BadRowLog]) -> GraphNode:
        """A task that is not merged, with what makes it give the same rows in every run."""
        if placement := placement_in(task):
            log = next(log for step, log in zip(self.steps, logs, strict=True) if step.use == key)
            # Another grouping might leave a row in another partition, and only some are written.
            placement = dataclasses.replace(placement, may_be_grouped=placement.keeps_rows)
            arguments = *task.args[1:], log if placement.max_bad_rows else None
            return UnfusedTask(key, task.func, placement, *arguments)
        if key in self._divided:
            about = folder, self.shared[key], key_split(key), key in self._after_steps
            return Task(key, checked, *about, task)
        node: GraphNode = task
        return node
