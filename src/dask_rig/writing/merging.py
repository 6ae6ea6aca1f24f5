"""The tasks of one *part*: neighbouring partitions that are computed and committed as one.

Each step gets one task for the whole part, and so does the work before, between and after the
steps. Within those, every function is still given one partition at a time.
"""

import collections
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dask.sizeof import sizeof
from dask.utils import key_split

from dask_rig._upstream import graphs
from dask_rig._upstream.graphs import GraphNode, List, Task, TaskRef
from dask_rig.pipeline.batching import run_and_report
from dask_rig.pipeline.factory import StepFactory
from dask_rig.pipeline.files import Folder
from dask_rig.pipeline.layer import call_in
from dask_rig.writing.fingerprint import in_order
from dask_rig.writing.graph import WriteGraph
from dask_rig.writing.part_values import Cost, Values
from dask_rig.writing.sinks.base import Sink

_MOST_TASKS = 32


class Limits(NamedTuple):
    """A part that passes one is given up, and done a partition at a time."""

    seconds: float
    bytes: int
    #: By a step's use.
    rows: Mapping[str, int]


#: None if the part has been given up.
Results = Values | None
#: For each partition, its tasks in an order in which they can run.
Work = list[dict[Any, GraphNode]]


def own_tasks(graph: WriteGraph, number: int) -> dict[Any, GraphNode]:
    """Those that can be merged, inputs first. None are, if some could run side by side."""
    tasks = in_order(graph.tasks, [graph.outputs[number]], graph.shared, _MOST_TASKS + 1)
    names = {key[0] if isinstance(key, tuple) else key_split(key) for key in tasks}
    if len(names) < len(tasks) or len(tasks) > _MOST_TASKS or graph.has_shuffle:
        return {}
    if any(key in graph.annotations for key in tasks):
        return {}
    # What only this partition needs may still be made for all, as a step's factory is.
    made_for_all = graphs.needed(tasks, [step.use for step in graph.steps])
    left = {key: task for key, task in tasks.items() if key not in made_for_all}
    ordered: dict[Any, GraphNode] = {}
    while left:
        ready = [key for key, task in left.items() if task.dependencies.isdisjoint(left)]
        ordered.update((key, left.pop(key)) for key in ready)
    return ordered


def _steps_and_levels(tasks: dict[Any, GraphNode]) -> tuple[dict[Any, str], dict[Any, int]]:
    """The use of each that is a step, and how many steps come before each."""
    uses = {key: call[0] for key, task in tasks.items() if (call := call_in(task))}
    levels: dict[Any, int] = {}
    for key, task in tasks.items():
        earlier = (levels[each] + (each in uses) for each in task.dependencies if each in tasks)
        levels[key] = max(earlier, default=0)
    return uses, levels


def task_before_steps(graph: WriteGraph, group: range, token: str, limits: Limits) -> Task | None:
    """It does the work that comes before these partitions' steps, if each has some."""
    work, handed_on, outside = [], set[Any](), set[Any]()
    for number in group:
        uses, levels = _steps_and_levels(tasks := own_tasks(graph, number))
        work.append(own := {k: t for k, t in tasks.items() if not levels[k] and k not in uses})
        if not (uses and own):
            return None
        for key, task in tasks.items():
            if key in own:
                outside |= task.dependencies - own.keys()
            else:
                handed_on |= task.dependencies & own.keys()
    if not work:
        return None
    key = f"{key_split(next(iter(work[0])))}-{token}9999", group.stop, group.start
    given = List(*map(TaskRef, outside))
    return Task(key, _compute_early, work, handed_on, limits, [], list(outside), given)


class _Node:
    """One task of a part. `use` is its step's, if it is a step."""

    def __init__(self, key: Any, use: str | None, partitions: int) -> None:
        self.key, self.use = key, use
        self.work: Work = [{} for _ in range(partitions)]
        #: The values that it takes from each other node, and from the rest of the graph.
        self.taken: dict[_Node, set[Any]] = collections.defaultdict(set)
        self.outside: set[Any] = set()
        self.handed_on: set[Any] = set()

    def take(self, key: Any, source: "_Node | None") -> None:
        if source is None:
            self.outside.add(key)
        elif source is not self:
            self.taken[source].add(key)
            source.handed_on.add(key)


def tasks_of_part(
    graph: WriteGraph,
    part: range,
    token: str,
    limits: Limits,
    sink: Sink,
    folder: Folder,
    read_ahead: Mapping[int, Any],
) -> tuple[dict[Any, GraphNode], Any]:
    """With the key of the last, which gives the rows written and the `Cost`, or None.

    `read_ahead` has the key of a `task_before_steps` for each partition that has one.
    """
    nodes: dict[tuple[str | None, int], _Node] = {}
    shares = {
        group: _Node((f"share-{token}", group[-1], part.stop, part.start), None, 0)
        for group in filter(None, map(read_ahead.get, part))
    }
    last = _Node((f"write-{token}", part.stop, part.start), None, len(part))
    for position, number in enumerate(part):
        tasks, homes = own_tasks(graph, number), dict[Any, _Node]()
        uses, levels = _steps_and_levels(tasks)
        for key, task in tasks.items():
            kind, is_last = (uses.get(key), levels[key]), levels[key] == max(levels.values())
            if kind == (None, 0) and number in read_ahead:
                homes[key] = shares[read_ahead[number]]
                continue
            if is_last and not any(levels[each] == levels[key] for each in uses):
                homes[key] = last
            elif (home := nodes.get(kind)) is not None:
                homes[key] = home
            else:
                name = f"{key_split(key)}-{token}{len(nodes):04}", part.stop, part.start
                homes[key] = nodes[kind] = _Node(name, kind[0], len(part))
            homes[key].work[position][key] = task
            for each in task.dependencies - {uses.get(key)}:
                homes[key].take(each, homes.get(each))
        last.take(graph.outputs[number], homes.get(graph.outputs[number]))

    merged: dict[Any, GraphNode] = {
        node.key: Task(node.key, _picked, TaskRef(group), node.handed_on, Cost())
        for group, node in shares.items()
    }
    for node in *nodes.values(), last:
        sources = []
        for source, keys in node.taken.items():
            sources.append(key := source.key)
            if node.use and keys != source.handed_on:  # The rest stays off the step's worker.
                sources[-1] = picked = f"input-{len(merged)}-{node.key[0]}", *key[1:]
                merged[picked] = Task(picked, _picked, TaskRef(key), keys)
        outside = list(node.outside)
        inputs = List(*map(TaskRef, sources)), outside, List(*map(TaskRef, outside))
        if node.use:
            calls = {k: call for own in node.work for k, t in own.items() if (call := call_in(t))}
            _, numbers, given = map(list, zip(*calls.values(), strict=True))
            first = TaskRef(node.use), numbers, list(calls), given
            merged[node.key] = Task(node.key, _run_step, *first, limits, *inputs)
        elif node is last:
            outputs = [graph.outputs[number] for number in part]
            where = sink, folder, part
            merged[node.key] = Task(node.key, _write, node.work, outputs, *where, limits, *inputs)
        else:
            merged[node.key] = Task(node.key, _compute, node.work, node.handed_on, limits, *inputs)
    return merged, last.key


class _TooLargeError(Exception):
    pass


def _gathered(sources: list[Results], keys: list[Any], given: list[Any]) -> tuple[Cost, Any]:
    cost, values = Cost(), dict(zip(keys, given, strict=True))
    for each in sources:
        if each is None:
            raise _TooLargeError
        cost = cost.at_least(each.cost)
        values.update(each.by_key)
    return cost, values


def _picked(results: Results, keys: set[Any], cost: Cost | None = None) -> Results:
    if results is None:
        return None
    picked = {key: results.by_key[key] for key in keys}
    return Values(cost or results.cost, picked, sizeof(picked))


class _Computation:
    """One partition after another, each of whose values is let go once it has been used."""

    def __init__(self, values: dict[Any, Any], limits: Limits) -> None:
        self._values, self._limits = values, limits
        self._began, self._bytes = time.perf_counter(), 0

    def results(self, work: Work, wanted: Sequence[set[Any]]) -> Iterator[dict[Any, Any]]:
        for tasks, keys in zip(work, wanted, strict=True):
            if self.cost.seconds > self._limits.seconds or self._bytes > self._limits.bytes:
                raise _TooLargeError
            uses = collections.Counter(key for task in tasks.values() for key in task.dependencies)
            values = collections.ChainMap({}, self._values)
            for key, task in tasks.items():
                values[key] = task({each: values[each] for each in task.dependencies})
                uses.subtract(task.dependencies)
                for each in task.dependencies - keys:
                    if each in tasks and not uses[each]:
                        del values[each]
            found = {key: values[key] for key in keys}
            self._bytes += sum(map(sizeof, found.values()))
            yield found

    @property
    def cost(self) -> Cost:
        return Cost(time.perf_counter() - self._began, self._bytes)


def _compute(work: Work, handed_on: set[Any], limits: Limits, *inputs: Any) -> Results:
    try:
        before, values = _gathered(*inputs)
        computation, wanted = _Computation(values, limits), [handed_on & own.keys() for own in work]
        found = {k: v for each in computation.results(work, wanted) for k, v in each.items()}
    except _TooLargeError:
        return None
    return Values(before.at_least(computation.cost), found, computation.cost.bytes)


def _compute_early(*arguments: Any) -> Results:
    try:
        return _compute(*arguments)
    except Exception:  # It is raised in its turn, so that the partitions before it are written.
        return None


def _run_step(
    factory: StepFactory,
    numbers: list[int],
    keys: list[Any],
    given: list[Any],
    limits: Limits,
    *inputs: Any,
) -> Results:
    try:
        before, values = _gathered(*inputs)
    except _TooLargeError:
        return None
    partitions = [
        values[each.key]
        if isinstance(each, TaskRef)
        else each({k: values[k] for k in each.dependencies})
        for each in given
    ]
    most = limits.rows.get(use := factory.placement.use)
    if most and len(numbers) > 1 and sum(map(factory.format.count, partitions)) > most:
        return None
    results, report = run_and_report(factory, numbers, partitions)
    own = Cost(report.seconds, sizeof(results), {use: report.sizes})
    return Values(before.at_least(own), dict(zip(keys, results, strict=True)), own.bytes)


def _write(
    work: Work,
    outputs: list[Any],
    sink: Sink,
    folder: Folder,
    part: range,
    limits: Limits,
    *inputs: Any,
) -> tuple[int, Any] | None:
    try:
        before, values = _gathered(*inputs)
        computation = _Computation(values, limits)
        found = computation.results(work, [{key} for key in outputs])
        rows = sink.write(folder, part, (each.popitem()[1] for each in found))
    except _TooLargeError:
        return None
    return rows, tuple(before.at_least(computation.cost))
