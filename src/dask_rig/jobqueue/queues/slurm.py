"""Slurm."""

import math
import os
import re
import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dask_jobqueue.core import Job

from dask_rig.errors import OptionError
from dask_rig.jobqueue import commands
from dask_rig.jobqueue.queues.base import UNLISTED, GpuRequest, QueueSystem, is_skipped, seconds_in
from dask_rig.scaling.backend import Cause, GroupStatus

_QUEUED = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "REVOKED", "TIMEOUT"),
)
_CAUSES: dict[str, Cause] = {
    "CANCELLED": "cancelled",
    "NODE_FAIL": "node failure",
    "PREEMPTED": "pre-empted",
    "TIMEOUT": "out of time",
}
_FIELDS = (
    "JobID",
    "State",
    "PreemptTime",
    "TimeLeft",
    "StartTime",
    "EndTime",
    "Partition",
    "Reason",
)
# Slurm accepts a job that breaks these limits, and then keeps it waiting for ever.
_NEVER_RUNS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|PerJob|Max\w+PerNode|MaxMemPerLimit|QOSMin"
    r"|BadConstraints|Invalid(Account|QOS)|NotAllowed|DependencyNeverSatisfied|launch.failed"
)
# How far two hosts' clocks may differ.
_CLOCK_SECONDS, _UNLIMITED_SECONDS = 30.0, 300 * 86400.0
_TASKS = ("-n", "--ntasks", "--ntasks-per-node", "--ntasks-per-gpu", "--ntasks-per-socket")
# sbatch takes only one of each row. dask-jobqueue always writes the first.
_RIVALS = (("--mem", "--mem-per-cpu", "--mem-per-gpu"), ("--cpus-per-task", "--cpus-per-gpu"))
# One task has all of a node, however the job divides it. A node that ends leaves the others alone.
_SRUN = (
    "env -u SLURM_GPUS_PER_TASK -u SLURM_TRES_PER_TASK -u SLURM_NTASKS_PER_GPU "
    "srun --nodes={nodes} --ntasks={nodes} --ntasks-per-node=1 --whole --cpu-bind=none "
    "--export=ALL --kill-on-bad-exit=0 --wait=0"
)


class Slurm(QueueSystem):
    prefix = "#SBATCH"
    no_rerun = "--no-requeue"
    text_flags = ("-J", "-e", "-o", "-p", "-A")
    relay = "kill -USR2 $nodes"

    def changes_to(self, setting: Callable[[str], Any]) -> dict[str, Any]:
        return {"job_mem": "0"} if setting("memory") == 0 and setting("job_mem") is None else {}

    def nodes_in(self, job: Job) -> int | None:
        for value in list(self.values_of(job, "-N", "--nodes"))[-1:]:
            if found := re.fullmatch(r"([1-9]\d*)(-\1)?", value):
                return int(found[1])
            raise OptionError(
                f"the job's directives ask for {value} nodes, but all jobs must be alike; "
                "give one number"
            )
        tasks, each = self.count_of(job, "-n", "--ntasks"), self.count_of(job, "--ntasks-per-node")
        return -(-tasks // each) if tasks and each and tasks > each else None

    def ask_for_nodes(self, job: Job, nodes: int) -> None:
        if nodes > 1:
            self.drop_directive(job, "-n 1")
            if not any(self.values_of(job, *_TASKS)):
                self.add_directive(job, "--ntasks-per-node=1")
            total = [value for value in self.values_of(job, "--gpus", "-G") if value.isdigit()]
            if total and not any(self.values_of(job, "--gpus-per-node", "--gpus-per-task")):
                self.add_directive(job, f"--gpus-per-node={_per_node(int(total[-1]), nodes)}")
        # An older sbatch refuses a count below the length of a list of nodes.
        settling = ("-N", "--nodes", "-w", "--nodelist") if nodes == 1 else ("-N", "--nodes")
        if not any(self.values_of(job, *settling)):
            self.add_directive(job, f"-N {nodes}")

    def node_launcher(self, job: Job, given: str | None) -> str:
        srun = _SRUN.format(nodes=self.nodes_in(job) or "$SLURM_JOB_NUM_NODES")
        if any(self.values_of(job, "--gpus-per-task")):
            srun += f" --gpus-per-node={self.gpus_in(job)[-1].number}"
        # Out of reach of the job's SIGTERM, on which srun kills its tasks.
        return f"setsid {given or srun}"

    def warnings_in(self, job: Job) -> list[str]:
        asked = [re.sub(r"^\w*:|@.*", "", value) for value in self.values_of(job, "--signal")]
        return [*asked, "USR2"] if self.nodes_in(job) != 1 else asked

    def quote(self, value: str) -> str:
        return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'

    def finish_script(self, job: Job, command: str) -> None:
        if job.log_directory:
            # A percent sign begins a field in the name of a log.
            folder = str(job.log_directory)
            job.job_header = job.job_header.replace(f"{folder}/", f"{folder.replace('%', '%%')}/")
        for usual, *others in _RIVALS:
            if any(self.values_of(job, *others)):
                self.drop_directive(job, f"{usual}=.*")
            if len(found := [f for f in (usual, *others) if any(self.values_of(job, f))]) > 1:
                raise OptionError(f"the job's directives have {' and '.join(found)}; keep only one")
        super().finish_script(job, command)

    def gpus_in(self, job: Job) -> list[GpuRequest]:
        lists = [
            [item[4:] for item in value.replace("gres/", "").split(",") if re.match(r"gpu\b", item)]
            for value in self.values_of(job, "--gres")
        ]
        lists += [value.split(",") for value in self.values_of(job, "--gpus-per-node")]
        requests = [_sum_of(items) for items in lists if items]
        nodes = self.nodes_in(job) or 1
        tasks = (self.count_of(job, "--ntasks-per-node") or 0) * nodes
        tasks = tasks or self.count_of(job, "-n", "--ntasks") or nodes
        totals = [value.split(",") for value in self.values_of(job, "--gpus", "-G")]
        totals += [value.split(",") * tasks for value in self.values_of(job, "--gpus-per-task")]
        for number, model in map(_sum_of, totals):
            requests.append(GpuRequest(_per_node(number or 0, nodes), model))
        return requests + [GpuRequest(None) for _ in self.values_of(job, "--gpus-per-socket")]

    def ask_for_gpus(self, job: Job, request: GpuRequest) -> None:
        # A second --gres would replace the first, so it repeats what that asked for.
        others = list(self.values_of(job, "--gres"))[-1:]
        own = ":".join(map(str, filter(None, ["gpu", request.model, request.number])))
        if not is_skipped(job, f"--gres={own}"):
            self.add_directive(job, f"--gres={','.join([*others, own])}")

    def walltime_of(self, job: Job) -> float | None:
        """Known better from squeue, which sees defaults and extensions too."""
        return None

    def _cluster_flags(self, job: Job) -> list[str]:
        return [f"--clusters={name}" for name in self.values_of(job, "-M", "--clusters")][-1:]

    def cancel_command(self, job: Job) -> list[str]:
        return [*super().cancel_command(job), *self._cluster_flags(job)]

    def queues_in(self, job: Job) -> list[str]:
        return [
            n
            for last in list(self.values_of(job, "-p", "--partition"))[-1:]
            for n in last.split(",")
        ]

    async def queue_names(self, job: Job) -> list[str]:
        flags = ["--noheader", "--all", "--format=%R", *self._cluster_flags(job)]
        listing = (await commands.run(["sinfo", *flags])).checked()
        return [line.strip() for line in listing.splitlines() if not line.startswith("CLUSTER: ")]

    async def refusal_of(self, job: Job) -> str | None:
        with job.job_file() as path:
            answer = await commands.run([*shlex.split(job.submit_command), "--test-only", path])
        said = re.sub(r"sbatch: (error: )?|allocation failure: ", "", answer.stderr)
        if answer.status:
            return "; ".join(said.strip().splitlines())
        # A site's own rules may have chosen the partition.
        named = {*self.queues_in(job), *re.findall(r" in partition (\S+)", said)}
        return await self._excess_of_time(job, ",".join(sorted(named))) if named else None

    async def _excess_of_time(self, job: Job, queues: str) -> str | None:
        """Most sites accept such a job, even on trial, and never run it. A QOS may lift a limit."""
        asked = list(self.values_of(job, "-t", "--time"))
        if not asked or any(self.values_of(job, "-q", "--qos")):
            return None
        flags = ["--noheader", "--format=%l", f"--partition={queues}"]
        limits = (await commands.run(["sinfo", *flags, *self._cluster_flags(job)])).output
        longest = max(re.findall(r"^\S+$", limits, re.MULTILINE), key=_seconds_of, default="")
        if _seconds_of(longest) < _seconds_of(asked[-1]) < math.inf:
            return f"{queues} allows {longest} at most, not {asked[-1]}; give a shorter walltime"
        return None

    def start_after(self, job: Job, other: str) -> None:
        self.add_directive(job, f"--dependency=afterany:{other}")

    async def own_jobs(self, job: Job) -> dict[str, str]:
        flags = ["--noheader", "--all", f"--user={os.getuid()}", "--format=%i %o"]
        answer = await commands.run(["squeue", *flags, *self._cluster_flags(job)])
        return commands.by_first_word(answer.checked())

    async def survey(self, job: Job, ids: Sequence[str]) -> dict[str, GroupStatus]:
        flags = ["--noheader", "--all", "--states=all", f"--Format={':|,'.join(_FIELDS)}:"]
        # squeue fails for a lone id that it has forgotten, but not for a list.
        jobs = f"--jobs={','.join([*ids, ids[0]])}"
        answer = await commands.run(
            ["squeue", *flags, *self._cluster_flags(job), jobs],
            env={"SLURM_TIME_FORMAT": "%s"},
        )
        listing = answer.checked()
        rows = [line.split("|", 7) for line in listing.splitlines() if line.count("|") >= 7]
        return dict.fromkeys(ids, UNLISTED) | {id: _status(*rest) for id, *rest in rows}

    async def logs_of(self, job: Job) -> list[Path]:
        shown = await commands.run(
            ["scontrol", *self._cluster_flags(job), "show", "job", job.job_id]
        )
        found = re.findall(r"^\s*Std(?:Err|Out)=(.+)$", shown.output, re.MULTILINE)
        # Some versions leave the job's id unexpanded.
        names = (
            re.sub(r"%([%Jj])", lambda m: job.job_id if m[1] != "%" else "%", n) for n in found
        )
        return [*map(Path, names), Path(f"slurm-{job.job_id}.out")]


def _seconds_of(limit: str) -> float:
    """A lone number is minutes, and one after the days is hours."""
    days, _, rest = limit.rpartition("-")
    rest += ":0" * (2 - rest.count(":") if days else ":" not in rest)
    return seconds_in(f"{days}:{rest}" if days else rest, (86400, 3600, 60, 1)) or math.inf


def _per_node(gpus: int, nodes: int) -> int:
    if gpus % nodes:
        raise OptionError(
            f"the job's {gpus} GPUs cannot be spread evenly over {nodes} nodes; ask for a multiple"
        )
    return gpus // nodes


def _sum_of(items: Sequence[str]) -> GpuRequest:
    """Each is a count, a type, or type:count."""
    pairs = [re.fullmatch(r"(.*?):?(?:(?<![^:])(\d+))?", item) for item in items]
    models = {pair[1] for pair in pairs if pair}
    number = sum(int(pair[2] or 1) for pair in pairs if pair)
    return GpuRequest(number, (models.pop() or None) if len(models) == 1 else None)


def _status(state: str, preempted_at: str, *rest: str) -> GroupStatus:
    """A job that leaves within its grace time has COMPLETED, as far as its state says."""
    seen, (_, start, _, _, reason) = _progress(state, *rest), rest
    cause = _CAUSES.get("TIMEOUT" if reason == "TimeLimit" else state)
    # An earlier time is of an earlier run of a job that was requeued.
    if preempted_at.isdigit() and start.isdigit() and int(preempted_at) >= int(start):
        cause = "pre-empted"
    is_taken = seen.state == "ended" and cause not in (None, "out of time")
    return seen._replace(cause=cause, was_taken_away=is_taken)


def _progress(state: str, left: str, start: str, end: str, queues: str, reason: str) -> GroupStatus:
    note = state if reason in ("None", state) else f"{state}: {reason}"
    if state in _QUEUED:
        # With several partitions the reason is only one's, and another may yet take the job.
        if _NEVER_RUNS.search(reason) and "," not in queues:
            return GroupStatus("ended", f"it can never run: {reason}", never_ran=True)
        why = reason if reason != "None" else "" if state == "PENDING" else state
        return GroupStatus("queued", why, starts_at=int(start) if start.isdigit() else None)
    if state in _ENDED:
        return GroupStatus("ended", note)
    if state == "COMPLETING":
        return GroupStatus("ending", "" if reason == "None" else reason)
    seconds = seconds_in(left.replace("-", ":"), (86400, 3600, 60, 1))
    # A pre-emption moves the end, but not the time left. With no limit, the end is a year away.
    if state == "RUNNING" and end.isdigit():
        until_end = int(end) - time.time()
        if until_end < (seconds or _UNLIMITED_SECONDS) - _CLOCK_SECONDS:
            seconds = max(0.0, until_end)
    return GroupStatus("running", seconds_left=seconds)
