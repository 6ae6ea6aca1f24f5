"""What a run has written, and the rows that it set aside."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dask.base import get_scheduler
from dask.utils import format_time
from distributed import Client

from dask_rig import extension
from dask_rig.errors import OptionError, WriteError
from dask_rig.pipeline import tally
from dask_rig.pipeline.bad_rows import BadRow
from dask_rig.pipeline.files import RECORDS, Folder
from dask_rig.pipeline.scheduling.plugin import Steps
from dask_rig.planning.records import counted
from dask_rig.writing.output import BAD_ROWS, MANIFEST, read_versioned

REPORT = f"{RECORDS}/report.json"
# A scheduler answers late while it takes in a large graph.
_ANSWER_SECONDS = 1800

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class WriteReport:
    """The state of an output. The counts are of the whole output, and the times of this run."""

    path: str
    #: Whether every partition has been written.
    complete: bool
    rows: int
    partitions: int
    #: The partitions that have been written, and those of them that this run found finished.
    finished: int
    resumed: int
    #: How many rows were set aside. `dask_rig.bad_rows(path)` lists them.
    bad_rows: int
    seconds: float
    #: The seconds spent in each step, added up over its workers.
    steps: dict[str, float]
    #: What ended the run, if it failed.
    error: str | None = None

    def __str__(self) -> str:
        text = f"{self.rows:,} rows in {self.finished:,} of {self.partitions:,} partitions"
        text += f" ({self.resumed:,} from an earlier run)" * bool(self.resumed)
        text += f", {counted(self.bad_rows, 'bad row')}" * bool(self.bad_rows)
        return f"{self.path}: {text}, after {format_time(self.seconds)}"


def read_report(path: Path, storage_options: Mapping[str, Any] | None = None) -> WriteReport:
    """The report that `write` saved beside the data. That of a killed run is not `complete`."""
    folder = Folder.at(path, storage_options)
    if (fields := read_versioned(folder, REPORT)) is None:
        raise _not_an_output(folder)
    return WriteReport(**fields)


def bad_rows(
    path: Path | None = None, storage_options: Mapping[str, Any] | None = None
) -> list[BadRow]:
    """The rows that steps have set aside under `max_bad_rows`.

    With a path, all of those for that output of `write`. Without, those of each step's most
    recent run on the cluster, up to 10,000 for a step.
    """
    if path is not None:
        folder = Folder.at(path, storage_options)
        if not folder.fs.exists(folder.path_of(MANIFEST)):
            raise _not_an_output(folder)
        return [BadRow.from_json(line) for _, lines in saved_bad_rows(folder) for line in lines]
    if (client := current_client()) is None:
        records = tally.without_a_cluster.latest_records()
    elif client.sync(extension.has, client.scheduler, Steps.name):
        records = ask(client, "rig_latest_bad_rows")
    else:
        records = []
    return list(map(BadRow.from_json, records))


def saved_bad_rows(folder: Folder) -> Iterator[tuple[tuple[int, int], list[bytes]]]:
    """The lines of each file, with the number of its step and of that step's partition."""
    names = {}
    for name in folder.sizes(BAD_ROWS):
        step, _, partition = name.removesuffix(".jsonl").partition("-")
        if step.isdigit() and partition.isdigit():
            names[int(step), int(partition)] = name
    for numbers, name in sorted(names.items()):
        yield numbers, (folder.read(f"{BAD_ROWS}/{name}") or b"").splitlines()


def current_client() -> Client | None:
    """If `compute` would use one."""
    client = getattr(get_scheduler(), "__self__", None)
    if isinstance(client, Client) and client.asynchronous:
        raise OptionError("this waits for the cluster; use a client that is not asynchronous")
    return client if isinstance(client, Client) else None


def ask(client: Client, request: str, seconds: float = _ANSWER_SECONDS, /, **arguments: Any) -> Any:
    return client.sync(getattr(client.scheduler, request), callback_timeout=seconds, **arguments)


def _not_an_output(folder: Folder) -> WriteError:
    return WriteError(
        f"{folder} was not written by dask_rig.write; give the path that it was given"
    )
