"""One run of `write`, from the partitions that are missing to its report."""

import collections
import contextlib
import time
from typing import Any

from dask_rig.errors import printable
from dask_rig.pipeline.bad_rows import BadRow, BadRowLog
from dask_rig.writing.execution import Executor, InProcess, OnCluster
from dask_rig.writing.graph import WriteGraph
from dask_rig.writing.lease import Lease
from dask_rig.writing.output import BAD_ROWS, Output, write_versioned
from dask_rig.writing.progress import Display, Progress
from dask_rig.writing.report import REPORT, WriteReport, saved_bad_rows
from dask_rig.writing.sinks.base import Sink
from dask_rig.writing.submission import Submission


class Run:
    def __init__(self, output: Output, sink: Sink, graph: WriteGraph, began: float) -> None:
        self._output, self._folder, self._sink, self._graph = output, output.folder, sink, graph
        finished = [number for part in output.finished for number in part]
        self._began, self._resumed = began, len(finished)
        self._missing = [number for part in output.unfinished for number in part]
        self._missing += range(output.planned_until, sink.partitions)
        self._progress = Progress(str(output.folder), sink.partitions, output.finished)
        self._to_run = graph.step_partitions(self._missing)
        self._logs = self._open_logs(finished)
        self._seconds = [0.0] * len(graph.steps)

    def _open_logs(self, finished: list[int]) -> list[BadRowLog]:
        """Rows that were bad in a partition of which nothing was written get another try."""
        settled, written = self._graph.step_partitions(finished), set(finished)
        earlier = collections.Counter[int]()
        for (step, partition), lines in saved_bad_rows(self._folder):
            is_known = step < len(settled)
            if partition not in (settled[step] if is_known else written):
                self._folder.remove([f"{BAD_ROWS}/{step}-{partition}.jsonl"])
            elif not is_known or partition not in self._to_run[step]:
                earlier[step] += len(lines)
        self._earlier_bad_rows = self._progress.bad_rows = earlier.total()
        return [
            BadRowLog(self._folder, f"{BAD_ROWS}/{at}-", len(own), earlier[at], self._progress.rows)
            for at, own in enumerate(self._to_run)
        ]

    def complete(self, client: Any, lease: Lease, display: Display) -> WriteReport:
        running = [at for at, own in enumerate(self._to_run) if own]
        expected = {self._graph.steps[at].use: len(self._to_run[at]) for at in running}
        uses, name = list(expected), f"write to {self._folder}"
        executor: Executor = OnCluster(client, name, expected) if client else InProcess()

        def tick() -> None:
            lease.check()
            totals = executor.totals(uses) if uses else []
            for at, each in zip(running, totals, strict=True):
                self._seconds[at] = each.seconds
            self._progress.bad_rows = self._earlier_bad_rows + sum(t.bad_rows for t in totals)
            display.update(activity := self._progress.activity())
            executor.show(activity)

        try:
            if self._missing:
                self._save_report()
                executor.show(self._progress.activity())
                about = self._graph, self._sink, self._output, self._missing, self._logs
                Submission(*about, self._progress).run(executor, tick)
                tick()
                for at, each in zip(running, executor.totals(uses, True), strict=True):
                    self._save_unsaved(at, each.records)
            self._progress.bad_rows = sum(len(lines) for _, lines in saved_bad_rows(self._folder))
            report = self._save_report(is_complete=True)
        except BaseException as error:
            report = self._report(error=f"{type(error).__name__}: {error}")
            executor.close(report, was_interrupted=not isinstance(error, Exception))
            with contextlib.suppress(Exception):  # The store may be what has failed.
                lease.check()
                write_versioned(self._folder, REPORT, report)
            display.close(printable(f"Stopped writing {report}; run it again to continue"))
            raise
        executor.close(report, was_interrupted=False)
        display.close(printable(f"Wrote {report}"))
        return report

    def _save_unsaved(self, step: int, records: list[str]) -> None:
        """Partitions that were already on the cluster, as after `persist`, were not logged."""
        by_partition = collections.defaultdict(list)
        for row in map(BadRow.from_json, records):
            by_partition[row.partition].append(row)
        for partition in by_partition:
            if partition in self._to_run[step] and not self._logs[step].read(partition):
                self._logs[step].save(partition, by_partition[partition])

    def _save_report(self, is_complete: bool = False) -> WriteReport:
        write_versioned(self._folder, REPORT, report := self._report(is_complete))
        return report

    def _report(self, is_complete: bool = False, error: str | None = None) -> WriteReport:
        steps: dict[str, float] = {}
        for step, seconds in zip(self._graph.steps, self._seconds, strict=True):
            steps[f"{step.name} ({len(steps) + 1})" if step.name in steps else step.name] = seconds
        progress = self._progress
        return WriteReport(
            path=progress.path,
            complete=is_complete,
            rows=progress.rows,
            partitions=progress.partitions,
            finished=progress.done,
            resumed=self._resumed,
            bad_rows=progress.bad_rows,
            seconds=time.monotonic() - self._began,
            steps=steps,
            error=error,
        )
