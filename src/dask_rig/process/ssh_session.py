"""A process started over SSH lives only as long as its standard input does.

The first line holds its settings, which keeps keys off command lines and disks. After
that the other end sends a byte now and then, since sshd may never notice a dead network.
"""

import os
import select
import signal
import sys
import threading
import time

from dask_rig.errors import LaunchError

#: The line with which it says that it has its settings. What came before is its shell's.
GREETING = "dask-rig has started"
#: Begins the line in which a scheduler says where it listens.
ANSWER = "dask-rig answers: "
BEAT_SECONDS = 10.0
_SILENCE_SECONDS = 120.0
_CLOSING_SECONDS = 5.0


def attach() -> str:
    """Returns the first line. When the input ends, this process is interrupted."""
    received = b""
    while b"\n" not in received:
        if not (more := _read()):
            raise LaunchError("the connection ended before the settings had arrived")
        received += more
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_follow, name="dask-rig-ssh-session", daemon=True).start()
    print(GREETING, flush=True)
    return received.partition(b"\n")[0].decode()


def _read() -> bytes:
    descriptor = sys.stdin.fileno()
    try:
        is_ready = select.select([descriptor], [], [], _SILENCE_SECONDS)[0]
        return os.read(descriptor, 65536) if is_ready else b""
    except OSError:
        return b""


def _follow() -> None:
    while _read():
        pass
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_CLOSING_SECONDS)
    os._exit(1)  # The keepers end their trees.
