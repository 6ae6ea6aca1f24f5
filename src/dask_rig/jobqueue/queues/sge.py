"""Grid Engine. Its resources are named by each site; `gpu` and `gpu_type` are the usual names."""

import contextlib
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dask_jobqueue.core import Job

from dask_rig.deploy.preparation import warn
from dask_rig.errors import OptionError
from dask_rig.jobqueue import commands
from dask_rig.jobqueue.queues.base import (
    UNLISTED,
    GpuRequest,
    QueueSystem,
    log_folder,
    needs_node_launcher,
    seconds_in,
)
from dask_rig.scaling.backend import GroupStatus

_ASKING_SECONDS = 30.0
_GPUS = re.compile(r"(?<![^,])(n?gpus?|gpu_card|cuda)=(\d*\.?\d+)", re.IGNORECASE)


class _Counting(NamedTuple):
    """How the site counts a resource."""

    is_per_slot: bool
    has_fractions: bool = False


class Sge(QueueSystem):
    prefix = "#$"
    no_rerun = "-r n"
    text_flags = ("-N", "-q", "-P", "-e", "-o")

    def __init__(self) -> None:
        self._counting: dict[str, _Counting] = {}

    def node_launcher(self, job: Job, given: str | None) -> str:
        if given is None:
            raise needs_node_launcher("each site has its own way to a Grid Engine job's nodes")
        return given

    def warnings_in(self, job: Job) -> list[str]:
        """Before it is suspended or at a soft limit, and before it is killed."""
        return ["USR1", "XCPU", "USR2"]

    def finish_script(self, job: Job, command: str) -> None:
        if "-notify" not in job.job_header:
            self.add_directive(job, "-notify")
        super().finish_script(job, command)

    def ask_for_nodes(self, job: Job, nodes: int) -> None:
        """The parallel environment decides, and it is the user's to name."""
        if nodes > 1 and not any(self.values_of(job, "-pe")):
            raise OptionError(
                f"nodes_per_job={nodes} needs one of the site's parallel environments; add a "
                f"directive such as '-pe mpi {nodes * job.worker_cores}'"
            )
        job.nodes = nodes

    def _multiplier(self, job: Job, resource: str) -> int:
        """By which Grid Engine multiplies a request for that, on each node."""
        found = re.findall(r"^#\$.*\s-pe\s+\S+\s+(\S+)", job.job_header, re.MULTILINE)
        if not found or found[-1] == "1":
            return 1
        if resource not in self._counting:
            self._counting[resource] = _counting_of(resource)
        if not self._counting[resource].is_per_slot:
            return 1
        if not found[-1].isdigit():
            raise OptionError(
                f"this site counts {resource} per slot, and the job asks for {found[-1]} slots; "
                "give -pe one number"
            )
        return max(1, int(found[-1]) // int(job.nodes))

    def gpus_in(self, job: Job) -> list[GpuRequest]:
        resources = ",".join(self.values_of(job, "-l"))
        model = re.search(r"(?<![^,])gpu_type=([^,]+)", resources)
        totals = (float(n) * self._multiplier(job, name) for name, n in _GPUS.findall(resources))
        return [GpuRequest(round(total), model[1] if model else None) for total in totals]

    def ask_for_gpus(self, job: Job, request: GpuRequest) -> None:
        gpus, slots = request.number or 0, self._multiplier(job, "gpu")
        if gpus % slots and not self._counting["gpu"].has_fractions:
            raise OptionError(
                f"this site counts gpu per slot, so {slots} slots cannot have {gpus} GPUs; ask "
                "for a number of slots that divides gpus_per_job"
            )
        model = f",gpu_type={request.model}" if request.model else ""
        # Rounded down, or the slots together would ask for a little more than there is.
        self.add_directive(job, f"-l gpu={gpus * 10**5 // slots / 10**5:g}{model}")

    def walltime_of(self, job: Job) -> float | None:
        found = re.findall(r"\bh_rt=([\d:]+)", ",".join(self.values_of(job, "-l")))
        return seconds_in(found[-1], (3600, 60, 1)) if found else None

    def queues_in(self, job: Job) -> list[str]:
        """Not patterns, and without the host of queue@host."""
        names = (n.partition("@")[0] for v in self.values_of(job, "-q") for n in v.split(","))
        return [name for name in names if re.fullmatch(r"[\w.-]+", name)]

    async def queue_names(self, job: Job) -> list[str]:
        return (await commands.run(["qconf", "-sql"])).checked().split()

    async def refusal_of(self, job: Job) -> str | None:
        """It is checked against the site's hosts as if they were idle."""
        with job.job_file() as path:
            answer = await commands.run([*shlex.split(job.submit_command), "-w", "v", path])
        said = (answer.stderr + answer.output).strip().splitlines()
        return "; ".join(said[-3:]) if answer.status else None

    def start_after(self, job: Job, other: str) -> None:
        self.add_directive(job, f"-hold_jid {other}")

    async def own_jobs(self, job: Job) -> dict[str, str]:
        if not (ids := _rows((await commands.run(["qstat"])).checked())):
            return {}
        details = (await commands.run(["qstat", "-j", ",".join(ids)])).output
        entries = re.split(r"^job_number:", details, flags=re.MULTILINE)[1:]
        return {text.split()[0]: text for text in entries}

    async def survey(self, job: Job, ids: Sequence[str]) -> dict[str, GroupStatus]:
        rows = _rows((await commands.run(["qstat"])).checked())
        seen = {id: _status(rows.get(id), id) for id in ids}
        if UNLISTED in seen.values():
            finished = _rows((await commands.run(["qstat", "-s", "z"])).output)
            seen.update({id: GroupStatus("ended") for id in ids if id in finished.keys() - rows})
        # Its jobs are alike, and what is said of each is long.
        if waiting := [id for id in ids if seen[id].state == "queued"]:
            told = (await commands.run(["qstat", "-j", waiting[0]])).output
            if why := re.search(r"^scheduling info:\s+(?!\(Collecting)(\S.*)", told, re.MULTILINE):
                seen.update(dict.fromkeys(waiting, GroupStatus("queued", why[1])))
        return seen

    async def logs_of(self, job: Job) -> list[Path]:
        return [log_folder(job) / f"{job.job_name}.{stream}{job.job_id}" for stream in "eo"]


def _counting_of(resource: str) -> _Counting:
    listing = ""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.check_output(
            ["qconf", "-sc"], text=True, timeout=_ASKING_SECONDS, stderr=subprocess.DEVNULL
        )
    for row in map(str.split, listing.upper().splitlines()):
        # The name, its short form, its type, two more, and how it is consumed.
        if resource.upper() in row[:2] and len(row) > 5:
            return _Counting(row[5] == "YES", row[2] == "DOUBLE")
    warn(
        f"qconf -sc does not say how {resource} is counted, and Grid Engine may multiply it by the "
        "job's slots; check a job's GPUs with qstat -j"
    )
    return _Counting(is_per_slot=False)


def _rows(listing: str) -> dict[str, str]:
    """Each job's state."""
    return dict(re.findall(r"^\s*(\d+)\s+\S+\s+\S+\s+\S+\s+(\w+)", listing, re.MULTILINE))


def _status(state: str | None, id: str) -> GroupStatus:
    if state is None:
        return UNLISTED
    if "E" in state:
        return GroupStatus("ended", f"it is in the error state; qstat -j {id} says why")
    if "d" in state:
        return GroupStatus("ending")
    return GroupStatus("queued" if "q" in state else "running")
