"""PBS Professional, OpenPBS and Torque."""

import getpass
import glob
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from dask_jobqueue.core import Job

from dask_rig.errors import OptionError
from dask_rig.jobqueue import commands
from dask_rig.jobqueue.queues.base import (
    UNLISTED,
    GpuRequest,
    QueueSystem,
    is_skipped,
    local_time,
    log_folder,
    needs_node_launcher,
    seconds_in,
)
from dask_rig.scaling.backend import GroupStatus

_STATES = {
    **dict.fromkeys("QHWT", GroupStatus("queued")),
    **dict.fromkeys("RSUB", GroupStatus("running")),
    **dict.fromkeys("CFX", GroupStatus("ended")),
    "E": GroupStatus("ending"),
}


class Pbs(QueueSystem):
    prefix = "#PBS"
    no_rerun = "-r n"
    text_flags = ("-N", "-q", "-A", "-e", "-o")
    passes_environment = False

    def _resources(self, job: Job) -> str:
        return ",".join(self.values_of(job, "-l"))

    def nodes_in(self, job: Job) -> int | None:
        """One chunk is what dask-jobqueue writes by itself, and says nothing."""
        resources = self._resources(job)
        found = re.findall(r"\b(?:select|nodes)=([^,]+)", resources)
        if not found or re.search(r"\bplace=[\w:=]*\bpack\b", resources):
            return None
        counts = (re.match(r"\d+(?![^:])|", chunk) for chunk in found[-1].split("+"))
        nodes = sum(int(count[0] or 1) for count in counts if count)
        return nodes if nodes > 1 else None

    def ask_for_nodes(self, job: Job, nodes: int) -> None:
        if nodes == 1:
            return
        if self.nodes_in(job) is None:
            one = re.compile(r"^(#PBS -l .*?\b(?:select|nodes)=)1\b", re.MULTILINE)
            job.job_header = one.sub(rf"\g<1>{nodes}", job.job_header)
        if self.nodes_in(job) is None:
            raise OptionError(
                f"nodes_per_job={nodes} needs chunks that may lie on different nodes; give a "
                f"resource_spec such as 'select={nodes}:ncpus=8', and no place=pack"
            )
        if "select=" in self._resources(job) and "place=" not in self._resources(job):
            self.add_directive(job, "-l place=scatter")

    def node_launcher(self, job: Job, given: str | None) -> str:
        if given is None and re.search(r"\bmpiprocs=(?!1\b)", self._resources(job)):
            raise needs_node_launcher("pbsdsh would start a node's workers for each of mpiprocs")
        return given or ("pbsdsh --" if "select=" in self._resources(job) else "pbsdsh -u")

    def gpus_in(self, job: Job) -> list[GpuRequest]:
        requests = []
        for value in self.values_of(job, "-l"):
            model = re.search(r"\bgpu_type=([^:,+]+)", value)
            for number in re.findall(r"\bn?gpus=(\d+)", value):
                requests.append(GpuRequest(int(number), model[1] if model else None))
        return requests

    def ask_for_gpus(self, job: Job, request: GpuRequest) -> None:
        """GPUs belong to the chunk that holds the cores, if there is one."""
        chunk = re.search(r"^#PBS -l .*?\b(select|nodes)=[^\s,+]*", job.job_header, re.MULTILINE)
        is_torque = chunk is not None and chunk[1] == "nodes"
        parts = [f"gpus={request.number}" if is_torque else f"ngpus={request.number}"]
        if request.model:
            parts.append(request.model if is_torque else f"gpu_type={request.model}")
        if chunk is None:
            self.add_directive(job, f"-l {','.join(parts)}")
        elif not is_skipped(job, parts[0]):
            before, after = job.job_header[: chunk.end()], job.job_header[chunk.end() :]
            job.job_header = ":".join([before, *parts]) + after

    def walltime_of(self, job: Job) -> float | None:
        found = re.findall(r"\bwalltime=([\d:.]+)", self._resources(job))
        return seconds_in(found[-1], (86400, 3600, 60, 1)) if found else None

    def queues_in(self, job: Job) -> list[str]:
        """Not those of another server."""
        return [name for name in list(self.values_of(job, "-q"))[-1:] if "@" not in name]

    async def queue_names(self, job: Job) -> list[str]:
        listing = (await commands.run(["qstat", "-Q", "-f"])).checked()
        return re.findall(r"^Queue: (\S+)", listing, re.MULTILINE)

    def start_after(self, job: Job, other: str) -> None:
        self.add_directive(job, f"-W depend=afterany:{other}")

    async def own_jobs(self, job: Job) -> dict[str, str]:
        ids = (await commands.run(["qselect", "-u", getpass.getuser()])).checked().split()
        return _by_id((await commands.run(["qstat", "-f", *ids])).output) if ids else {}

    async def survey(self, job: Job, ids: Sequence[str]) -> dict[str, GroupStatus]:
        # It fails if any of them has finished, and names those in its stderr.
        answer = await commands.run(["qstat", "-f", *ids])
        seen = {}
        for words, status in [("Unknown Job", UNLISTED), ("has finished", GroupStatus("ended"))]:
            lines = " ".join(line for line in answer.stderr.splitlines() if words in line)
            seen.update({id: status for id in re.findall(r"(?<!\S)\d+\b", lines) if id in ids})
        for id, text in _by_id(answer.output).items():
            fields = dict(re.findall(r"^\s*([\w.]+) = (.*)$", text, re.MULTILINE))
            if (state := fields.get("job_state", "").strip()) in _STATES:
                seen[id] = _status(state, fields)
        return seen

    async def logs_of(self, job: Job) -> list[Path]:
        name, id = glob.escape(job.job_name), job.job_id
        patterns = (f"{id}.*ER", f"{name}.e{id}", f"{id}.*OU", f"{name}.o{id}")
        return [path for pattern in patterns for path in log_folder(job).glob(pattern)]


def _by_id(listing: str) -> dict[str, str]:
    """Of `qstat -f`, in which a long value goes on after a tab."""
    entries = listing.replace("\n\t", "").split("Job Id: ")[1:]
    return {re.split(r"\D", text, maxsplit=1)[0]: text for text in entries}


def _status(state: str, fields: Mapping[str, str]) -> GroupStatus:
    if _STATES[state].state != "queued":
        return _STATES[state]
    comment = fields.get("comment", "held" if state == "H" else "")
    if comment.startswith("Can Never Run"):
        return GroupStatus("ended", comment, never_ran=True)
    start = local_time(fields.get("estimated.start_time", ""), "%a %b %d %H:%M:%S %Y")
    return GroupStatus("queued", comment.removeprefix("Not Running: "), starts_at=start)
