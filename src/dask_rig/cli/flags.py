"""Command-line flags, derived from the options' declarations."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import click

from dask_rig.options import values
from dask_rig.options.flags import option_settings

Command = TypeVar("Command", bound=Callable[..., Any])


def worker_flags(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Like a stack of `click.option` decorators, one for each option."""

    def decorate(command: Command) -> Command:
        for flags, settings in reversed(option_settings(without)):
            command = click.option(*flags, **settings)(command)
        return command

    return decorate


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None and value != ()}


def _seconds(context: click.Context, parameter: click.Parameter, text: str) -> float:
    with contextlib.suppress(ValueError):
        if seconds := values.duration(text):
            return seconds
    raise click.BadParameter(f"expected a time above 0, such as 5s, not {text!r}")


def time_flag(flag: str, default: str, help: str) -> Callable[[Command], Command]:
    help = f"{help} Default: {default}."
    return click.option(flag, default=default, metavar="TIME", callback=_seconds, help=help)
