"""`dask cuda config`."""

import asyncio
from typing import Any

import click
import dask.config

from dask_rig.cli.flags import given_flags, worker_flags
from dask_rig.cli.reporting import plain_reports
from dask_rig.errors import LaunchError, OptionError
from dask_rig.options import DECLARATIONS, Options, resolve
from dask_rig.options.conflicts import TLS_FILES

_ANSWER_SECONDS = 60


@click.command(name="config")
@click.argument("scheduler", required=False)
@click.argument("preload_argv", nargs=-1, expose_value=False, metavar="")
@worker_flags(without=DECLARATIONS.keys() - {"scheduler_file", *TLS_FILES})
def main(scheduler: str | None, **flags: Any) -> None:
    """Print a running cluster's settings."""
    from distributed import Client

    from dask_cuda.utils.configuration import print_settings, settings_of_cluster
    from dask_rig.launch import network

    with plain_reports():
        options = resolve(given_flags(flags))
        security = network.security_of(options)
        address = network.full_scheduler_address(_address(scheduler, options), security, options)

        async def ask() -> dict[str, Any]:
            await network.wait_for_scheduler(address, security, options)
            async with Client(address, security=security, asynchronous=True) as client:
                return await asyncio.wait_for(settings_of_cluster(client), _ANSWER_SECONDS)

        try:
            print_settings(asyncio.run(ask()))
        except TimeoutError:
            raise LaunchError(
                f"the cluster at {address} did not answer in {_ANSWER_SECONDS} s; see its logs"
            ) from None


def _address(given: str | None, options: Options) -> str:
    from dask_rig.launch.network import read_scheduler_file

    if options.scheduler_file and not given:
        if address := read_scheduler_file(options.scheduler_file):
            return address
        raise OptionError(f"{options.scheduler_file} holds no scheduler's address; check the path")
    if address := given or dask.config.get("scheduler-address", None):
        return str(address)
    raise OptionError(
        "no scheduler was named; give its address or --scheduler-file, or set "
        "DASK_SCHEDULER_ADDRESS"
    )
