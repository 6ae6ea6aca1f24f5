"""Pipelines as whole computations: those under way, and how the recent ones ended."""

import time
import uuid
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from dask.utils import format_time

from dask_rig._upstream.scheduling import TaskState
from dask_rig.pipeline.scheduling.state import Stage

_MOST_RECENT = 20


@dataclass(eq=False)
class Run:
    name: str
    stages: Collection[Stage]
    #: The results that the client asked for, and that have yet to be computed.
    pending: set[Any]
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    started_at: float = field(default_factory=time.time)
    #: Why some of its work was done again.
    retries: list[str] = field(default_factory=list)
    #: What `write` shows its user.
    progress: dict[str, Any] | None = None


class Runs:
    def __init__(self) -> None:
        self.active: list[Run] = []
        #: As activities, the latest first.
        self.recent: deque[dict[str, Any]] = deque(maxlen=_MOST_RECENT)
        self._redone_for: tuple[str, set[Stage]] = "", set()

    def start(
        self, name: str, stages: Collection[Stage], outputs: Iterable[TaskState]
    ) -> Run | None:
        """None if an active run has all of these results."""
        pending = {task.key for task in outputs if task.state != "memory"}
        if not pending or any(pending <= each.pending for each in self.active):
            return None
        self.active.append(run := Run(name, stages, pending))
        return run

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
        text += f", with {bad_rows:,} bad row{'s' * (bad_rows != 1)}" * bool(bad_rows)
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
