"""Waiting for the GPU's work without invalidating a CUDA graph that is being captured.

Libraries do not say which stream wrote a value, so a copy must follow them all. But any call that
covers a whole context invalidates a capture, in whichever thread and mode it is made. So a task's
own thread records one event for the context just before the task starts, and while the task runs
other threads wait for that event alone. It covers every value that the task does not hold.

It does not cover what a second task did meanwhile. Another event is then recorded, as soon as no
capture is under way that a library has told us of.
"""

import contextlib
import ctypes
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from dask_rig.errors import DriverError
from dask_rig.machine import cuda_driver
from dask_rig.machine.cuda_driver import call, on_device, status_of

_NO_TIMING = 2
_BLOCKING_STREAM_IS_CAPTURED = 906
_CAPTURE_SECONDS, _POLL_SECONDS = 120.0, 0.01


class Captures:
    """Keeps the libraries' captures apart from the calls that would invalidate them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        #: The thread of each capture, by the id of its graph or stream.
        self._threads: dict[int, int] = {}
        self._conflicting_calls = 0

    def watch(self, cls: type, begin_name: str, end_name: str) -> None:
        """Given the methods of that class that begin and end a capture."""
        begin, end = getattr(cls, begin_name), getattr(cls, end_name)

        @functools.wraps(begin)
        def begin_watched(owner: object, *args: Any, **kwargs: Any) -> Any:
            with self._changed:
                self._changed.wait_for(lambda: not self._conflicting_calls, _CAPTURE_SECONDS)
                result = begin(owner, *args, **kwargs)
                self._threads[id(owner)] = threading.get_ident()
            return result

        @functools.wraps(end)
        def end_watched(owner: object, *args: Any, **kwargs: Any) -> Any:
            try:
                return end(owner, *args, **kwargs)
            finally:
                self._threads.pop(id(owner), None)

        setattr(cls, begin_name, begin_watched)
        setattr(cls, end_name, end_watched)

    @contextlib.contextmanager
    def excluded(self) -> Iterator[bool]:
        """Gives whether there is none. If so, none begins until the block ends."""
        with self._changed:
            is_clear = not self._threads
            self._conflicting_calls += is_clear
        try:
            yield is_clear
        finally:
            with self._changed:
                self._conflicting_calls -= is_clear
                self._changed.notify_all()

    def attempts(self) -> Iterator[None]:
        """For a loop that ends once it has found no capture in its way."""
        deadline = time.monotonic() + _CAPTURE_SECONDS
        yield
        while threading.get_ident() not in self._threads.copy().values():
            if time.monotonic() > deadline:
                raise DriverError(
                    f"a CUDA graph has been under capture for {_CAPTURE_SECONDS:.0f} s, and device "
                    "values cannot be copied meanwhile; end each capture that you begin"
                )
            time.sleep(_POLL_SECONDS)
            yield
        raise DriverError(
            "a device value cannot be loaded or sent by a thread that is capturing a CUDA graph; "
            "take it out of its container, or send it, before the capture begins"
        )

    def run_between(self, function: Callable[[], object]) -> None:
        for _ in self.attempts():
            with self.excluded() as is_clear:
                if is_clear:
                    function()
                    return


captures = Captures()


class Activity:
    """Whether the user's code is running, and an event for all the work before that."""

    def __init__(self) -> None:
        #: Those of a worker. A process with none records a new event for each wait.
        self.devices = range(0)
        self._lock = threading.RLock()
        self._running = 0
        self._this_thread = threading.local()
        self._events: dict[int, int] = {}
        #: The devices whose event follows all the work on stored values.
        self._covered: set[int] = set()

    @contextlib.contextmanager
    def user_code(self, is_task: bool = True) -> Iterator[None]:
        """An actor's method counts as a task. What runs on the event loop does not."""
        with self._lock:
            if not self._running:
                self.note_new_work()
                for device in filter(cuda_driver.has_context, self.devices):
                    with contextlib.suppress(DriverError):  # The task will meet it.
                        self._try_recording(device)
            self._running += 1
        self._this_thread.has_task = is_task
        try:
            yield
        finally:
            self._this_thread.has_task = False
            with self._lock:
                self._running -= 1
                if is_task:
                    self.note_new_work()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[bool]:
        """Gives whether nothing can be capturing. If so, nothing starts until the block ends."""
        with self._lock, captures.excluded() as is_clear:
            yield is_clear and not self._running

    def note_new_work(self) -> None:
        """A value may have been written since the last event. This never blocks."""
        self._covered.clear()

    def wait(self, device: int) -> None:
        """For the work on every stream, except that of a task which is still running."""
        for _ in captures.attempts():
            with self._lock:
                if (self._running and device in self._covered) or self._try_recording(device):
                    break
        with on_device(device):
            call("cuEventSynchronize", self._events[device])

    def before_loading(self) -> None:
        """A task's own allocations may recycle memory from whichever stream it has chosen."""
        if getattr(self._this_thread, "has_task", False):
            self.note_new_work()

    def _try_recording(self, device: int) -> bool:
        with captures.excluded() as is_clear, on_device(device):
            if not is_clear or _is_blocking_stream_captured():
                return False
            if device not in self._events:
                self._events[device] = call("cuEventCreate", _NO_TIMING)
            self._covered.add(device)  # First, so that `note_new_work` is never missed.
            if status_of("cuCtxRecordEvent", call("cuCtxGetCurrent"), self._events[device]):
                try:
                    call("cuCtxSynchronize")  # Before CUDA 12.5 there is no such event.
                except DriverError:
                    self._covered.discard(device)
                    raise
        return True


activity = Activity()


def _is_blocking_stream_captured() -> bool:
    """The only kind of capture that the driver will tell of. Asking does not invalidate it."""
    answer = ctypes.byref(ctypes.c_int())
    status = status_of("cuStreamIsCapturing", cuda_driver.LEGACY_STREAM, answer)
    return status == _BLOCKING_STREAM_IS_CAPTURED


class DefaultStreamEvent:
    """The default stream's work so far. Memory that a caching allocator has just given to one of
    our threads may still be in use there.
    """

    def __init__(self, device: int) -> None:
        self.device = device
        with on_device(device):
            self._event = call("cuEventCreate", _NO_TIMING)
            weakref.finalize(self, status_of, "cuEventDestroy", self._event).atexit = False
            # It follows the legacy stream, which cannot itself be used during some captures.
            call("cuEventRecord", self._event, cuda_driver.PER_THREAD_STREAM)

    def wait(self) -> None:
        with on_device(self.device):
            call("cuEventSynchronize", self._event)


def wait_for_all_streams(device: int) -> None:
    """Also for a running task's work on the default stream."""
    activity.wait(device)
    DefaultStreamEvent(device).wait()


@contextlib.contextmanager
def side_stream(device: int) -> Iterator[int]:
    """For a library's kernel that reads a stored value. It has finished when the block ends."""
    activity.wait(device)
    with on_device(device):
        stream = cuda_driver.stream_for("kernels", device)
        try:
            yield stream
        finally:
            call("cuStreamSynchronize", stream)
