"""`write`: its arguments, and the order of a run."""

import itertools
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from dask_rig.errors import OptionError, WriteError
from dask_rig.pipeline.files import Folder
from dask_rig.rows import is_xarray, library_of
from dask_rig.writing.fingerprint import Fingerprint, fingerprints_of
from dask_rig.writing.graph import WriteGraph
from dask_rig.writing.lease import Lease
from dask_rig.writing.output import Output
from dask_rig.writing.progress import Display, choose_display
from dask_rig.writing.report import Path, WriteReport, current_client
from dask_rig.writing.run import Run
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
    graph = WriteGraph(parts, sink)
    sink.partitions = graph.partitions
    constants = {"the coordinates": getattr(sink, "constants", None)}
    blocks = _reading_elsewhere(fingerprints_of(graph.blocks(), constants), output.folder)
    first = next(blocks)  # Most mistakes show here, before the folder is touched.
    with Lease(output.folder) as lease:
        output.begin(itertools.chain([first], blocks), if_changed, graph.is_regrouped)
        run = Run(output, sink, graph, began)
        return run.complete(client, lease, choose_display() if progress else Display())


def _reading_elsewhere(
    blocks: Iterator[tuple[int, Fingerprint]], folder: Folder
) -> Iterator[tuple[int, Fingerprint]]:
    inside = f"{folder}/"
    for block in blocks:
        if own := next((path for path in block[1].files if path.startswith(inside)), None):
            raise WriteError(
                f"the collection reads {own}, in the folder that it writes; use another"
            )
        yield block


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
