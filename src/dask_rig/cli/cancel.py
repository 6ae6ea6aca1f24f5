"""`dask-rig cancel`."""

import asyncio

import click

from dask_rig.cli.command import RigCommand
from dask_rig.cli.reporting import plain_reports
from dask_rig.detached import control
from dask_rig.runs import folder


@click.command(name="cancel", cls=RigCommand)
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def main(names: tuple[str, ...]) -> None:
    """End a run and all its jobs. NAME may be the id of one of those."""
    with plain_reports():
        for run in list(map(folder.find, names)):
            earlier = asyncio.run(control.state_of(run)).outcome
            outcome = asyncio.run(control.cancel(run))
            if earlier or outcome.state != "cancelled":
                click.echo(f"{run.name} had already ended ({outcome.state}).")
            else:
                click.echo(f"Cancelled {run.name}.")
