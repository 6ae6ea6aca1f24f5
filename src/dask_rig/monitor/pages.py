"""A status as HTML. Templates escape everything, since workers' names are users' text."""

import functools
import math
from collections.abc import Sequence
from html import escape
from typing import Any
from urllib.parse import urlencode

import jinja2

from dask_rig.monitor import activities, plots, wording
from dask_rig.monitor.status import Status
from dask_rig.monitor.table import TEXT_COLUMNS, Row, View, table_of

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
    templates.filters.update(hex=_hex)
    return templates


def _hex(text: str) -> str:
    """For an element's id."""
    return text.encode(errors="replace").hex()


def _link(view: View) -> str:
    query = [("host", host) for host in sorted(view.opened)]
    if (view.sort, view.is_descending) != (View().sort, False):
        query.append(("sort", "-" * view.is_descending + view.sort))
    return f"?{urlencode(query + [('filter', view.filter)] * bool(view.filter))}"


def render(template: str, status: Status, view: View | None = None, **more: Any) -> str:
    """`view` is for the dashboard, where the table has controls."""
    totals = status["totals"]
    columns, rows = table_of(status, view, MOST_LISTED if len(status["hosts"]) > 1 else math.inf)
    faults = wording.fault_lines(status)
    is_short = (
        totals["workers"] < totals["planned_workers"] or totals["gpus"] < totals["planned_gpus"]
    )
    return (
        _templates()
        .get_template(template)
        .render(
            headline=wording.headline(status),
            is_troubled=is_short or wording.count_silent(status),
            traffic=wording.traffic_line(status),
            running=list(activities.running(status)),
            recent=list(activities.recent(status)),
            view=view,
            faults=faults,
            fault_heading=wording.fault_heading(status, len(faults)),
            columns=columns,
            rows_html="".join(_row_html(row, columns, view) for row in rows),
            **more,
        )
    )


def _row_html(row: Row, columns: Sequence[str], view: View | None) -> str:
    """Written here, since a template is slow over thousands of cells."""
    kind, name = "host" if row.is_host else "worker", escape(row.name)
    if view and row.is_open is not None:
        link = escape(_link(view._replace(opened={*view.opened} ^ {row.name})))
        name = f'<a href="{link}" aria-expanded="{str(row.is_open).lower()}">{name}</a>'
    cells = [f'<td class="text">{name}</td>', *(_cell_html(row, each) for each in columns[1:])]
    if row.is_missing:
        # Its reason takes the place of the figures that it lacks, where a phone shows it.
        first, end = 1 + ("GPU" in columns), columns.index("Restarts")
        reason = escape(row.cells["Notes"].text)
        cells[first:end] = [f'<td class="text" colspan="{end - first}">{reason}</td>']
        cells[-1] = "<td></td>"
    # An update finds each row by its id. A notebook may show several tables, so it has none.
    identity = f' id="{kind}-{_hex(row.name)}"' if view else ""
    return f'<tr{identity} class="{f"{kind} {row.mark}".strip()}">{"".join(cells)}</tr>'


def _cell_html(row: Row, column: str) -> str:
    text, fraction, _ = row.cells[column]
    bar = "" if fraction is None else f' style="background-size: {fraction:.1%} 1.2em"'
    return f'<td class="{"text" if column in TEXT_COLUMNS else "number"}"{bar}>{escape(text)}</td>'
