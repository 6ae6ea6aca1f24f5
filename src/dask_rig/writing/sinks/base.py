"""What the sinks share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from dask_rig.pipeline.files import RECORDS, Folder

#: An empty file for each part, named START-STOP-BYTES-ROWS, so one listing gives all the counts.
MARKERS = f"{RECORDS}/parts"


class Sink(ABC):
    """Made in the client, and sent to the workers."""

    format: ClassVar[str]
    #: Whether a row's place is fixed by its position, whichever task computed it.
    is_positional: ClassVar[bool] = False

    def __init__(self, schema: str, entries: list[str]) -> None:
        """`entries` are the names that it makes in the folder, apart from a file per part."""
        self.schema, self.entries = schema, entries
        self.partitions = 0

    def in_order(self, keys: Sequence[Any]) -> Sequence[Any]:
        """Those of its partitions, from those of one of its collections after another."""
        return keys

    def create(self, folder: Folder) -> None:  # noqa: B027
        """In the client, before the first partition is written."""

    @abstractmethod
    def write(self, folder: Folder, part: range, partitions: Iterable[Any]) -> int:
        """Returns their rows. Writing a part twice is harmless."""


class FileSink(Sink):
    """A file for each part. The file is the commit, so its marker goes first."""

    suffix: ClassVar[str]

    @abstractmethod
    def encode(self, partitions: Iterable[Any]) -> tuple[bytes, int]:
        """The file's content, and its rows."""

    def write(self, folder: Folder, part: range, partitions: Iterable[Any]) -> int:
        data, rows = self.encode(partitions)
        folder.write(f"{MARKERS}/{part.start}-{part.stop}-{len(data)}-{rows}", b"")
        # Of one width, so that any reader's order of names is the order of the rows.
        width = max(5, len(str(self.partitions - 1)))
        folder.write(f"part-{part.start:0{width}}.{self.suffix}", data)
        return rows
