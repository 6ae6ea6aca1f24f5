"""IBM Spectrum LSF."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from dask_jobqueue.core import Job

from dask_rig.jobqueue import commands
from dask_rig.jobqueue.queues.base import (
    UNLISTED,
    GpuRequest,
    QueueSystem,
    local_time,
    needs_node_launcher,
    seconds_in,
)
from dask_rig.scaling.backend import GroupStatus

_STATES = {
    **dict.fromkeys(("PEND", "PSUSP", "WAIT", "PROV"), GroupStatus("queued")),
    **dict.fromkeys(("RUN", "USUSP", "SSUSP"), GroupStatus("running")),
    **{state: GroupStatus("ended", state) for state in ("DONE", "EXIT", "ZOMBI")},
}
# That variable has each host, and then its slots.
_BLAUNCH = """blaunch -z "$(printf '%s %.0s' $LSB_MCPU_HOSTS)" -no-shell"""


class Lsf(QueueSystem):
    prefix = "#BSUB"
    no_rerun = "-rn"
    text_flags = ("-J", "-e", "-o", "-q")

    def _slots_per_node(self, job: Job) -> int | None:
        found = re.findall(r"\bptile=(\d+)", " ".join(self.values_of(job, "-R")))
        return int(found[-1]) or None if found else None

    def nodes_in(self, job: Job) -> int | None:
        tasks, each = self.count_of(job, "-n"), self._slots_per_node(job)
        return self.count_of(job, "-nnodes") or (-(-tasks // each) if tasks and each else None)

    def ask_for_nodes(self, job: Job, nodes: int) -> None:
        if nodes == 1:
            return
        self.drop_directive(job, r'-R "span\[hosts=1\]"')
        if self.nodes_in(job) is None:
            each = self.count_of(job, "-n") or job.worker_cores
            self.drop_directive(job, r"-n \d+")
            if any(self.values_of(job, "-n")):
                each = -(-each // nodes)
            else:
                self.add_directive(job, f"-n {each * nodes}")
            self.add_directive(job, f'-R "span[ptile={each}]"')

    def node_launcher(self, job: Job, given: str | None) -> str:
        if given is None and any(self.values_of(job, "-nnodes")):
            raise needs_node_launcher("blaunch does not reach the nodes of -nnodes")
        return given or _BLAUNCH

    def warnings_in(self, job: Job) -> list[str]:
        """SIGINT begins every ending, and SIGUSR2 comes at the run limit."""
        return ["INT", "USR2", *self.values_of(job, "-wa")]

    def gpus_in(self, job: Job) -> list[GpuRequest]:
        requests = []
        tasks = self._slots_per_node(job) or self.count_of(job, "-n") or 1
        for value in self.values_of(job, "-gpu"):
            number = re.search(r"\bnum=(\d+)(/task)?", value)
            model = re.search(r"\bgmodel=([^:]+)", value)
            # Without num, the site's default applies.
            total = number and int(number[1]) * (tasks if number[2] else 1)
            requests.append(GpuRequest(total, model[1] if model else None))
        for value in self.values_of(job, "-R"):
            # Whether this counts for each task or for the host is the site's choice.
            if re.search(r"\bngpus\w*=", value):
                requests.append(GpuRequest(None))
        return requests

    def ask_for_gpus(self, job: Job, request: GpuRequest) -> None:
        # Ours alone, but in shared mode, so that ranks and children can have contexts too.
        model = f":gmodel={request.model}" if request.model else ""
        self.add_directive(job, f'-gpu "num={request.number}:mode=shared:j_exclusive=yes{model}"')

    def walltime_of(self, job: Job) -> float | None:
        found = [value for value in self.values_of(job, "-W") if value[:1].isdigit()]
        return seconds_in(found[-1].partition("/")[0], (3600, 60)) if found else None

    def add_tag(self, job: Job) -> None:
        """bsub reads the script from its input, and so keeps no name."""
        if not any(self.values_of(job, "-Jd")):
            self.add_directive(job, f"-Jd {job.tag}")

    def queues_in(self, job: Job) -> list[str]:
        return [name for value in self.values_of(job, "-q") for name in value.split()]

    async def queue_names(self, job: Job) -> list[str]:
        listing = (await commands.run(["bqueues", "-w"])).checked()
        return list(commands.by_first_word(listing))[1:]

    def start_after(self, job: Job, other: str) -> None:
        self.add_directive(job, f'-w "ended({other})"')

    async def own_jobs(self, job: Job) -> dict[str, str]:
        answer = await commands.run(["bjobs", "-noheader", "-o", "jobid job_description"])
        # In some versions, only these words tell an empty listing from a failure.
        is_empty = "No unfinished job found" in answer.stderr + answer.output
        return {} if is_empty else commands.by_first_word(answer.checked())

    async def survey(self, job: Job, ids: Sequence[str]) -> dict[str, GroupStatus]:
        answer = await commands.run(["bjobs", "-noheader", "-o", "jobid stat", *ids])
        gone = re.findall(r"Job <(\d+)> is not found", answer.stderr + answer.output)
        rows = re.findall(r"^(\d+)\s+(\w+)", answer.output, re.MULTILINE)
        listed = {id: _STATES[state] for id, state in rows if state in _STATES}
        waiting = [id for id, seen in listed.items() if seen.state == "queued"]
        return dict.fromkeys(gone, UNLISTED) | listed | await _why_waiting(waiting)

    async def logs_of(self, job: Job) -> list[Path]:
        names = (name for flag in ("-e", "-o") for name in self.values_of(job, flag))
        return [Path(name.replace("%J", job.job_id)) for name in names]


async def _why_waiting(ids: Sequence[str]) -> dict[str, GroupStatus]:
    """Asked apart, since an older bjobs refuses fields that it lacks."""
    if not ids:
        return {}
    fields = "jobid estimated_start_time pend_reason delimiter='|'"
    answer = await commands.run(["bjobs", "-noheader", "-o", fields, *ids])
    rows = re.findall(r"^(\d+)\|(.*?)\|(.*)$", answer.output, re.MULTILINE)
    return {
        id: GroupStatus("queued", reason.strip("-; "), starts_at=_next(start))
        for id, start, reason in rows
        if id in ids
    }


def _next(when: str) -> float | None:
    """LSF leaves out the year."""
    year, yesterday = time.localtime().tm_year, time.time() - 86400
    times = (local_time(f"{n} {when}", "%Y %b %d %H:%M") for n in (year, year + 1))
    return next((at for at in times if at and at > yesterday), None)
