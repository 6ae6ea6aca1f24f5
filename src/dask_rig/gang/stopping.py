"""Inside a rank: the notice to stop, and how the ranks agree on one step to stop at.

Each rank counts its calls of `should_stop`. At a notice it tells the scheduler that count, and its
next call waits for the answer, which is one more than the highest count. No rank can have passed
that call, so all stop at it. Until a notice, a call sends nothing and waits for nobody.
"""

import contextlib
import signal
import socket
import threading
from collections.abc import Callable


class Stopping:
    def __init__(self) -> None:
        self.has_notice = False
        self._changed = threading.Condition()
        self._calls = 0
        self._is_agreeing = False
        self._stop_at: int | None = None

    def should_stop(self) -> bool:
        with self._changed:
            # The scheduler ends the rank when its time to stop is over.
            self._changed.wait_for(lambda: not self._is_agreeing)
            self._calls += 1
            return self._stop_at is not None and self._calls >= self._stop_at

    def take_notice(self) -> int:
        """Returns the number of calls so far."""
        with self._changed:
            self.has_notice = self._is_agreeing = True
            return self._calls

    def stop_at(self, call: int) -> None:
        with self._changed:
            self._stop_at, self._is_agreeing = call, False
            self._changed.notify_all()


class SigtermWatch:
    """Sees SIGTERM even when a library has taken over its handler, as some do to stop training."""

    def __init__(self, on_sigterm: Callable[[], None]) -> None:
        self._on_sigterm, self._reading = on_sigterm, threading.Lock()
        self._numbers, self._written = socket.socketpair()
        self._numbers.setblocking(False)
        self._written.setblocking(False)
        signal.set_wakeup_fd(self._written.fileno(), warn_on_full_buffer=False)

    def fileno(self) -> int:
        return self._numbers.fileno()

    def check(self) -> None:
        """When this returns, `on_sigterm` has run for any signal that a handler has seen."""
        with self._reading, contextlib.suppress(BlockingIOError):
            if signal.SIGTERM in self._numbers.recv(65536):
                self._on_sigterm()
