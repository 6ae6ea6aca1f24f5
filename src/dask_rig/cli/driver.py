"""What the driver's job of a submitted run executes: `python -m dask_rig.cli.driver RUN N`."""

import sys
from pathlib import Path

import click

from dask_rig.cli.command import RigCommand, forget_working_directory
from dask_rig.cli.reporting import plain_reports
from dask_rig.runs.folder import Run


@click.command(cls=RigCommand)
@click.argument("folder", type=Path)
@click.argument("number", type=int)
def main(folder: Path, number: int) -> None:
    forget_working_directory()
    from dask_rig.detached.driver import Driver

    with plain_reports():
        sys.exit(Driver(Run(folder), number).main())


if __name__ == "__main__":
    main()
