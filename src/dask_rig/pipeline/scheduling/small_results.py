"""Keeping the finished work of a pipeline when the worker that did it is lost.

A task that writes a file returns next to nothing, which waits on its worker until all the files
are written. If that were lost, Dask would read, infer and write the partition again. So the
scheduler keeps a copy of such results, and puts it in place of the lost task.
"""

import asyncio
import contextlib
import io
import pickle
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from distributed import Scheduler, Worker

from dask_rig._upstream import scheduling as upstream
from dask_rig._upstream.scheduling import TaskState
from dask_rig.background import Background

_MOST_BYTES = 32 << 10
_MOST_BYTES_IN_ALL = 128 << 20
# Results that are used at once are gone by then, and cost nothing.
_DELAY_SECONDS = 0.1
_ANSWER_SECONDS = 10.0
# Plain host data: another object may stand for a GPU's memory, or for a worker's own state.
_PLAIN = ("builtins", "collections", "datetime", "numpy", "pandas", "pathlib", "pyarrow")


class SmallResults:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._new: set[TaskState] = set()
        self._copies: dict[TaskState, bytes] = {}
        self._size = 0
        self._background = Background("copying small results")
        self._is_copying = False

    def note_transition(
        self, task: TaskState, start: str, finish: str, details: Mapping[str, Any]
    ) -> None:
        if finish == "memory" and task.dependencies and not task.actor:
            library, dot, _ = str(details.get("typename")).partition(".")
            is_plain = task.nbytes <= _MOST_BYTES and (library in _PLAIN or not dot)
            if is_plain and not upstream.fills_a_shuffle(task):
                self._new.add(task)
                if not self._is_copying:
                    self._is_copying = True
                    self._background.start(self._copy())
        elif start == "memory":
            self._new.discard(task)
            if (copy := self._copies.pop(task, None)) is not None:
                self._size -= len(copy)
                if finish == "released" and (task.waiters or task.who_wants):
                    upstream.replace_by_value(self._scheduler, task, copy)

    def close(self) -> None:
        self._background.cancel()

    async def _copy(self) -> None:
        try:
            while self._new:
                await asyncio.sleep(_DELAY_SECONDS)
                by_holder, new, self._new = defaultdict(list), self._new, set()
                for task in new:
                    by_holder[next(iter(task.who_has or ())).address].append(task)
                await asyncio.gather(*map(self._copy_from, by_holder, by_holder.values()))
        finally:
            self._is_copying = False

    async def _copy_from(self, address: str, tasks: list[TaskState]) -> None:
        if self._size > _MOST_BYTES_IN_ALL:
            return
        runs = [task.run_id for task in tasks]
        with contextlib.suppress(OSError, ImportError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                keys = [task.key for task in tasks]
                answer = await upstream.run_in_worker(self._scheduler, address, _pickle_each, keys)
            for task, run, copy in zip(tasks, runs, pickle.loads(answer), strict=True):
                if copy is not None and task.state == "memory" and task.run_id == run:
                    self._copies[task] = copy
                    self._size += len(copy)


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise pickle.PicklingError
        return super().write(data)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value).__module__.partition(".")[0] not in _PLAIN and not callable(value):
            raise pickle.PicklingError
        return NotImplemented


def _pickle_each(keys: list[Any], dask_worker: Worker) -> bytes:
    copies: list[bytes | None] = []
    for key in keys:
        try:
            _PlainPickler(file := _SmallFile(), protocol=5).dump(dask_worker.data[key])
            copies.append(file.getvalue())
        except Exception:  # It is gone, or is not small and plain after all.
            copies.append(None)
    return pickle.dumps(copies)
