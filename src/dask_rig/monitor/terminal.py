"""A status as lines for a terminal."""

from dask_rig.errors import printable
from dask_rig.monitor import wording
from dask_rig.monitor.status import Status
from dask_rig.monitor.table import TEXT_COLUMNS, Table, table_of
from dask_rig.tables import table_lines

_MOST_FAULTS = 10


def lines_of(status: Status, hosts_only: bool = False, height: int | None = None) -> list[str]:
    """To fit a `height`, workers fold into their hosts, and then the last hosts are left out."""
    above = [f"{status['scheduler']}: {wording.headline(status)}", *wording.activity_lines(status)]
    below = _below(status, _MOST_FAULTS if height is None else min(_MOST_FAULTS, height // 6))
    table = table_of(status, () if hosts_only else None)
    # With a blank line and the headings.
    if height is not None and len(above) + 2 + len(table.rows) + len(below) > height:
        table = table_of(status, ())
    lines = [*above, *_lines_of_table(table)]
    if height is not None and len(lines) + len(below) > height:
        below = below if len(below) + 2 <= height else []
        if len(lines) + len(below) > height:
            kept = max(1, height - len(below) - 1)
            lines = [*lines[:kept], f"... and {len(lines) - kept} more lines"]
    return [printable(line, keep="") for line in (*lines, *below)]


def _below(status: Status, most_faults: int) -> list[str]:
    lines = ["", traffic] if (traffic := wording.traffic_line(status)) else []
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
