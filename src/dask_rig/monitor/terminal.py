"""A status as lines for a terminal."""

from collections.abc import Iterable

from dask_rig.errors import printable
from dask_rig.monitor import activities, wording
from dask_rig.monitor.status import Status
from dask_rig.monitor.table import TEXT_COLUMNS, Table, table_of
from dask_rig.tables import table_lines

_MOST_FAULTS = _MOST_RECENT = 10
# Of a stack, on a screen that must fit: its innermost two frames.
_BRIEF_LINES = 4
_BAR_WIDTH = 10


def lines_of(status: Status, hosts_only: bool = False, height: int | None = None) -> list[str]:
    """To fit a `height`, workers fold into their hosts, and then the last hosts are left out."""
    above = [f"{status['scheduler']}: {wording.headline(status)}"]
    above += _section("Running or waiting", activities.running(status), is_brief=height is not None)
    below = _below(status, height)
    table = table_of(status, most_listed=0) if hosts_only else table_of(status)
    # With a blank line and the headings.
    if height is not None and len(above) + 2 + len(table.rows) + len(below) > height:
        table = table_of(status, most_listed=0)
    lines = [*above, *_lines_of_table(table)]
    if height is not None and len(lines) + len(below) > height:
        below = below if len(below) + 2 <= height else []
        if len(lines) + len(below) > height:
            kept = max(1, height - len(below) - 1)
            lines = [*lines[:kept], f"... and {len(lines) - kept} more lines"]
    return [printable(line, keep="") for line in (*lines, *below)]


def _section(title: str, entries: Iterable[activities.Entry], is_brief: bool) -> list[str]:
    lines = []
    for entry in entries:
        lead = f"{entry.age:>10}  " if entry.age else ""
        if entry.fraction is not None:
            lead = f"[{'#' * int(_BAR_WIDTH * min(1, entry.fraction)):.<{_BAR_WIDTH}}] "
        lines.append(f"  {lead}{entry.text}")
        for detail in entry.details[: 1 if is_brief else None]:
            lines.append(f"      {detail.summary}:")
            lines += [f"        {line}" for line in detail.lines[-_BRIEF_LINES * is_brief :]]
    return ["", f"{title}:", *lines] if lines else []


def _below(status: Status, height: int | None) -> list[str]:
    lines = ["", traffic] if (traffic := wording.traffic_line(status)) else []
    recent, most_faults = list(activities.recent(status))[:_MOST_RECENT], _MOST_FAULTS
    if height is not None:
        recent = [entry._replace(details=()) for entry in recent[: height // 10]]
        most_faults = min(most_faults, height // 6)
    lines += _section("Recent", recent, is_brief=False)
    if faults := wording.fault_lines(status)[: max(1, most_faults)]:
        width = max(len(fault.age) for fault in faults)
        lines += ["", f"{wording.fault_heading(status, len(faults))}:"]
        lines += [f"  {fault.when}  {fault.age:>{width}}  {fault.text}" for fault in faults]
    return lines


def _lines_of_table(table: Table) -> list[str]:
    columns, rows = table
    if not rows:
        return []
    grid = []
    for row in rows:
        name, *rest = (row.cells[column].text for column in columns)
        grid.append([name if row.is_host else f"  {name}", *rest])
    return ["", *table_lines(columns, grid, numbers=set(columns) - set(TEXT_COLUMNS))]
