"""SIGTERM to a script that waits for a gang. A gang ends with its client, so that must wait."""

import concurrent.futures
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from dask_rig.launch import notices

# As for a drain under the default `drain_timeout`.
_GRACE_SECONDS = 20.0
_ENDING_SECONDS = 5.0


@contextlib.contextmanager
def deferring_sigterm(
    gang: "concurrent.futures.Future[Any]", stop_within: Callable[[float], None]
) -> Iterator[None]:
    """The signal ends the process once the ranks have saved. A second one ends it at once."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    pid = os.getpid()

    def on_sigterm(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            if os.getpid() == pid:  # Another thread may have forked.
                seconds = max(_GRACE_SECONDS, notices.ask_for_grace() - _ENDING_SECONDS)
                stop_within(seconds)
                concurrent.futures.wait([gang], seconds + _ENDING_SECONDS)
        finally:
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
