"""The end of a worker or a rank: the steps of Python's own exit, without its teardown.

Tearing down an interpreter that has imported torch takes long, and native threads often abort it.
"""

import atexit
import contextlib
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import NoReturn

import psutil

from dask_rig.process import open_files, trees

#: For the exit handlers of a process that has failed, or has run out of time.
_BRIEF_EXIT_SECONDS = 1.0

# The thread that cuts an exit off may want to run them too.
_exit_handlers = threading.Lock()
_finished = threading.Event()
_task_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


def mark_task_thread() -> None:
    """Make threads that this one starts ordinary threads, unless they ask to be daemons.

    Dask runs tasks in daemon threads. A new thread inherits that, and would be dropped at exit.
    This thread is still not waited for, since Python decided that when it started.
    """
    if (thread := threading.current_thread()).daemon:
        _task_threads.add(thread)
        vars(thread)["_daemonic"] = False


def _unmark_in_fork() -> None:
    if (thread := threading.current_thread()) in _task_threads:
        vars(thread)["_daemonic"] = True


if hasattr(os, "register_at_fork"):  # A gang's client imports this, and may be on Windows.
    os.register_at_fork(after_in_child=_unmark_in_fork)


def finish(close_files: bool = True) -> None:
    """Wait for executors and threads, run exit handlers, and write out files. In the main thread.

    One of the handlers is multiprocessing's, which waits for children that are not daemons.
    """
    threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
    _run_exit_handlers()
    # Python would stop daemon threads here. Ours may go on to find their files closed.
    threading.excepthook = lambda _: None
    open_files.flush(close=close_files)
    _finished.set()


def finish_within(seconds: float, close_files: bool, on_cut_off: Callable[[str], None]) -> None:
    """After that long, `on_cut_off` is told what is unfinished, and the process exits."""

    def cut_off() -> None:
        on_cut_off(unfinished())
        exit_now(0)

    timer = _start_timer(seconds, cut_off)
    try:
        finish(close_files)
    finally:
        timer.cancel()
    _terminate_children()


def unfinished() -> str:
    """What `finish` is waiting for, in words."""
    # An executor's threads are waited for even if they are daemons.
    pools = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", ())
    others = [
        t for t in threading.enumerate() if t not in (threading.main_thread(), *_task_threads)
    ]
    names = [f"thread {thread.name!r}" for thread in others if not thread.daemon or thread in pools]
    if multiprocessing := sys.modules.get("multiprocessing"):
        children = multiprocessing.active_children()
        names += [f"child process {child.name!r}" for child in children if not child.daemon]
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more or "its exit handlers or open files"


def exit_now(status: int) -> NoReturn:
    """If `finish` has not run, exit handlers and files still get a moment."""
    try:
        if not _finished.is_set():
            _start_timer(_BRIEF_EXIT_SECONDS, lambda: os._exit(status))
            # So that multiprocessing's exit handler has nothing to wait for.
            _terminate_children()
            with contextlib.suppress(OSError):
                open_files.flush()
            _run_exit_handlers()
            open_files.flush()
    finally:
        os._exit(status)


def _run_exit_handlers() -> None:
    with _exit_handlers:
        atexit._run_exitfuncs()  # noqa: SLF001
        logging.shutdown()


def _start_timer(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


def _terminate_children() -> None:
    for child in psutil.Process().children() if trees.has_children() else ():
        with contextlib.suppress(psutil.Error):
            child.terminate()
