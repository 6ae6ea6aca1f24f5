"""Catching the signals by which a queue warns a job of its end."""

import asyncio
import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Collection
from typing import Any

_NOT_FOR_WARNINGS = ("KILL", "STOP", "CONT", "CHLD", "ALRM", "SEGV", "BUS", "FPE", "ILL", "PIPE")
_IDLE_STEP = "srun --job-name=dask-rig-watch --overlap -N1 -n1 --mpi=none sleep infinity"
_POLL_SECONDS = 0.5


def warning_signal(value: Any) -> signal.Signals:
    word = str(value).strip().upper().removeprefix("SIG")
    with contextlib.suppress(KeyError, ValueError):
        found = signal.Signals(int(word)) if word.isdigit() else signal.Signals[f"SIG{word}"]
        if found.name.removeprefix("SIG") not in _NOT_FOR_WARNINGS:
            return found
    raise ValueError("expected a signal that a job can catch as a warning, such as USR1")


def keep_from_children(warnings: Collection[signal.Signals]) -> None:
    """LSF signals every process of a job, and a worker that died of it could hand nothing over.

    Children inherit the signals that the main thread blocks. One other thread stays open to them,
    which is enough for Python to run this process's handlers. Workers deal with SIGTERM themselves.
    """
    if others := set(warnings) - {signal.SIGTERM}:
        threading.Thread(target=threading.Event().wait, name="signals", daemon=True).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, others)


async def watch_steps(
    warnings: Collection[signal.Signals], on_warning: Callable[[signal.Signals], None]
) -> None:
    """Slurm announces a pre-emption only to a job's steps, so an idle step listens for us."""
    if "SLURM_JOB_ID" not in os.environ or "SLURM_STEP_ID" in os.environ:
        return
    nowhere = subprocess.DEVNULL
    try:
        step = subprocess.Popen(_IDLE_STEP.split(), stdin=nowhere, stderr=nowhere)
    except OSError:  # In a container. The cluster still sees the job's end time move.
        return
    try:
        while step.poll() is None:
            await asyncio.sleep(_POLL_SECONDS)
    finally:
        step.terminate()
    for warning in warnings:
        if step.returncode in (128 + warning, -warning):
            on_warning(warning)
