"""Dask's `wait`, `as_completed` and `gather` for gangs, with a blocking or asynchronous client."""

import asyncio
import contextlib
import queue
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, FIRST_EXCEPTION, Future
from typing import Any, NamedTuple, Self

from dask_rig.errors import OptionError
from dask_rig.gang.handle import Gang
from dask_rig.options import values

#: For each `return_when`, whether a gang's end is enough.
_IS_ENOUGH: dict[str, Callable[[Gang], object]] = {
    ALL_COMPLETED: lambda _: False,
    FIRST_COMPLETED: lambda _: True,
    FIRST_EXCEPTION: Gang.exception,
}


class DoneAndNotDone(NamedTuple):
    done: set[Gang]
    not_done: set[Gang]


def wait(
    gangs: Gang | Iterable[Gang],
    timeout: float | str | None = None,
    return_when: str = ALL_COMPLETED,
) -> Any:
    """Wait for the gangs to end, and give the sets `done` and `not_done`.

    `return_when` may also be "FIRST_COMPLETED" or "FIRST_EXCEPTION". After `timeout` it raises
    TimeoutError, and the gangs go on. With an asynchronous client, await it.
    """
    if return_when not in _IS_ENOUGH:
        raise OptionError(f"bad return_when {return_when!r}: expected {', '.join(_IS_ENOUGH)}")
    listed = _listed(gangs)

    def sets() -> DoneAndNotDone:
        done = set(filter(Gang.done, listed))
        return DoneAndNotDone(done, set(listed) - done)

    return _wait_then(listed, timeout, return_when, sets)


def gather(
    gangs: Gang | Iterable[Gang] | Mapping[Any, Gang], timeout: float | str | None = None
) -> Any:
    """Each gang's results, in a list, or in a dict if they came in one.

    The first failure is raised at once, and the others go on. With an asynchronous client,
    await it.
    """
    listed = _listed(gangs.values() if isinstance(gangs, Mapping) else gangs)

    def results() -> Any:
        found = [Future.result(gang) for gang in listed if gang.done()]
        if isinstance(gangs, Mapping):
            return dict(zip(gangs, found, strict=True))
        return found[0] if isinstance(gangs, Gang) else found

    return _wait_then(listed, timeout, FIRST_EXCEPTION, results)


class as_completed:
    """Yields each gang as it ends, however it ends. More may be added meanwhile.

    `timeout` counts from now. With an asynchronous client, use `async for`.
    """

    def __init__(self, gangs: Iterable[Gang] = (), timeout: float | str | None = None) -> None:
        self._seconds = values.checked("timeout", values.duration, timeout)
        self._began = time.monotonic()
        self._left: set[Gang] = set()
        self._ended: queue.SimpleQueue[Gang] = queue.SimpleQueue()
        self.update(gangs)

    def add(self, gang: Gang) -> None:
        self.update([gang])

    def update(self, gangs: Iterable[Gang]) -> None:
        for gang in _listed(gangs):
            if gang not in self._left:
                self._left.add(gang)
                gang.add_done_callback(self._ended.put)  # type: ignore[arg-type]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Gang:
        if not self._left:
            raise StopIteration
        if any(gang.asynchronous for gang in self._left):
            raise OptionError("waiting would block the event loop; use async for")
        return self._take(self._time_left())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Gang:
        if not self._left:
            raise StopAsyncIteration
        while self._ended.empty() and self._time_left() != 0:
            await asyncio.sleep(0.02)
        return self._take(0)

    def _time_left(self) -> float | None:
        return self._seconds and max(0, self._began + self._seconds - time.monotonic())

    def _take(self, timeout: float | None) -> Gang:
        with contextlib.suppress(queue.Empty):
            self._left.remove(gang := self._ended.get(timeout=timeout))
            return gang
        raise TimeoutError(
            f"{len(self._left)} of the gangs had not ended after {self._seconds:g} s"
        )


def _listed(gangs: Any) -> list[Gang]:
    listed = list(gangs) if isinstance(gangs, Iterable) else [gangs]
    for other in (each for each in listed if not isinstance(each, Gang)):
        raise OptionError(
            f"expected what gang.submit returns, not {type(other).__name__}; "
            "futures have these functions in distributed"
        )
    return listed


def _wait_then(
    gangs: list[Gang], timeout: float | str | None, condition: str, finish: Callable[[], Any]
) -> Any:
    ending = as_completed(gangs, timeout)

    async def on_the_loop() -> Any:
        async for gang in ending:
            if _IS_ENOUGH[condition](gang):
                break
        return finish()

    if any(gang.asynchronous for gang in gangs):
        return on_the_loop()
    any(map(_IS_ENOUGH[condition], ending))
    return finish()
