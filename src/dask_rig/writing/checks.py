"""Checking that rows which are divided among several partitions are the same in every run.

A shuffle or a repartition is computed again for the partitions that are missing. If its input has
other rows by then, as after a random sample, some would be lost and others written twice.
"""

import hashlib
from typing import Any

from dask_rig.errors import WriteError
from dask_rig.pipeline.files import Folder
from dask_rig.rows import library_of
from dask_rig.writing.digests import Digester
from dask_rig.writing.output import CHECKSUMS


def checked(folder: Folder, number: int, name: str, follows_a_step: bool, value: Any) -> Any:
    """The value of a task, if it is as it was the first time."""
    if (checksum := _checksum(value, follows_a_step)) is None:
        return value
    own = hashlib.sha256(checksum.encode()).hexdigest().encode()
    if (saved := folder.read(f"{CHECKSUMS}/{number}")) is None:
        folder.write(f"{CHECKSUMS}/{number}", own)
    elif saved != own:
        raise WriteError(
            f"the partitions of {folder} cannot be reproduced: {name} gave other rows than before, "
            "and those are divided among several partitions, so going on would lose or repeat "
            "some; delete the folder, and give whatever is random a seed, or write that part to "
            "a folder of its own first"
        )
    return value


def _checksum(value: Any, follows_a_step: bool) -> str | None:
    """Not of the rows' order, which a shuffle changes, nor of a step's floats, which may vary."""
    if library_of(value) == "pandas" and hasattr(value, "columns" if value.ndim == 2 else "index"):
        return _of_table(value, follows_a_step)
    if isinstance(value, dict):  # The pieces of a partition that has been split.
        pieces = (_checksum(each, follows_a_step) for each in value.values())
        return " ".join(sorted(filter(None, pieces))) or None
    if not isinstance(value, list):
        return None
    if follows_a_step:
        return str(len(value))
    digester = Digester()
    return str(sum(int.from_bytes(digester.of(item).hash) for item in value))


def _of_table(table: Any, follows_a_step: bool) -> str:
    import pandas as pd

    columns = [each for _, each in table.items()] if table.ndim == 2 else [table]
    rows = pd.Series(0, range(len(table)), "uint64").to_numpy()
    for column in [table.index] * any(table.index.names) + columns:
        is_text = column.dtype == object and pd.api.types.infer_dtype(column) in ("string", "bytes")
        is_opaque = column.dtype == object and not is_text
        if is_opaque or (follows_a_step and column.dtype.kind in "fc"):
            continue
        try:
            rows = rows * 1_000_003 + pd.util.hash_pandas_object(column, index=False).to_numpy()
        except (TypeError, ValueError, NotImplementedError):
            continue  # Lists and records.
    return f"{len(table)}:{rows.sum()}"
