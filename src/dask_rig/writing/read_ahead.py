"""Preparing a write's inputs while its model loads.

Parts cannot be sized until the first has passed the step. So the work before the step is done in
groups of its own, and the parts that are planned later take their inputs from those.
"""

from typing import Any

from dask_rig._upstream.graphs import Task, TaskRef
from dask_rig.pipeline.scheduling.loading import AHEAD_BYTES, AHEAD_SECONDS
from dask_rig.writing.execution import Executor, Tasks
from dask_rig.writing.graph import WriteGraph
from dask_rig.writing.merging import Limits, Results, task_before_steps
from dask_rig.writing.output import Output
from dask_rig.writing.part_values import Cost

# A group is short, since the first parts' writes may have to wait for it.
_GROUP_SECONDS, _GROUP_BYTES, _MOST_IN_GROUP = 0.25, 8 << 20, 32
_LIMITS = Limits(16 * _GROUP_SECONDS, AHEAD_BYTES, {})


class ReadAhead:
    def __init__(self, graph: WriteGraph, output: Output, token: str) -> None:
        self._graph, self._output, self._token = graph, output, token
        #: By partition: the key of the group that has its input.
        self.groups: dict[int, Any] = {}
        self._running: dict[Any, range] = {}
        self._costs: dict[int, Cost] = {}
        self._next, self._size, self._is_over = 0, 1, not graph.steps

    def submit(self, executor: Executor) -> dict[int, Any]:
        """Give each idle thread a group. Returns their keys, by their last partitions."""
        idle = {} if self._is_over else executor.idle_while_loading()
        threads, spent = sum(idle.values()), self.cost_of(range(self._next))
        if spent.bytes >= threads * AHEAD_BYTES or spent.seconds >= threads * AHEAD_SECONDS:
            return {}
        tasks, groups, measures = Tasks(), {}, []
        while len(self._running) < threads:
            start = max(self._next, self._output.planned_until)
            group = range(start, min(start + self._size, self._graph.partitions))
            task = task_before_steps(self._graph, group, self._token, _LIMITS)
            if task is None or not task.dependencies <= executor.held.keys():
                self._is_over = True
                break
            self._output.save_fingerprints(group.stop)
            measures.append(measure := (f"measure-{self._token}", start))
            tasks.update({task.key: task, measure: Task(measure, _cost, TaskRef(task.key))})
            self._running[measure], self._next, groups[group[-1]] = group, group.stop, task.key
            self.groups.update(dict.fromkeys(group, task.key))
        if tasks:
            where = {"workers": list(idle), "allow_other_workers": True}
            executor.submit(tasks, dict.fromkeys(tasks, where), measures, list(groups.values()))
        return groups

    def note_end(self, key: Any, result: Any) -> None:
        if (group := self._running.pop(key, None)) is None:
            return
        if result is None:
            self.give_up()
            return
        seconds, size = result[0] / len(group), result[1] // len(group)
        self._costs.update(dict.fromkeys(group, Cost(seconds, size)))
        fitting = min(_GROUP_SECONDS / max(seconds, 1e-6), _GROUP_BYTES / max(size, 1))
        self._size = max(1, min(int(fitting), _MOST_IN_GROUP))

    def give_up(self) -> None:
        """Parts that are submitted from now on make their own inputs."""
        self._is_over = True
        self.groups.clear()

    def cost_of(self, partitions: range) -> Cost:
        costs = [self._costs[number] for number in partitions if number in self._costs]
        return Cost(sum(each.seconds for each in costs), sum(each.bytes for each in costs))


def _cost(results: Results) -> tuple[float, int] | None:
    return None if results is None else (results.cost.seconds, results.cost.bytes)
