"""A bag as JSON Lines."""

import dataclasses
import datetime
import itertools
import json
import os
from collections.abc import Iterable
from typing import Any

from dask_rig.errors import WriteError
from dask_rig.writing.sinks.base import FileSink


class JsonLinesSink(FileSink):
    format, suffix = "json-lines", "jsonl"

    def __init__(self) -> None:
        super().__init__("JSON Lines", [])

    def encode(self, partitions: Iterable[Any]) -> tuple[bytes, int]:
        items = itertools.chain.from_iterable(partitions)
        lines = list(map(json.JSONEncoder(default=_as_json).encode, items))
        return "".join(f"{line}\n" for line in lines).encode(), len(lines)


def _as_json(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if getattr(getattr(value, "dtype", None), "kind", None) == "M":
        return value.astype(str).tolist()  # NumPy would give nanoseconds as integers.
    if hasattr(value, "tolist"):
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise WriteError(
        f"the bag has a {type(value).__name__}, which JSON cannot hold; map it to numbers, text, "
        "lists and dicts first, or write a dataframe"
    )
