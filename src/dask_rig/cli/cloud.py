"""`dask-rig cloud`."""

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import click

from dask_rig.cli.command import RigCommand
from dask_rig.cli.reporting import plain_reports
from dask_rig.errors import LaunchError, OptionError
from dask_rig.tables import table_lines

if TYPE_CHECKING:
    from dask_rig.cloud.inventory import Found

_JSON_VERSION = 1
_WHERE = [
    click.option(
        "--provider",
        "clouds",
        type=click.Choice(["aws", "gcp", "azure"]),
        multiple=True,
        help="Default: those that another flag names, or else that your Dask config does.",
    ),
    click.option("--region", help="On AWS."),
    click.option("--project", help="On GCP. Every zone is looked in."),
    click.option("--subscription", help="On Azure."),
    click.option("--resource-group", help="On Azure. Default: the configured one, or all."),
]


def _where_flags(command: Callable[..., None]) -> Callable[..., None]:
    for flag in reversed(_WHERE):
        command = flag(command)
    return command


@click.group(name="cloud")
def main() -> None:
    """Find and end the VMs that cloud clusters have left."""


@main.command(name="list", cls=RigCommand)
@_where_flags
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_vms(clouds: tuple[str, ...], as_json: bool, **where: str | None) -> None:
    """List every VM that dask-rig made, whoever ran it."""
    with plain_reports():
        from dask_rig.cloud import inventory

        found = inventory.find(clouds, where)
    if as_json:
        click.echo(json.dumps({"version": _JSON_VERSION, "vms": _rows(found)}, indent=2))
    else:
        _show(found)


@main.command(cls=RigCommand)
@click.argument("clusters", nargs=-1, metavar="[CLUSTER]...")
@_where_flags
@click.option("--all", "everything", is_flag=True, help="Every cluster, other people's too.")
@click.option("--yes", is_flag=True, help="With --all, do not ask first.")
def terminate(
    clusters: tuple[str, ...],
    clouds: tuple[str, ...],
    everything: bool,
    yes: bool,
    **where: str | None,
) -> None:
    """End these clusters' VMs, with their disks and addresses."""
    with plain_reports():
        if bool(clusters) == everything:
            raise OptionError("name clusters as `dask-rig cloud list` shows them, or give --all")
        from dask_rig.cloud import inventory

        found = [f for f in inventory.find(clouds, where) if everything or f[1].cluster in clusters]
        if unknown := set(clusters) - {listed.cluster for _, listed in found}:
            raise OptionError(f"{min(unknown)} has no VMs here; see `dask-rig cloud list`")
        _show(found)
        if found and everything and not yes:
            click.confirm("Terminate all of these?", abort=True)
        errors = [str(error) for error in inventory.end(found) if error]
        if found:
            click.echo(f"Terminated {len(found) - len(errors)} of {len(found)}.")
        if errors:
            raise LaunchError("\n".join(errors))


def _rows(found: "Sequence[Found]") -> list[dict[str, str]]:
    return [{"provider": provider.name, **listed._asdict()} for provider, listed in found]


def _show(found: "Sequence[Found]") -> None:
    if not (rows := _rows(found)):
        click.echo("There are no VMs of dask-rig's here.")
        return
    columns = [name.upper() for name in rows[0]]
    click.echo("\n".join(table_lines(columns, [list(row.values()) for row in rows])))
