"""Running the user's script so that nothing it starts outlives it, or us."""

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from dask_rig.process import interpreter, trees

_LAUNCHER_CHECK_SECONDS = 0.25
# The guard ignores the usual signals, which a terminal sends to the script directly.
_RELAYED = {signal.SIGUSR1: signal.SIGINT, signal.SIGUSR2: signal.SIGTERM}


def run_guarded(
    command: Sequence[str], environ: Mapping[str, str], on_signal: Callable[[int], None]
) -> int:
    """Returns the exit status as a shell would give it. `on_signal` comes before the script's."""
    call = interpreter.python_command(__name__, "guard", [os.getpid(), list(command)])
    # Blocked until the guard has handlers for them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED)
    try:
        process = subprocess.Popen(call, env=environ)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def relay(signum: int, _: object) -> None:
        on_signal(signum)
        if signum == signal.SIGTERM:
            process.send_signal(signal.SIGUSR2)
        elif not _is_in_foreground():
            process.send_signal(signal.SIGUSR1)

    previous = {signum: signal.signal(signum, relay) for signum in _RELAYED.values()}
    try:
        return shell_status(process.wait())
    finally:
        for signum, handler in previous.items():
            signal.signal(signum, handler)


def guard(launcher: int, command: list[str]) -> NoReturn:
    trees.outlast_signals()
    trees.adopt_orphans()
    watch = trees.ChildWatch()
    own_pid = os.getpid()

    def prepare() -> None:
        trees.die_with_parent(own_pid)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _RELAYED)

    script = subprocess.Popen(command, preexec_fn=prepare)
    for signum in _RELAYED:
        signal.signal(signum, lambda got, _: trees.kill(script.pid, _RELAYED[got]))  # type: ignore[index]
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _RELAYED)
    codes: dict[int, int] = {}
    while script.pid not in codes and os.getppid() == launcher:
        select.select([watch], [], [], _LAUNCHER_CHECK_SECONDS)
        codes = watch.reap()
    trees.kill_descendants(watch, codes)
    os._exit(shell_status(codes.get(script.pid, -signal.SIGKILL)))


def shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code


def _is_in_foreground() -> bool:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            return os.tcgetpgrp(stream.fileno()) == os.getpgrp()
    return False
