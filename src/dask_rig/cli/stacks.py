"""`dask-rig stacks`."""

import asyncio
from typing import Any

import click

from dask_rig.cli.command import RigCommand
from dask_rig.cli.flags import given_flags, time_flag, worker_flags
from dask_rig.cli.reporting import plain_reports
from dask_rig.errors import printable
from dask_rig.options import DECLARATIONS, resolve
from dask_rig.options.declarations import Use, names_for


@click.command(name="stacks", cls=RigCommand)
@click.argument("address", metavar="[NAME|ADDRESS]", required=False)
@click.option("--all-threads", is_flag=True, help="Also show the other threads of each rank.")
@time_flag("--timeout", "20s", "How long to wait for the scheduler.")
@worker_flags(without=DECLARATIONS.keys() - names_for(Use.CONNECT))
def main(address: str | None, all_threads: bool, timeout: float, **flags: Any) -> None:
    """Show where in its code each rank and each step is now.

    Like stacks are grouped, and the smallest group comes first.
    NAME and ADDRESS are as for `status`.
    """
    from dask_rig.cli.targets import scheduler_of
    from dask_rig.monitor.status_client import stacks

    with plain_reports():
        address, options = scheduler_of(address, resolve(given_flags(flags)))
        sections = asyncio.run(stacks(address, options, timeout, all_threads))
    click.echo(printable("\n\n".join(sections)) or "No rank or step is running.")
