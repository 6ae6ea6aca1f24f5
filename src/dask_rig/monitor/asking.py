"""Asking a scheduler, any scheduler, for its cluster's status: one request each time."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator
from typing import Any

import dask.config
from dask.utils import format_time
from distributed import connect
from distributed.core import send_recv

from dask_rig.errors import OptionError, RigError
from dask_rig.launch import network
from dask_rig.monitor.status import Status, status_of
from dask_rig.options import Options

_HANDSHAKE_SECONDS = 0.5


async def statuses(
    given: str | None, options: Options, timeout: float
) -> AsyncGenerator[Status, None]:
    """A fresh one for each that is taken, over one connection."""
    security = network.security_of(options)
    address = network.full_scheduler_address(_address(given, options), security, options)
    arguments = security.get_connection_args("client")
    if options.scheduler_sni:
        arguments["server_hostname"] = options.scheduler_sni
    try:
        # distributed's limit leaves out the handshake, which a web server never answers.
        async with asyncio.timeout(timeout + _HANDSHAKE_SECONDS):
            comm = await connect(address, timeout=timeout, **arguments)
    except Exception as error:  # A port that speaks something else can raise nearly anything.
        cause = error.__cause__ or error
        reason = getattr(cause.__cause__, "real_error", None) or str(cause) or "no answer"
        raise RigError(
            f"could not reach a scheduler at {address} within {format_time(timeout)} ({reason}); "
            "check the address (not the dashboard's port) and any TLS files, or raise --timeout"
        ) from error
    try:
        while True:
            yield status_of(address, await _workers(comm, address, timeout))
    finally:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(timeout):
                await comm.close()


async def _workers(comm: Any, address: str, timeout: float) -> Any:
    try:
        async with asyncio.timeout(timeout):
            return (await send_recv(comm, op="identity", n_workers=-1))["workers"]
    except TimeoutError:
        raise RigError(
            f"the scheduler at {address} did not answer within {format_time(timeout)}; "
            "raise --timeout"
        ) from None
    except OSError as error:
        raise RigError(f"the scheduler at {address} has gone") from error
    except Exception as error:
        raise RigError(
            f"{address} does not answer as a scheduler does ({error}); give the scheduler's "
            "address, not a worker's"
        ) from error


def _address(given: str | None, options: Options) -> str:
    if given and options.scheduler_file:
        raise OptionError("give the scheduler's address or --scheduler-file, not both")
    looks_like_a_file = given and (os.path.isfile(given) or given.endswith(".json"))
    if path := given if looks_like_a_file else options.scheduler_file:
        if (address := network.read_scheduler_file(path)) is None:
            raise OptionError(
                f"no scheduler has written its address to {path}; check the path, and that the "
                "scheduler is running"
            )
        return address
    if not (address := given or dask.config.get("scheduler-address", None)):
        raise OptionError(
            "no scheduler address; give one such as tcp://HOST:8786, or --scheduler-file, or set "
            "DASK_SCHEDULER_ADDRESS"
        )
    if str(address).startswith(("http://", "https://")):
        raise OptionError(
            f"{address} is a dashboard; give the scheduler's tcp:// or tls:// address"
        )
    return str(address)
