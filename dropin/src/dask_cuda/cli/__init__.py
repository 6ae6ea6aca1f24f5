"""`dask cuda`, whose two commands are also `dask-cuda-worker` and `dask-cuda-config`.

`dask` imports this module on every call, so each command loads only when it is used.
"""

import importlib
from typing import Any

import click

_COMMANDS = ("config", "worker")


def __getattr__(name: str) -> Any:
    if name not in _COMMANDS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"dask_cuda.cli.dask_cuda_{name}").main


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return __getattr__(cmd_name) if cmd_name in _COMMANDS else None


@click.group(name="cuda", cls=_Commands)
def cuda() -> None:
    """dask-cuda's commands, on dask-rig."""
