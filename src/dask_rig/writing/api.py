"""`write`: its arguments, and the order of a run."""

import collections
import contextlib
import sys
import time
from collections.abc import Mapping
from typing import Any, Literal

from dask_rig.errors import OptionError, WriteError, printable
from dask_rig.pipeline.bad_rows import BadRow, BadRowLog
from dask_rig.pipeline.files import Folder
from dask_rig.rows import is_xarray, library_of
from dask_rig.writing.execution import InProcess, OnCluster
from dask_rig.writing.fingerprint import fingerprint_of
from dask_rig.writing.graph import WriteGraph
from dask_rig.writing.lease import Lease
from dask_rig.writing.output import BAD_ROWS, Output, write_versioned
from dask_rig.writing.progress import Display, Progress, choose_display
from dask_rig.writing.report import REPORT, Path, WriteReport, current_client, saved_bad_rows
from dask_rig.writing.sinks.base import Sink


def write(
    collection: Any,
    path: Path,
    *,
    if_changed: Literal["error", "restart", "keep"] = "error",
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
    **parquet_options: Any,
) -> WriteReport:
    """Compute a collection and write it. Called again, it computes only what is missing.

    Parameters
    ----------
    collection
        A Dask dataframe or series, written as Parquet; a bag, as JSON Lines; or an array or a
        chunked xarray object, as Zarr.
    path
        A folder that every worker can reach: a local path, or a URL that fsspec knows. It must
        be new, empty, or one that `write` made.
    if_changed
        What to do if the folder has partitions that came from other inputs, code or arguments:
        raise an error that says what changed, "restart" by deleting them, or "keep" them and
        compute the rest.
    storage_options
        For the path's file system, as in Dask.
    progress
        Whether to show a bar, or lines if standard error is not a terminal.
    **parquet_options
        For a dataframe: `schema`, PyArrow types for some or all columns; `write_index`, by
        default unless the index is unnamed integers; and `compression`, by default "snappy".

    Returns
    -------
    The report, which is also saved beside the data.
    """
    if if_changed not in ("error", "restart", "keep"):
        raise OptionError(f"bad if_changed {if_changed!r}; give 'error', 'restart' or 'keep'")
    began, client = time.monotonic(), current_client()
    sink, parts = _sink_for(collection, parquet_options)
    output = Output(_folder_at(path, storage_options), sink)
    output.check_ownership()
    graph = WriteGraph(parts, sink.is_positional)
    sink.partitions = len(graph.outputs)
    constants = {"the coordinates": getattr(sink, "constants", None)}
    fingerprint = fingerprint_of(graph.tasks, graph.numbers, constants)
    if own := next((p for p in fingerprint.files if p.startswith(f"{output.folder}/")), None):
        raise WriteError(f"the collection reads {own}, in the folder that it writes; use another")
    with Lease(output.folder) as lease:
        finished = output.begin(fingerprint, if_changed, graph.is_regrouped)
        run = _Run(output.folder, sink, graph, finished, began)
        return run.complete(client, lease, choose_display() if progress else Display())


def _folder_at(path: Path, options: Mapping[str, Any] | None) -> Folder:
    try:
        if path:
            return Folder.at(path, options)
        reason = "it is empty"
    except (TypeError, ValueError) as error:
        reason = str(error)
    raise OptionError(
        f"bad path {path!r:.200} ({reason}); give a folder, or a URL such as s3://b/out"
    )


def _sink_for(collection: Any, options: dict[str, Any]) -> tuple[Sink, list[Any]]:
    """With the collections whose partitions it stores. Only the data's own library is imported."""

    def is_a(module: str, *names: str) -> bool:
        return isinstance(collection, tuple(getattr(sys.modules.get(module), n, ()) for n in names))

    is_frame = is_a("dask.dataframe", "DataFrame", "Series")
    known = {"schema", "write_index", "compression"} if is_frame else set()
    if unknown := sorted(options.keys() - known):
        raise OptionError(
            f"write has no option {unknown[0]!r} for this collection; it has if_changed, "
            f"storage_options and progress{''.join(f', {name}' for name in sorted(known))}"
        )
    if is_frame:
        from dask_rig.writing.sinks.parquet import ParquetSink

        return ParquetSink(collection, **options), [collection]
    if is_a("dask.bag", "Bag"):
        from dask_rig.writing.sinks.jsonl import JsonLinesSink

        return JsonLinesSink(), [collection]
    if is_a("dask.array", "Array") or (is_xarray(collection) and collection.__dask_graph__()):
        from dask_rig.writing.sinks.zarr import ArraySink, XarraySink

        sink = XarraySink(collection) if is_xarray(collection) else ArraySink(collection)
        return sink, sink.arrays
    raise OptionError(
        "write takes a Dask dataframe, array or bag, or a chunked xarray object, not a "
        f"{library_of(collection)}.{type(collection).__name__}; make one of those first"
    )


class _Run:
    def __init__(
        self, folder: Folder, sink: Sink, graph: WriteGraph, finished: dict[int, int], began: float
    ) -> None:
        self._folder, self._sink, self._graph = folder, sink, graph
        self._began, self._resumed = began, len(finished)
        self._missing = [number for number in range(sink.partitions) if number not in finished]
        self._progress = Progress(str(folder), sink.partitions, finished)
        self._to_run = graph.step_partitions(self._missing)
        self._logs = self._open_logs(finished)
        self._seconds = [0.0] * len(graph.steps)

    def _open_logs(self, finished: dict[int, int]) -> list[BadRowLog]:
        """Rows that were bad in a partition of which nothing was written get another try."""
        settled = self._graph.step_partitions(finished)
        earlier = collections.Counter[int]()
        for (step, partition), lines in saved_bad_rows(self._folder):
            is_known = step < len(settled)
            if partition not in (settled[step] if is_known else finished):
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
        uses = [self._graph.steps[at].use for at in running]

        def tick() -> None:
            lease.check()
            totals = executor.totals(uses)
            for at, each in zip(running, totals, strict=True):
                self._seconds[at] = each.seconds
            self._progress.bad_rows = self._earlier_bad_rows + sum(t.bad_rows for t in totals)
            display.update(self._progress.activity())

        try:
            if self._missing:
                self._save_report()
                progress = self._progress
                executor = (
                    OnCluster(progress, tick, client) if client else InProcess(progress, tick)
                )
                executor.run(
                    *self._graph.build(self._folder, self._sink, self._missing, self._logs)
                )
                tick()
                for at, each in zip(running, executor.totals(uses, True), strict=True):
                    self._save_unsaved(at, each.records)
            self._progress.bad_rows = sum(len(lines) for _, lines in saved_bad_rows(self._folder))
            report = self._save_report(is_complete=True)
        except BaseException as error:
            report = self._report(error=f"{type(error).__name__}: {error}")
            with contextlib.suppress(Exception):  # The store may be what has failed.
                lease.check()
                write_versioned(self._folder, REPORT, report)
            display.close(printable(f"Stopped writing {report}; run it again to continue"))
            raise
        display.close(printable(f"Wrote {report}"))
        return report

    def _save_unsaved(self, step: int, records: list[str]) -> None:
        """Partitions that were already on the cluster, as after `persist`, were not logged."""
        by_partition = collections.defaultdict(list)
        for row in map(BadRow.from_json, records):
            by_partition[row.partition].append(row)
        for partition in by_partition.keys() & self._to_run[step]:
            if not self._logs[step].read(partition):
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
