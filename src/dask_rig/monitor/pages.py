"""A status as HTML. Templates escape everything, since workers' names are users' text."""

import functools
from collections.abc import Collection
from typing import Any

import jinja2

from dask_rig.monitor import plots
from dask_rig.monitor.status import Status
from dask_rig.monitor.table import TEXT_COLUMNS, gang_lines, headline, table_of

#: Above this many workers, they are folded into their hosts.
MOST_LISTED = 64


@functools.cache
def _templates() -> jinja2.Environment:
    # Dask's own come second, for the frame and navigation bar of its dashboard.
    packages = [("dask_rig.monitor", "templates"), ("distributed.http", "templates")]
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(*package) for package in packages])
    templates = jinja2.Environment(
        loader=loader, autoescape=True, auto_reload=False, trim_blocks=True, lstrip_blocks=True
    )
    templates.globals.update(text_columns=TEXT_COLUMNS, width=plots.WIDTH, height=plots.HEIGHT)
    return templates


def render(template: str, status: Status, opened: Collection[str] = (), **more: Any) -> str:
    is_folded = status["totals"]["workers"] > MOST_LISTED and len(status["hosts"]) > 1
    return (
        _templates()
        .get_template(template)
        .render(
            headline=headline(status),
            gangs=list(gang_lines(status)),
            table=table_of(status, opened if is_folded else None),
            is_folded=is_folded,
            **more,
        )
    )
