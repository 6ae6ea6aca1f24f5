"""Command-line flags, derived from the options' declarations."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import click

from dask_rig.options.declarations import DECLARATIONS, flags_of

Command = TypeVar("Command", bound=Callable[..., Any])


def worker_flags(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Values stay text, and unset flags None, so that one parser and the config apply."""

    def decorate(command: Command) -> Command:
        for name, declaration in reversed(DECLARATIONS.items()):
            flags = flags_of(name)
            if not flags or name in without:
                continue
            help = declaration.help
            if declaration.default is not None:
                shown = {"True": "on", "False": "off"}.get(str(declaration.default))
                help += f" Default: {shown or declaration.default}."
            settings: dict[str, Any] = {"help": help, "default": None}
            if declaration.metavar is not None:
                settings.update(metavar=declaration.metavar, multiple=declaration.repeatable)
            command = click.option(*flags, name, **settings)(command)
        return command

    return decorate


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None and value != ()}
