"""`dask-rig list`."""

import asyncio
import json

import click

from dask_rig.cli.command import RigCommand
from dask_rig.cli.reporting import logger, plain_reports
from dask_rig.detached import control, views
from dask_rig.errors import RunError
from dask_rig.runs import folder

_MOST_ENDED = 20


@click.command(name="list", cls=RigCommand)
@click.option("--all", "every", is_flag=True, help=f"Not only the last {_MOST_ENDED} that ended.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def main(every: bool, as_json: bool) -> None:
    """List your runs, the latest first."""
    found, ended = [], 0
    with plain_reports():
        for run in folder.all_runs():
            try:
                state = asyncio.run(control.state_of(run))
            except RunError as error:
                logger.warning("%s", error)
                continue
            ended += state.outcome is not None
            if every or state.outcome is None or ended <= _MOST_ENDED:
                found.append((run, state))
        if as_json:
            click.echo(json.dumps([views.as_json(*each) for each in found], indent=2))
        elif found:
            click.echo("\n".join(views.listing(found)))
        else:
            click.echo(f"There are no runs in {folder.root()}. `dask-rig submit` starts one.")
