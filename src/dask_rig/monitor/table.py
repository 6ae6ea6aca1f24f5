"""A status as rows of text, the same in a terminal, on the dashboard and in a notebook."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from dask.utils import format_bytes

from dask_rig.monitor.status import (
    GpuStatus,
    HostStatus,
    MissingWorker,
    Status,
    WorkerStatus,
    natural,
)
from dask_rig.monitor.wording import first_line, moment, out_of, span
from dask_rig.monitor.worker_metrics import TIERS

TEXT_COLUMNS = ("Worker", "GPU", "Notes")
_COLUMNS = (
    *("Worker", "GPU", "Use", "GPU memory", "Device", "Host", "Disk"),
    *("Tasks", "Children", "Restarts", "Notes"),
)
#: What can make a row stand out, the gravest first.
_MARKS = ("faulty", "silent", "held-up", "busy", "")


class Cell(NamedTuple):
    text: str = ""
    #: How full it is, from 0 to 1, where that has a meaning.
    fraction: float | None = None
    #: What it is sorted by, if it is a figure that is known.
    value: float | None = None


class Row(NamedTuple):
    is_host: bool
    mark: str
    cells: Mapping[str, Cell]
    is_missing: bool = False
    #: Whether a host's workers are listed. None unless the table is folded.
    is_open: bool | None = None

    @property
    def name(self) -> str:
        return self.cells["Worker"].text


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Row]


class View(NamedTuple):
    """What the reader of a page has asked for."""

    #: The hosts whose workers are listed, where there are too many to list all.
    opened: Collection[str] = ()
    sort: str = "Worker"
    is_descending: bool = False
    #: Words that a worker's name, host, GPU or notes must have between them.
    filter: str = ""


def table_of(status: Status, view: View | None = None, most_listed: float = math.inf) -> Table:
    """Each host, then its workers. Past `most_listed` workers, only those of opened hosts."""
    view = view or View()
    gangs, now = {gang["id"]: gang["name"] for gang in status["gangs"]}, status["time"]
    words = view.filter.casefold().split()
    is_folded = status["totals"]["planned_workers"] > most_listed
    hosts = [_host_row(host) for host in status["hosts"]]
    columns = [name for name in _COLUMNS if any(row.cells[name].text for row in hosts)]
    workers: dict[str, list[Row]] = {}
    for host in status["hosts"]:
        name, own = host["name"], []
        if words or not is_folded or name in view.opened:
            own = [_worker_row(worker, gangs, now) for worker in host["workers"]]
            own += [_missing_row(gone, now) for gone in host["missing"]]
        workers[name] = [row for row in own if _matches(row, name, words)]
    if words:
        hosts = [row for row in hosts if workers[row.name]]
        is_folded = sum(map(len, workers.values())) > most_listed
    rows = []
    for row in _in_order(hosts, view):
        is_open = row.name in view.opened if is_folded else None
        rows.append(row._replace(is_open=is_open))
        rows += [] if is_open is False else _in_order(workers[row.name], view)
    return Table(columns, rows)


def _matches(row: Row, host: str, words: Sequence[str]) -> bool:
    if not words:
        return True
    text = " ".join([host, *(row.cells[column].text for column in TEXT_COLUMNS)]).casefold()
    return all(word in text for word in words)


def _in_order(rows: Sequence[Row], view: View) -> list[Row]:
    """Equal rows keep the order of their names, and those with nothing to compare come last."""

    def key(row: Row) -> Any:
        cell = row.cells.get(view.sort, Cell())
        return natural(cell.text) or None if view.sort in TEXT_COLUMNS else cell.value

    rows = sorted(rows, key=lambda row: natural(row.name))
    known = sorted((r for r in rows if key(r) is not None), key=key, reverse=view.is_descending)
    return known + [row for row in rows if key(row) is None]


def _mark(worker: WorkerStatus) -> str:
    if worker["state"] == "silent":
        return "silent"
    for gpu in worker["gpus"]:
        if gpu["is_lost"]:
            return "faulty"
    if worker["state"] != "running":
        return "held-up"
    return "busy" if worker["running_tasks"] or worker["ranks"] else ""


def _host_row(host: HostStatus) -> Row:
    totals, gpus, workers = host["totals"], host["gpus"], host["workers"]
    notes = [out_of(totals["workers"], totals["planned_workers"], "worker")]
    if unusual := [each["state"] for each in workers if each["state"] != "running"]:
        states = sorted(Counter(unusual).items())
        notes += [f"{count} {state.replace('_', ' ')}" for state, count in states]
    if in_gangs := sum(worker["gang"] is not None for worker in workers):
        notes.append(f"{in_gangs} in a gang")
    planned = totals["planned_gpus"]
    cells = {
        "Worker": Cell(host["name"]),
        "GPU": Cell(out_of(totals["gpus"], planned, "GPU") if planned else ""),
        **_load(gpus),
        **_stored(totals["stored"], bool(gpus)),
        "Tasks": _count(totals["running_tasks"]),
        "Children": _count(totals["children"]),
        "Restarts": _count(totals["restarts"]),
        "Notes": Cell(", ".join(notes)),
    }
    mark = "faulty" if host["missing"] else min(set(map(_mark, workers)), key=_MARKS.index)
    return Row(True, mark, cells)


def _worker_row(worker: WorkerStatus, gangs: Mapping[str, str], now: float) -> Row:
    gpus, state = worker["gpus"], worker["state"].replace("_", " ")
    if state == "silent":
        state = f"silent for {span(now - worker['last_seen'])}"
    elif state == "paused":
        limit = f"of {format_bytes(size)}" if (size := worker["memory_limit"]) else "with no limit"
        state = f"paused, using {format_bytes(worker['memory_used'])} {limit}"
    notes = [] if state == "running" else [state]
    notes += [f"GPU {gpu['label']} is lost" for gpu in gpus if gpu["is_lost"]]
    if worker["gang"] is not None:
        ranks = ",".join(map(str, worker["ranks"]))
        notes.append(f"{f'rank {ranks} of' if ranks else 'held by'} {gangs[worker['gang']]}")
    if worker["last_fault"]:
        notes.append(f"last fault: {_brief(worker['last_fault'])}")
    cells = {
        "Worker": Cell(worker["name"]),
        "GPU": _models(gpus),
        **_load(gpus),
        **_stored(worker["stored"], bool(gpus)),
        "Tasks": _count(worker["running_tasks"]),
        "Children": _count(worker["children"]),
        "Restarts": _count(worker["restarts"]),
        "Notes": Cell("; ".join(notes)),
    }
    return Row(False, _mark(worker), cells)


def _missing_row(gone: MissingWorker, now: float) -> Row:
    cells = {
        **dict.fromkeys(_COLUMNS, Cell()),
        "Worker": Cell(gone["name"]),
        "GPU": _models(gone["gpus"]),
        "Restarts": _count(gone["restarts"]),
        "Notes": Cell(f"missing since {moment(gone['since'], now)}: {_brief(gone['reason'])}"),
    }
    return Row(False, "faulty", cells, is_missing=True)


def _brief(fault: str) -> str:
    return first_line(fault).removeprefix("was ")


def _count(number: int | None) -> Cell:
    return Cell("?" if number is None else str(number), value=number)


def _models(gpus: Sequence[GpuStatus]) -> Cell:
    models = " + ".join(dict.fromkeys(gpu["name"] for gpu in gpus))
    return Cell(f"{','.join(gpu['label'] for gpu in gpus)} {models}".strip())


def _load(gpus: Sequence[GpuStatus]) -> dict[str, Cell]:
    """The mean use and total memory of those that report them."""
    use = memory = Cell("?" if gpus else "")
    if rates := [gpu["utilization"] for gpu in gpus if gpu["utilization"] is not None]:
        mean = sum(rates) / len(rates)
        use = Cell(f"{mean:.0f}%", mean / 100, mean)
    if sized := [gpu for gpu in gpus if gpu["memory_used"] is not None and gpu["memory_total"]]:
        used = sum(gpu["memory_used"] or 0 for gpu in sized)
        total = sum(gpu["memory_total"] or 0 for gpu in sized)
        memory = Cell(_part_of(used, total), min(1, used / total), used)
    return {"Use": use, "GPU memory": memory}


def _part_of(used: int, total: int) -> str:
    unit, size = ("GiB", 2**30) if total >= 2**30 else ("MiB", 2**20)
    digits = 2 if total < 100 * size else 1
    return f"{used / size:.{digits}f}/{round(total / size, digits):g} {unit}"


def _stored(stored: Mapping[str, int], has_gpu: bool) -> dict[str, Cell]:
    cells = {tier.title(): Cell(format_bytes(stored[tier]), value=stored[tier]) for tier in TIERS}
    return cells if has_gpu else {**cells, "Device": Cell()}
