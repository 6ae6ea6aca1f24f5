"""What all the commands do alike in reading their arguments."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import click

from dask_rig.cli.reporting import as_failure
from dask_rig.errors import OptionError
from dask_rig.options import config
from dask_rig.options.declarations import Use, names_for
from dask_rig.options.flags import FlagParser


class RigCommand(FlagParser):
    """A malformed config gets one line, and secrets leave the process's command line."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _blaming_the_config():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        _hide_from_ps(ctx.params)
        with _blaming_the_config():
            return super().invoke(ctx)


def forget_working_directory() -> None:
    """`python -m` searches it first, but a submitted run must import from its snapshot."""
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        del sys.path[0]


def _hide_from_ps(given: Mapping[str, Any]) -> None:
    """Every user of a host can read a command line, and ours may last for days."""
    secrets: list[str] = []
    for value in filter(None, map(given.get, (*names_for(Use.SECRET), "prologue"))):
        secrets += [value] if isinstance(value, str) else value
    shown = [
        "***" if word in secrets or word.partition("=")[2] in secrets else word
        for word in sys.orig_argv
    ]
    if shown != sys.orig_argv:
        os.environ.setdefault("SPT_NOENV", "1")  # Or it would overwrite /proc/PID/environ too.
        from setproctitle import setproctitle

        setproctitle(" ".join(shown))


@contextlib.contextmanager
def _blaming_the_config() -> Iterator[None]:
    """Dask is imported late and in many places, so it is asked only once something has failed."""
    try:
        try:
            yield
        except (click.exceptions.Exit, click.Abort):
            raise
        except Exception:
            config.load()
            raise
    except OptionError as error:
        raise as_failure(error) from None
