"""`dask-rig status`."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from dask_rig.cli.command import RigCommand
from dask_rig.cli.flags import given_flags, time_flag, worker_flags
from dask_rig.cli.reporting import plain_reports
from dask_rig.options import DECLARATIONS, resolve
from dask_rig.options.declarations import Use, names_for

if TYPE_CHECKING:
    from rich.text import Text

    from dask_rig.detached.following import RunView
    from dask_rig.monitor.status import Status

_GRACE_SECONDS = 3.0


@click.command(name="status", cls=RigCommand)
@click.argument("address", metavar="[NAME|ADDRESS]", required=False)
@click.option("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line each time.")
@click.option("--hosts", "hosts_only", is_flag=True, help="List hosts, without their workers.")
@time_flag("--interval", "2s", "The time between updates.")
@time_flag("--timeout", "10s", "How long to wait for the scheduler.")
@worker_flags(without=DECLARATIONS.keys() - names_for(Use.CONNECT))
def main(
    address: str | None,
    watch: bool,
    as_json: bool,
    hosts_only: bool,
    interval: float,
    timeout: float,
    **flags: Any,
) -> None:
    """Show what a cluster's hosts, workers and GPUs are doing.

    NAME is a run's, or the id of one of its jobs; of a run that has ended, this says how.
    ADDRESS is a scheduler's, or its scheduler file. Default: DASK_SCHEDULER_ADDRESS.
    """
    from dask_rig.cli.targets import run_named
    from dask_rig.detached.following import RunView, views_of
    from dask_rig.monitor.status_client import statuses

    async def follow(show: Callable[["Status | RunView"], None]) -> None:
        options, run = resolve(given_flags(flags)), run_named(address)
        source: AsyncGenerator[Status | RunView, None]
        source = views_of(run, options, timeout) if run else statuses(address, options, timeout)
        async with contextlib.aclosing(source):
            async for status in source:
                show(status)
                if not watch or (isinstance(status, RunView) and status.state.outcome):
                    return
                await asyncio.sleep(interval)

    ends_it = [KeyboardInterrupt] if watch else []
    with (
        plain_reports(),
        contextlib.suppress(*ends_it),
        _output(watch, as_json, hosts_only, interval) as show,
    ):
        asyncio.run(follow(show))


@contextlib.contextmanager
def _output(
    watch: bool, as_json: bool, hosts_only: bool, interval: float
) -> Iterator[Callable[["Status | RunView"], None]]:
    from rich.console import Console
    from rich.live import Live

    from dask_rig.detached.following import as_json_fields, lines_of

    console = Console()
    if as_json:
        # An activity's fields may hold what msgpack takes and JSON does not, such as bytes.
        settings: Any = {"indent": None if watch else 2, "default": repr, "skipkeys": True}
        yield lambda status: click.echo(json.dumps(as_json_fields(status), **settings))
    elif watch and console.is_terminal and not console.is_dumb_terminal:
        screen = _Screen(old_after=interval + _GRACE_SECONDS)
        # It also redraws by itself, to warn while the scheduler keeps us waiting.
        with Live(console=console, get_renderable=screen.text, refresh_per_second=1) as live:

            def redraw(status: "Status | RunView") -> None:
                screen.fill(lines_of(status, hosts_only, console.height - 2))
                live.refresh()

            yield redraw
    else:
        yield lambda status: click.echo("\n".join(lines_of(status, hosts_only)) + "\n" * watch)


class _Screen:
    def __init__(self, old_after: float) -> None:
        self._old_after = old_after
        self.fill([])

    def fill(self, lines: list[str]) -> None:
        self._lines, self._filled_at = lines, time.monotonic()

    def text(self) -> "Text":
        from rich.text import Text

        from dask_rig.monitor.wording import span

        text = Text("\n".join(self._lines), no_wrap=True, overflow="ellipsis")
        if self._lines and (age := time.monotonic() - self._filled_at) > self._old_after:
            text.append(f"\nWaiting for the scheduler. These figures are {span(age)} old.", "red")
        return text
