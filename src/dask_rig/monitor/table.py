"""A status as rows of text, the same in a terminal, on the dashboard and in a notebook."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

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


class Row(NamedTuple):
    is_host: bool
    mark: str
    cells: Mapping[str, Cell]
    is_missing: bool = False

    @property
    def name(self) -> str:
        return self.cells["Worker"].text


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Row]


def table_of(status: Status, opened: Collection[str] | None = None) -> Table:
    """Each host, then its workers if it is among `opened`, which by default all are."""
    gangs, now = {gang["id"]: gang["name"] for gang in status["gangs"]}, status["time"]
    rows = []
    for host in status["hosts"]:
        rows.append(_host_row(host))
        if opened is None or host["name"] in opened:
            own = [_worker_row(worker, gangs, now) for worker in host["workers"]]
            own += [_missing_row(gone, now) for gone in host["missing"]]
            rows += sorted(own, key=lambda row: natural(row.name))
    columns = [name for name in _COLUMNS if any(row.cells[name].text for row in rows)]
    return Table(columns, rows)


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
        "Tasks": Cell(str(totals["running_tasks"])),
        "Children": Cell(str(totals["children"])),
        "Restarts": Cell(str(totals["restarts"])),
        "Notes": Cell(", ".join(notes)),
    }
    mark = "faulty" if host["missing"] else min(set(map(_mark, workers)), key=_MARKS.index)
    return Row(True, mark, cells)


def _worker_row(worker: WorkerStatus, gangs: Mapping[str, str], now: float) -> Row:
    gpus, state = worker["gpus"], worker["state"].replace("_", " ")
    if state == "silent":
        state = f"silent for {span(now - worker['last_seen'])}"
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
        "Tasks": Cell(str(worker["running_tasks"])),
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
    return Cell("?" if number is None else str(number))


def _models(gpus: Sequence[GpuStatus]) -> Cell:
    models = " + ".join(dict.fromkeys(gpu["name"] for gpu in gpus))
    return Cell(f"{','.join(gpu['label'] for gpu in gpus)} {models}".strip())


def _load(gpus: Sequence[GpuStatus]) -> dict[str, Cell]:
    """The mean use and total memory of those that report them."""
    use = memory = Cell("?" if gpus else "")
    if rates := [gpu["utilization"] for gpu in gpus if gpu["utilization"] is not None]:
        mean = sum(rates) / len(rates)
        use = Cell(f"{mean:.0f}%", mean / 100)
    if sized := [gpu for gpu in gpus if gpu["memory_used"] is not None and gpu["memory_total"]]:
        used = sum(gpu["memory_used"] or 0 for gpu in sized)
        total = sum(gpu["memory_total"] or 0 for gpu in sized)
        memory = Cell(_part_of(used, total), min(1, used / total))
    return {"Use": use, "GPU memory": memory}


def _part_of(used: int, total: int) -> str:
    unit, size = ("GiB", 2**30) if total >= 2**30 else ("MiB", 2**20)
    digits = 2 if total < 100 * size else 1
    return f"{used / size:.{digits}f}/{round(total / size, digits):g} {unit}"


def _stored(stored: Mapping[str, int], has_gpu: bool) -> dict[str, Cell]:
    cells = {tier.title(): Cell(format_bytes(stored[tier])) for tier in TIERS}
    return cells if has_gpu else {**cells, "Device": Cell()}
