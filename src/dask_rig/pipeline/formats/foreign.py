"""Results of other libraries that stand for columns: Arrow's tables, and Hugging Face's outputs."""

from collections.abc import Collection
from typing import Any

from dask_rig.rows import library_of


def is_arrow_table(result: object) -> bool:
    return library_of(result) == "pyarrow" and hasattr(result, "column_names")


def is_model_output(result: object) -> bool:
    return any(each.__name__ == "ModelOutput" for each in type(result).__mro__)


def fields_of(output: Any, names: Collection[Any] = ()) -> dict[str, Any]:
    """Those of these names, if it has them all. Otherwise its tensors: not a loss or a cache."""
    if names and all(name in output for name in names):
        return {name: output[name] for name in names}
    return {name: value for name, value in output.items() if getattr(value, "ndim", 0)}
