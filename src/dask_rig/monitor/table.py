"""A status as rows of text, the same in a terminal, on the dashboard and in a notebook."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from dask.utils import format_bytes, format_time

from dask_rig.monitor.status import TIERS, GpuStatus, HostStatus, Status, WorkerStatus
from dask_rig.planning.records import counted

TEXT_COLUMNS = ("Worker", "GPU", "Notes")
_COLUMNS = (
    *("Worker", "GPU", "Use", "GPU memory", "Device", "Host", "Disk"),
    *("Tasks", "Children", "Restarts", "Notes"),
)


# Several heartbeats, even in a cluster of thousands.
_SILENT_SECONDS = 30


class Cell(NamedTuple):
    text: str = ""
    #: How full it is, from 0 to 1, where that has a meaning.
    fraction: float | None = None


class Row(NamedTuple):
    is_host: bool
    cells: Mapping[str, Cell]


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Row]


def table_of(status: Status, opened: Collection[str] | None = None) -> Table:
    """Each host, then its workers if it is among `opened`, which by default all are."""
    gangs = {gang["id"]: gang["name"] for gang in status["gangs"]}
    # Not this host's clock, which may differ from the scheduler's.
    now = max((w["last_seen"] for host in status["hosts"] for w in host["workers"]), default=0)
    rows = []
    for host in status["hosts"]:
        rows.append(_host_row(host, now))
        if opened is None or host["name"] in opened:
            rows += [_worker_row(worker, gangs, now) for worker in host["workers"]]
    columns = [name for name in _COLUMNS if any(row.cells[name].text for row in rows)]
    return Table(columns, rows)


def headline(status: Status) -> str:
    totals = status["totals"]
    if not totals["workers"]:
        return "no workers"
    gpus = f" with {counted(totals['gpus'], 'GPU')}" if totals["gpus"] else ""
    tiers = [tier for tier in TIERS if totals["gpus"] or tier != "device"]
    stored = ", ".join(f"{format_bytes(totals['stored'][tier])} on {tier}" for tier in tiers)
    hosts = counted(len(status["hosts"]), "host")
    return f"{counted(totals['workers'], 'worker')}{gpus} on {hosts}; {stored}"


def gang_lines(status: Status) -> Iterator[str]:
    for gang in status["gangs"]:
        retry = f", retry {gang['attempt']}" if gang["attempt"] else ""
        yield (
            f"Gang {gang['name']} ({gang['id'][:8]}): {counted(gang['size'], 'rank')}, "
            f"running for {format_time(gang['seconds'])}{retry}"
        )


def _state(worker: WorkerStatus, now: float) -> str:
    is_silent = now - worker["last_seen"] > _SILENT_SECONDS
    return "silent" if is_silent else worker["status"].replace("_", " ")


def _host_row(host: HostStatus, now: float) -> Row:
    totals, gpus, workers = host["totals"], host["gpus"], host["workers"]
    notes = [counted(totals["workers"], "worker")]
    states = Counter(_state(worker, now) for worker in workers)
    notes += [f"{count} {state}" for state, count in sorted(states.items()) if state != "running"]
    if in_gangs := sum(worker["gang"] is not None for worker in workers):
        notes.append(f"{in_gangs} in a gang")
    cells = {
        "Worker": Cell(host["name"]),
        "GPU": Cell(counted(len(gpus), "GPU") if gpus else ""),
        **_load(gpus),
        **_stored(totals["stored"], bool(gpus)),
        "Tasks": Cell(str(totals["running_tasks"])),
        "Children": Cell(str(totals["children"])),
        "Restarts": Cell(str(totals["restarts"])),
        "Notes": Cell(", ".join(notes)),
    }
    return Row(True, cells)


def _worker_row(worker: WorkerStatus, gangs: Mapping[str, str], now: float) -> Row:
    gpus = worker["gpus"]
    models = " + ".join(dict.fromkeys(gpu["name"] for gpu in gpus))
    notes = [] if (state := _state(worker, now)) == "running" else [state]
    if worker["gang"] is not None:
        ranks = ",".join(map(str, worker["ranks"]))
        notes.append(f"{f'rank {ranks} of' if ranks else 'held by'} {gangs[worker['gang']]}")
    if worker["last_fault"]:
        notes.append(f"last fault: {worker['last_fault'].removeprefix('was ')}")
    cells = {
        "Worker": Cell(worker["name"]),
        "GPU": Cell(f"{','.join(gpu['label'] for gpu in gpus)} {models}".strip()),
        **_load(gpus),
        **_stored(worker["stored"], bool(gpus)),
        "Tasks": Cell(str(worker["running_tasks"])),
        "Children": Cell("?" if worker["children"] is None else str(worker["children"])),
        "Restarts": Cell("?" if worker["restarts"] is None else str(worker["restarts"])),
        "Notes": Cell("; ".join(notes)),
    }
    return Row(False, cells)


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
    return f"{used / size:.1f}/{total / size:.0f} {unit}"


def _stored(stored: Mapping[str, int], has_gpu: bool) -> dict[str, Cell]:
    cells = {tier.title(): Cell(format_bytes(stored[tier])) for tier in TIERS}
    return cells if has_gpu else {**cells, "Device": Cell()}
