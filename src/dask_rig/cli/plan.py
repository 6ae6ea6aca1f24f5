"""`dask-rig plan`."""

import json
import os
import shutil
import sys
from typing import Any

import click

from dask_rig.cli.command import RigCommand
from dask_rig.cli.flags import given_flags, worker_flags
from dask_rig.cli.reporting import plain_reports
from dask_rig.errors import printable
from dask_rig.machine import probe
from dask_rig.machine.description import example_names, load_machine
from dask_rig.machine.packages import refuse_missing_packages
from dask_rig.options import resolve
from dask_rig.planning import Plan, library_threads, plan
from dask_rig.planning.table import NUMBER_COLUMNS, rows_of
from dask_rig.tables import table_lines


@click.command(name="plan", cls=RigCommand)
@click.argument("scheduler", required=False, expose_value=False)
@click.option(
    "--machine",
    metavar="FILE",
    help=f"Plan for a description from `probe`, or an example: {', '.join(example_names())}.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@worker_flags()
def main(machine: str | None, as_json: bool, **flags: Any) -> None:
    """Show what `worker` would start with these options, and why."""
    with plain_reports():
        options = resolve(given_flags(flags))
        planned = plan(probe() if machine is None else load_machine(machine), options)
        if machine is None:
            planned = library_threads.yielding_to(os.environ, planned)
            for slot in planned:
                refuse_missing_packages(slot.options, bool(slot.gpus))
    if as_json:
        click.echo(
            json.dumps({"workers": [slot.describe(hide_env=True) for slot in planned]}, indent=2)
        )
    else:
        _print_table(planned)
    for note in planned.notes:
        click.echo(f"- {printable(note)}", err=as_json)
    for warning in planned.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)


def _print_table(planned: Plan) -> None:
    rows = rows_of(planned)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    cells = [list(row.values()) for row in rows]
    click.echo("\n".join(table_lines(list(rows[0]), cells, NUMBER_COLUMNS, width)) + "\n")
