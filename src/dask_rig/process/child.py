"""A keeper's child from its first instruction to its exit: a worker, or a rank."""

import os
import pickle
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from dask_rig.process import shutdown
from dask_rig.process.channel import Channel
from dask_rig.process.inheritance import renew_random_state
from dask_rig.process.messages import FORK
from dask_rig.process.shared_page import SharedPage

_keeper: list[socket.socket] = []


def run(
    own_end: int, page: SharedPage, requests: socket.socket, set_by_imports: dict[str, str]
) -> NoReturn:
    status, _keeper[:] = 1, [requests]
    try:
        parent = Channel(socket.socket(fileno=own_end))
        if start := parent.receive():
            start.inheritance.adopt(set_by_imports)
            renew_random_state()
            status = pickle.loads(start.main)(parent, page)
    except BaseException:
        traceback.print_exc()
    finally:
        shutdown.exit_now(status)


def ask_keeper_to_fork(descriptors: Sequence[int]) -> None:
    """For another keeper and its child, since a fork of this process could not use CUDA."""
    socket.send_fds(_keeper[0], [FORK], descriptors)


def on_sigterm(action: Callable[[], object]) -> None:
    """Its keeper hears of the signal too. Forked children get the default action back."""
    handler = lambda *_: action()  # noqa: E731
    signal.signal(signal.SIGTERM, handler)
    _show_signals_to_keeper()

    def restore_default() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    # Blocked across the fork, or a child terminated at once would miss its signal.
    saved = threading.local()

    def block() -> None:
        saved.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, saved.mask)

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_default)


def _show_signals_to_keeper() -> None:
    """Python's own handler writes each one's number there at once, with no need of the GIL."""
    requests = _keeper[0]
    requests.setblocking(False)
    if (taken := signal.set_wakeup_fd(requests.fileno(), warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(taken)  # By an event loop that a preload gave a signal handler.
    else:
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
