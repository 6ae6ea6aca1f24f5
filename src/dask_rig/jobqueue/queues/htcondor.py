"""HTCondor, whose submit file is a table of settings rather than a script."""

import itertools
import os
import re
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from dask_jobqueue.core import Job

from dask_rig._upstream import jobqueue as upstream
from dask_rig.errors import OptionError
from dask_rig.jobqueue import commands, shell
from dask_rig.jobqueue.queues.base import GpuRequest, QueueSystem, log_folder
from dask_rig.scaling.backend import GroupStatus

_IDLE, _REMOVED, _COMPLETED, _HELD = "1", "3", "4", "5"
# Hold code 16 only means that the job's input is still being spooled.
_STATUS = "ifThenElse(JobStatus==5&&HoldReasonCode=?=16,1,JobStatus)"
_REASON = "ifThenElse(JobStatus==5,HoldReason,LastRejMatchReason)"
_NOT_BEFORE, _FIRST_WAIT_SECONDS = "DaskRigNotBefore", 180
_MODEL = re.compile(r'DeviceName\s*==\s*"([^"]*)"')


def _setting(job: Job, name: str) -> str | None:
    """Names are read without regard to case, or to a form such as request_gpus or +RequestGPUs."""
    settings = job.job_header_dict.items()
    found = (v for k, v in settings if re.sub(r"^\+|^my\.|_", "", k.lower()) == name)
    return next(map(str, found), None)


class HTCondor(QueueSystem):
    def nodes_in(self, job: Job) -> int | None:
        count = _setting(job, "machinecount") or ""
        return int(count) if count.isdigit() else None

    def ask_for_nodes(self, job: Job, nodes: int) -> None:
        if nodes > 1:
            self.node_launcher(job, None)

    def node_launcher(self, job: Job, given: str | None) -> str:
        raise OptionError("an HTCondor job has one node here; scale to more jobs instead")

    def warnings_in(self, job: Job) -> list[str]:
        names = ("killsig", "removekillsig", "holdkillsig")
        return [name.strip('"') for name in (_setting(job, own) for own in names) if name]

    def passes_prologue(self, nodes: int) -> bool:
        """There is no script, and any user of the pool can read a job's arguments."""
        return True

    def source(self, path: str) -> str:
        copy = f'"$_CONDOR_SCRATCH_DIR"/{os.path.basename(path)}'
        choice = f"prologue={copy}; test -r {copy} || prologue={self.join([path])}"
        return "; ".join([choice, shell.source('"$prologue"')])

    def add_tag(self, job: Job) -> None:
        job.job_header_dict["MY.DaskRigTag"] = f'"{job.tag}"'

    def start_after(self, job: Job, other: str) -> None:
        """Only DAGMan has dependencies. So it waits for a time, which the other job moves on."""
        job.job_header_dict[f"MY.{_NOT_BEFORE}"] = int(time.time()) + _FIRST_WAIT_SECONDS
        earlier, wanted = _setting(job, "requirements"), f"time() > MY.{_NOT_BEFORE}"
        job.job_header_dict.pop("requirements", None)
        job.job_header_dict["requirements"] = f"({earlier}) && {wanted}" if earlier else wanted

    async def postpone(self, job: Job, id: str, seconds: float) -> None:
        until = str(int(time.time() + seconds))
        (await commands.run(["condor_qedit", *_schedd_of(job), id, _NOT_BEFORE, until])).checked()

    async def own_jobs(self, job: Job) -> dict[str, str]:
        ours = ["-constraint", f"DaskRigTag=!=undefined&&JobStatus!={_REMOVED}"]
        return commands.by_first_word(await _condor_q(job, *ours, "-af:j", "DaskRigTag"))

    def send_files(self, job: Job, paths: Sequence[str]) -> None:
        """Where the pool turns out to share our disk, HTCondor sends none, and none is needed."""
        paths = list(dict.fromkeys(paths))
        if not paths or (_setting(job, "shouldtransferfiles") or "").strip().upper() == "NO":
            return
        if len(set(map(os.path.basename, paths))) < len(paths) or "," in "".join(paths):
            raise OptionError(
                f"HTCondor cannot send {' and '.join(paths)} with a job, as two have one name or a "
                "path has a comma; rename them, or set should_transfer_files to NO"
            )
        own = [path.replace("$", "$(DOLLAR)") for path in paths]
        # Of two settings of one name, the later counts.
        earlier = _setting(job, "transferinputfiles")
        job.job_header_dict.pop("transfer_input_files", None)
        job.job_header_dict["transfer_input_files"] = ",".join(filter(None, [earlier, *own]))

    def join(self, words: Sequence[str]) -> str:
        # Empty quotes mean nothing to the shell, and keep $(a) and $$(a) from being macros.
        return shlex.join(words).replace("$", "$''")

    def finish_script(self, job: Job, command: str) -> None:
        upstream.set_command(job, command)
        if folder := job.job_header_dict.get("LogDirectory"):
            job.job_header_dict["LogDirectory"] = str(folder).replace("$", "$(DOLLAR)")

    def gpus_in(self, job: Job) -> list[GpuRequest]:
        if (number := _setting(job, "requestgpus")) is None:
            return []
        model = _MODEL.search(_setting(job, "requiregpus") or "")
        return [GpuRequest(int(number) if number.isdigit() else None, model[1] if model else None)]

    def ask_for_gpus(self, job: Job, request: GpuRequest) -> None:
        job.job_header_dict["request_gpus"] = request.number
        if request.model:
            earlier = _setting(job, "requiregpus")
            wanted = f'DeviceName == "{request.model}"'
            job.job_header_dict["require_gpus"] = f"({earlier}) && {wanted}" if earlier else wanted

    def walltime_of(self, job: Job) -> float | None:
        limits = (_setting(job, name) for name in ("allowedexecuteduration", "maxruntime"))
        return min((float(limit) for limit in limits if limit and limit.isdigit()), default=None)

    async def survey(self, job: Job, ids: Sequence[str]) -> dict[str, GroupStatus]:
        listing = await _condor_q(job, *ids, "-af:j", _STATUS, _REASON)
        rows = re.findall(r"^\s*(\d+\.\d+)\s+(\d)\s+(.*)$", listing, re.MULTILINE)
        return dict.fromkeys(ids, GroupStatus("ended")) | {id: _status(*rest) for id, *rest in rows}

    async def logs_of(self, job: Job) -> list[Path]:
        return [log_folder(job) / f"worker-{job.job_id}.{stream}" for stream in ("err", "out")]


def _schedd_of(job: Job) -> list[str]:
    """Whatever picks the schedd for condor_rm picks it for the other commands."""
    pairs = itertools.pairwise(shlex.split(job.cancel_command))
    return [word for pair in pairs if pair[0] in ("-name", "-pool") for word in pair]


async def _condor_q(job: Job, *arguments: str) -> str:
    return (await commands.run(["condor_q", *_schedd_of(job), *arguments])).checked()


def _status(status: str, reason: str) -> GroupStatus:
    if status == _IDLE:
        return GroupStatus("queued", "" if reason == "undefined" else reason.strip())
    if status == _HELD:
        return GroupStatus("ended", f"it was put on hold: {reason}")
    return GroupStatus("ended" if status in (_REMOVED, _COMPLETED) else "running")
