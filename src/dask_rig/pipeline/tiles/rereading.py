"""Reading a chunk again for each row of tiles that needs it, rather than keeping it.

A chunk is needed by the row of tiles before its own, and by the one after. Kept that long, two
rows of chunks would be in memory, however wide the array is. So each of those rows gets its own
copy of the tasks that read the chunk. That is done only where a row is large, and only with tasks
that are known to be cheap and to give the same values each time.
"""

import math
from typing import Any

import numpy as np
from dask.array import Array
from dask.array.optimization import GETTERS
from dask.core import flatten
from dask.sizeof import sizeof

from dask_rig._upstream import graphs
from dask_rig._upstream.graphs import Alias, DataNode, GraphNode, Task
from dask_rig.pipeline.tiles.grid import Axis

# A row is kept if it is within either of these.
_MOST_BYTES, _MOST_CHUNKS = 16 << 20, 8
# Of the data in the graph itself, which each copy would have again.
_MOST_CONSTANT_BYTES = 1 << 20
# Arithmetic, conversion, slicing and joining, by module or by name.
_CHEAP_MODULES = ("_operator", "dask._task_spec", "dask.array.chunk")
_CHEAP_NAMES = {"astype", "clip", "nan_to_num", "where", "squeeze", "transpose"}
_CHEAP_NAMES |= {"concatenate3", "concatenate_shaped"}


class Rereader:
    def __init__(self, array: Array, axes: list[Axis], token: str, tasks: dict[Any, Any]) -> None:
        """It adds the copies to `tasks`."""
        self._name, self._token, self._tasks = array.name, token, tasks
        self._axes = [at for at in range(array.ndim) if _has_large_rows(array, axes, at)]
        self._originals = _tasks_if_cheap(array) if self._axes else {}

    def key_of(self, position: list[int], offsets: list[int]) -> tuple[Any, list[int]]:
        """Of a chunk, for a tile that it is so far from. With the axes for which it is a copy."""
        key = (self._name, *position)
        reread = [axis for axis in self._axes if offsets[axis] and self._originals]
        label = "".join(f"{axis}{offsets[axis]:+}" for axis in reread)
        return self._copy(key, label) if reread else key, reread

    def _copy(self, key: Any, label: str) -> Any:
        name, *position = key if isinstance(key, tuple) else [key]
        name = f"{name}-{label}-{self._token}"
        copy = (name, *position) if position else name
        if copy not in self._tasks:
            task = self._originals[key]
            inputs = {each: self._copy(each, label) for each in task.dependencies}
            if isinstance(task, DataNode):
                self._tasks[copy] = DataNode(copy, task.value)
            else:
                self._tasks[copy] = task.substitute(inputs, copy)
        return copy


def _has_large_rows(array: Array, axes: list[Axis], at: int) -> bool:
    """A row is what lies between a tile and its neighbour along this axis, in the tiles' order."""
    if len(axes[at].chunks) == 1 or not any(axes[at].depth):
        return False
    tiles = math.prod(len(axis.chunks) for axis in axes[at + 1 :])
    size = array.itemsize * math.prod(max(axis.chunks) for axis in axes)
    return bool(tiles > _MOST_CHUNKS and tiles * size > _MOST_BYTES)


def _tasks_if_cheap(array: Array) -> dict[Any, GraphNode]:
    keys = set(flatten(array.__dask_keys__()))
    graph = array.dask.cull(keys)
    if any(layer.annotations for layer in graph.layers.values()):
        return {}
    tasks = graphs.as_tasks(dict(graph))
    constants = sum(sizeof(each.value) for each in tasks.values() if isinstance(each, DataNode))
    # A future is a key with no task.
    is_whole = keys.union(*(each.dependencies for each in tasks.values())) <= tasks.keys()
    is_cheap = is_whole and all(map(_is_cheap, tasks.values()))
    return tasks if is_cheap and constants <= _MOST_CONSTANT_BYTES else {}


def _is_cheap(value: Any) -> bool:
    """Of a task, or of anything that it calls or is given."""
    if isinstance(value, Task):
        return all(map(_is_cheap, (value.func, *value.args, *value.kwargs.values())))
    if isinstance(value, Alias | DataNode | type) or not callable(value):
        return True
    if hasattr(value, "func"):  # A partial function.
        return all(map(_is_cheap, (value.func, *value.args, *value.keywords.values())))
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    if isinstance(value, np.ufunc):
        return getattr(np, name, None) is value
    is_known = module.partition(".")[0] in ("dask", "numpy", "xarray") and name in _CHEAP_NAMES
    return is_known or module in _CHEAP_MODULES or value in GETTERS
