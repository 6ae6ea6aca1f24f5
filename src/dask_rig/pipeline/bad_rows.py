"""Rows that a step failed on: the record of each, and the files in which `write` keeps them."""

import dataclasses
import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dask_rig.pipeline.files import Folder

# A record names its input. It is no place for a whole image or book.
_MOST_CHARACTERS, _MOST_ITEMS, _MOST_LEVELS = 10_000, 1_000, 8


@dataclass(frozen=True)
class BadRow:
    """A row that was set aside."""

    #: The step's name.
    step: str
    #: Of the step's input, and the row's position in that partition.
    partition: int
    row: int
    #: The row's label, if it has one, and its values, both as plain data. Long values are cut.
    index: Any
    input: Any
    #: As in "ValueError: no such colour".
    exception: str
    traceback: str

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "BadRow":
        return cls(**json.loads(text))

    def __str__(self) -> str:
        where = f"partition {self.partition}, row {self.row}"
        return f"{where}, {json.dumps(self.input):.200}: {self.exception:.300}"


def as_plain_data(value: Any, levels: int = _MOST_LEVELS) -> Any:
    """What JSON can hold."""
    if hasattr(value, "tolist") and _size_of(value) <= _MOST_ITEMS:
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float):
        return value
    if levels and isinstance(value, Mapping) and len(value) <= _MOST_ITEMS:
        return {str(name): as_plain_data(each, levels - 1) for name, each in value.items()}
    if levels and isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
        return [as_plain_data(each, levels - 1) for each in value]
    text = reprlib.repr(value) if isinstance(value, bytes | list | tuple | dict) else str(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def _size_of(array: Any) -> int:
    size: int = array.numel() if hasattr(array, "numel") else getattr(array, "size", 0)
    return size


@dataclass(frozen=True)
class BadRowLog:
    """Of one step in a `write`: a file for each of its partitions that has bad rows.

    A step's task saves its file before it returns, so before any of its rows can be written. If
    it runs again it leaves out the same rows, so each row is either written or recorded.
    """

    folder: "Folder"
    prefix: str
    #: How many of the step's partitions this run computes.
    partitions: int
    #: What earlier runs finished: the step's bad rows, and the rows that were written.
    earlier_bad_rows: int
    earlier_rows: int

    def name_of(self, partition: int) -> str:
        return f"{self.prefix}{partition}.jsonl"

    def read(self, partition: int) -> list[BadRow]:
        saved = self.folder.read(self.name_of(partition)) or b""
        return list(map(BadRow.from_json, saved.splitlines()))

    def save(self, partition: int, rows: list[BadRow]) -> None:
        self.folder.write(
            self.name_of(partition), "".join(f"{r.to_json()}\n" for r in rows).encode()
        )
