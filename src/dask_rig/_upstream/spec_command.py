"""`dask spec` answers SIGTERM and SIGINT alike, by calling `close`, and does not say which came."""

import signal
import threading
from types import FrameType

from dask_rig._upstream import patches

_was_terminated = threading.Event()


def listen_for_sigterm() -> None:
    """Only where Dask's own handler is in place, which still runs."""
    usual = signal.getsignal(signal.SIGTERM)
    is_dasks = getattr(usual, "__module__", None) == "distributed._signals"
    if not (is_dasks and callable(usual) and threading.current_thread() is threading.main_thread()):
        return

    def note(signum: int, frame: FrameType | None) -> None:
        _was_terminated.set()
        usual(signum, frame)

    patches.apply(patches.SPEC_SIGTERM)
    signal.signal(signal.SIGTERM, note)


def was_terminated() -> bool:
    return _was_terminated.is_set()
