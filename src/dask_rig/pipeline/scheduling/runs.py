"""Pipelines as whole computations: those under way, and how the recent ones ended."""

import time
import uuid
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from dask.utils import format_time

from dask_rig._upstream.scheduling import TaskState
from dask_rig.pipeline.scheduling.state import Stage
from dask_rig.planning.records import counted

_MOST_RECENT = 20


@dataclass(eq=False)
class Run:
    name: str
    stages: list[Stage]
    #: The results that the client asked for, and that have yet to be computed.
    pending: set[Any]
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    started_at: float = field(default_factory=time.time)
    #: Why some of its work was done again.
    retries: list[str] = field(default_factory=list)
    #: Of a `write`, which submits many graphs, and says itself when it has ended.
    client: str | None = None
    progress: dict[str, Any] | None = None
    #: How many partitions it has for each use of a step.
    expected: dict[str, int] = field(default_factory=dict)


class Runs:
    def __init__(self) -> None:
        self.active: list[Run] = []
        #: As activities, the latest first.
        self.recent: deque[dict[str, Any]] = deque(maxlen=_MOST_RECENT)
        self._redone_for: tuple[str, set[Stage]] = "", set()

    def note_graph(self, stages: list[Stage], outputs: Iterable[TaskState]) -> None:
        for run in self.active:
            if own := [stage for stage in stages if stage.placement.use in run.expected]:
                for stage in own:
                    stage.expected = run.expected[stage.placement.use]
                run.stages += [stage for stage in own if stage not in run.stages]
                return
        pending = {task.key for task in outputs if task.state != "memory"}
        if pending and not any(pending <= each.pending for each in self.active):
            name = ", ".join(stage.placement.name for stage in stages)
            self.active.append(Run(name, stages, pending))

    def note_write(
        self, id: str, client: str, name: str, expected: dict[str, int], progress: dict[str, Any]
    ) -> None:
        if (run := next((each for each in self.active if each.id == id), None)) is None:
            self.active.append(run := Run(name, [], set(), id, client=client, expected=expected))
        run.progress = progress

    def end_writes(self, which: str, outcome: str, error: str | None = None) -> None:
        """`which` is a write's id, or its client's."""
        for run in [each for each in self.active if which in (each.id, each.client)]:
            for stage in run.stages:
                stage.expected = 0
            self._end(run, outcome, error)

    def note_transition(self, key: Any, finish: str, task: TaskState | None) -> bool:
        """Returns whether a run has ended."""
        count = len(self.active)
        for run in [each for each in self.active if key in each.pending]:
            if finish == "memory":
                run.pending.remove(key)
                if not run.pending:
                    self._end(run, "finished")
            elif task is not None and finish == "erred":
                blamed = task.exception_blame or task
                self._end(run, "failed", blamed.exception_text or "a worker kept dying under it")
            elif task is None or not (task.who_wants or task.waiters):
                self._end(run, "cancelled")
        return len(self.active) != count

    def note_redone(self, stage: Stage, stimulus: str) -> None:
        """Dask moves a lost worker's tasks before it says which worker that was."""
        if self._redone_for[0] != stimulus:
            self._redone_for = stimulus, set()
        self._redone_for[1].add(stage)

    def note_worker_left(self, name: str, stimulus: str) -> None:
        if self._redone_for[0] == stimulus:
            for run in self.active:
                if not self._redone_for[1].isdisjoint(run.stages):
                    run.retries.append(f"worker {name} was lost")

    def _end(self, run: Run, outcome: str, error: str | None = None) -> None:
        self.active.remove(run)
        seconds = time.time() - run.started_at
        bad_rows = sum(stage.tally.bad_rows for stage in run.stages)
        text = f"Pipeline {run.name} ({run.id}): {outcome} after {format_time(seconds)}"
        text += f", with {counted(bad_rows, 'bad row')}" * bool(bad_rows)
        retries = len(run.retries)
        text += f", {retries} {'retry' if retries == 1 else 'retries'}" * bool(retries)
        self.recent.appendleft(
            {
                "text": f"{text}; {error}" if error else text,
                "id": run.id,
                "name": run.name,
                "outcome": outcome,
                "seconds": seconds,
                "ended_at": time.time(),
                "error": error,
                "retries": run.retries,
                "bad_rows": bad_rows,
            }
        )
