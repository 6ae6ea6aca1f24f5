"""Reaching the scheduler of a run."""

import asyncio
import concurrent.futures
import contextlib
import ipaddress
import socket
import time
from typing import Any

from distributed import Client, Security
from distributed.comm.addressing import get_address_host

from dask_rig.detached import control
from dask_rig.detached.control import State
from dask_rig.errors import RunError
from dask_rig.options import values
from dask_rig.runs import folder
from dask_rig.runs.folder import Run
from dask_rig.runs.presence import KEYS

# The folder is cheap to read, but the queue is shared by everyone.
_POLL_SECONDS, _LONGEST_REST_SECONDS = 0.25, 30.0


def contact_of(run: Run, state: State) -> tuple[str, Security]:
    """The scheduler's address, and the keys for it."""
    if state.outcome is not None:
        raise RunError(
            f"the run {run.name} has ended ({state.word}); see `dask-rig status {run.name}`"
        )
    attempt, keys = state.attempt, run.read(KEYS)
    if state.word == "waiting" or attempt is None or attempt.address is None or keys is None:
        why = state.detail or "its driver is starting or stopping"
        raise RunError(f"the run {run.name} has no scheduler at present ({why}); try again later")
    if _is_loopback(attempt.address) and attempt.host != socket.gethostname():
        raise RunError(
            f"the scheduler of {run.name} listens only on the loopback of {attempt.host}; log in "
            "there, or start it with --host or --interface"
        )
    return attempt.address, Security(**keys)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(get_address_host(address)).is_loopback
    except ValueError:
        return False


def connect(name: str | int, *, wait: float | str = 0, **options: Any) -> Client:
    """A client of a run's cluster. Closing it leaves the run as it is.

    Parameters
    ----------
    name
        The run's name, or the id of one of its jobs, as `dask-rig list` shows them.
    wait
        How long to wait, as in "10m", for a run whose scheduler has yet to start.
    **options
        For `distributed.Client`.
    """
    run = folder.find(str(name))
    deadline = time.monotonic() + (values.checked("wait", values.duration, wait) or 0)
    rest = _POLL_SECONDS
    with contextlib.suppress(ImportError, ValueError):
        import dask_rig.jobqueue  # noqa: F401  # dask-jobqueue imports only in the main thread.
    while True:
        # In a thread, since a notebook's own has a running event loop.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            state = thread.submit(asyncio.run, control.state_of(run)).result()
        try:
            address, security = contact_of(run, state)
        except RunError:
            if state.outcome is not None or (left := deadline - time.monotonic()) <= 0:
                raise
            time.sleep(min(left, rest := min(1.5 * rest, _LONGEST_REST_SECONDS)))
        else:
            return Client(address, security=security, **options)
