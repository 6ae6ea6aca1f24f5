"""The `dask-rig` command, also `dask rig`. Each subcommand loads only when it is used."""

import importlib
import sys

import click

from dask_rig import __version__

_COMMANDS = (
    "worker",
    "run",
    "submit",
    "list",
    "logs",
    "cancel",
    "plan",
    "probe",
    "status",
    "stacks",
    "doctor",
    "cloud",
)
_LACKING = () if sys.platform == "linux" else ("worker", "submit", "probe", "doctor")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name in _COMMANDS if name not in _LACKING]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        if cmd_name in _LACKING:
            from dask_rig.errors import needs_linux

            raise click.UsageError(needs_linux(f"`dask-rig {cmd_name}`"))
        command: click.Command = importlib.import_module(f"dask_rig.cli.{cmd_name}").main
        return command


@click.group(name="rig", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="dask-rig")
def main() -> None:
    """Turn this machine into the right Dask workers."""
