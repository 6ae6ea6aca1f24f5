"""A status as sentences, the same in a terminal, on the dashboard and in a notebook."""

import time
from typing import NamedTuple

from dask.utils import format_bytes

from dask_rig.monitor.status import Status
from dask_rig.monitor.worker_metrics import TIERS
from dask_rig.planning.records import counted

_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


class FaultLine(NamedTuple):
    number: int
    when: str
    age: str
    text: str


def headline(status: Status) -> str:
    totals = status["totals"]
    if not totals["planned_workers"]:
        return "no workers"
    text = out_of(totals["workers"], totals["planned_workers"], "worker")
    if totals["planned_gpus"]:
        text += f" with {out_of(totals['gpus'], totals['planned_gpus'], 'GPU')}"
    hosts = status["hosts"]
    text += f" on {out_of(sum(bool(host['workers']) for host in hosts), len(hosts), 'host')}"
    if silent := count_silent(status):
        text += f", {silent} silent"
    tiers = [tier for tier in TIERS if totals["planned_gpus"] or tier != "device"]
    stored = ", ".join(f"{format_bytes(totals['stored'][tier])} on {tier}" for tier in tiers)
    return f"{text}; {stored}"


def count_silent(status: Status) -> int:
    return sum(each["state"] == "silent" for host in status["hosts"] for each in host["workers"])


def out_of(present: int, planned: int, noun: str) -> str:
    return f"{f'{present} of ' * (present != planned)}{counted(planned, noun)}"


def traffic_line(status: Status) -> str:
    totals, parts = status["totals"], []
    if routes := [(route, size) for route, size in sorted(totals["received"].items()) if size]:
        sizes = (f"{format_bytes(size)} by {route}" for route, size in routes)
        parts.append(f"Received {', '.join(sizes)}")
    if totals["kept"]:
        parts.append(f"{format_bytes(totals['kept'])} of freed memory kept for reuse")
    return "; ".join(parts)


def fault_heading(status: Status, shown: int) -> str:
    total = sum(status["fault_counts"].values())
    return counted(total, "fault") if shown == total else f"The latest {shown} of {total} faults"


def fault_lines(status: Status) -> list[FaultLine]:
    now = status["time"]
    return [
        FaultLine(
            fault["number"],
            moment(fault["time"], now),
            f"{span(now - fault['time'])} ago",
            first_line(fault["text"]),
        )
        for fault in status["faults"]
    ]


def moment(then: float, now: float) -> str:
    """With the zone, since the reader may be far from the scheduler."""
    local = time.localtime(then)
    is_today = local[:3] == time.localtime(now)[:3]
    return time.strftime("%H:%M:%S %Z" if is_today else "%b %d %H:%M:%S %Z", local)


def span(seconds: float) -> str:
    unit, length = next(((unit, n) for unit, n in _UNITS if seconds >= 2 * n), ("s", 1))
    return f"{max(0, int(seconds // length))} {unit}"


def first_line(text: object) -> str:
    return str(text).partition("\n")[0]
