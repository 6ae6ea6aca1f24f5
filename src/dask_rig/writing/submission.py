"""Submitting the missing partitions a window of parts at a time.

That bounds the scheduler's memory and the wait for a first result, and lets each part be sized
from the earlier ones. A shuffle sends every row at once, so a graph with one is submitted whole.
"""

import collections
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from dask_rig._upstream import graphs
from dask_rig.pipeline.bad_rows import BadRowLog
from dask_rig.writing.execution import Executor
from dask_rig.writing.graph import WriteGraph
from dask_rig.writing.merging import own_tasks, tasks_of_part
from dask_rig.writing.output import Output
from dask_rig.writing.part_values import Cost
from dask_rig.writing.progress import Progress
from dask_rig.writing.read_ahead import ReadAhead
from dask_rig.writing.sinks.base import Sink
from dask_rig.writing.sizing import PartSizer

_TICK_SECONDS, _FIRST_WAIT_SECONDS = 0.5, 0.2
# For each thread: one being computed, one waiting for a step or in it, and one being written.
_PARTS_PER_THREAD = 3


class Submission:
    def __init__(
        self,
        graph: WriteGraph,
        sink: Sink,
        output: Output,
        missing: Sequence[int],
        logs: list[BadRowLog],
        progress: Progress,
    ) -> None:
        self._graph, self._sink, self._output = graph, sink, output
        self._logs, self._progress = logs, progress
        self._sizer, self._token = PartSizer(graph.steps), uuid.uuid4().hex[:28]
        self._read_ahead = ReadAhead(graph, output, self._token)
        self._began = self._ticked_at = time.monotonic()
        #: The parts whose bounds are fixed, and that have yet to be submitted.
        self._planned = collections.deque(output.unfinished)
        self._running: dict[Any, range] = {}
        self._submitted = 0
        self._last_uses = graph.last_uses(missing)
        #: Shared results that later parts will read, by the last partition that does.
        self._held: dict[int, list[Any]] = collections.defaultdict(list)

    def run(self, executor: Executor, tick: Callable[[], None]) -> None:
        """`tick` is called now and then, and may raise to end the run."""

        def note(key: Any, result: Any) -> None:
            if key in self._running:
                self._note_end(self._running.pop(key), result, executor)
            self._read_ahead.note_end(key, result)
            if time.monotonic() - self._ticked_at > _TICK_SECONDS:
                tick()
                self._ticked_at = time.monotonic()

        while True:
            while parts := self._next_parts(executor.threads):
                self._submit(parts, executor)
            if not self._running:
                return
            is_starting = not (self._sizer.has_measured or self._planned)
            executor.wait(note, _FIRST_WAIT_SECONDS if is_starting else _TICK_SECONDS)
            if is_starting and not self._sizer.has_measured:
                for last, key in self._read_ahead.submit(executor).items():
                    self._held[last].append(key)

    def _next_parts(self, threads: int) -> list[range]:
        """New ones are of one size: in one graph, Dask might start a large part first."""
        graph, output, planned = self._graph, self._output, self._planned
        window = (_PARTS_PER_THREAD if self._sizer.has_measured else 1) * threads + 2
        window += self._sizer.parts_for_async_steps()
        room = graph.partitions if graph.has_shuffle else window - len(self._running)
        if (start := output.planned_until) < graph.partitions and len(planned) < room:
            left, count = graph.partitions - start, room - len(planned)
            size = self._sizer.size(self._submitted, left, threads, self._elapsed)
            size = size if size == 1 or own_tasks(graph, start) else 1
            if size > 1:  # It is worked out again as the run gets going, and as the end comes near.
                count = min(count, max(threads, self._submitted // size), max(1, left // size // 2))
            planned += output.plan(range(start, start + min(size * count, left)), size)
        return [planned.popleft() for _ in range(min(room, len(planned)))]

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _submit(self, parts: list[range], executor: Executor) -> None:
        graph, folder = self._graph, self._output.folder
        tasks, writes = {}, []
        for part in parts:
            limits = self._sizer.limits(len(part), self._elapsed)
            own, key = tasks_of_part(
                graph, part, self._token, limits, self._sink, folder, self._read_ahead.groups
            )
            tasks.update(own)
            writes.append(key)
            self._running[key] = part
            self._submitted += len(part)
        inputs = (key for task in tasks.values() for key in task.dependencies if key not in tasks)
        others = graphs.needed(graph.tasks, inputs, executor.held)
        until = max(part.stop for part in parts)
        to_hold = [key for key in others if self._last_uses.get(key, -1) >= until]
        for key in to_hold:
            self._held[self._last_uses[key]].append(key)
        tasks.update((k, graph.prepared(k, task, folder, self._logs)) for k, task in others.items())
        executor.submit(tasks, graph.annotations, writes, to_hold)

    def _note_end(self, part: range, result: Any, executor: Executor) -> None:
        if result is None:
            self._sizer.note_given_up(len(part))
            self._read_ahead.give_up()
            self._planned.extendleft(reversed(self._output.plan(part, 1)))
            return
        rows, cost = result
        self._sizer.add(len(part), Cost(*cost).at_least(self._read_ahead.cost_of(part)))
        self._progress.add(len(part), rows)
        for number in part:
            executor.release(self._held.pop(number, ()))
