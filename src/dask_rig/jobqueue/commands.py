"""Running a queue's own commands."""

import asyncio
import contextlib
import os
import re
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dask_rig.errors import LaunchError

COMMAND_SECONDS = 120.0
_NOT_PASSED_ON = re.compile(
    # A user's habitual filters would hide our jobs from us.
    r"SQUEUE_|SINFO_|SCANCEL_"
    # What describes the job that we may be running in would be inherited by those that we submit.
    r"|SLURM_(ARRAY|CPU_BIND|CPUS|DISTRIBUTION|GPUS|GTIDS|JOB|LOCALID|MEM|NNODES|NODE|NPROCS|NTASKS"
    r"|OVERCOMMIT|PROCID|PTY|SRUN|STEP|TASK|THREADS|TRES)|SLURMD_NODENAME$|SRUN_CPUS_PER_TASK$"
    r"|(NCPUS|NHOSTS|NSLOTS|PBS_JOBID|PBS_NODEFILE|LSB_CG_MEMLIMIT|LSB_DJOB_NUMPROC|LSB_MCPU_HOSTS"
    r"|_CONDOR_MACHINE_AD|_CONDOR_SCRATCH_DIR)$"
    # With qsub -V, every job would take the GPUs that these name on this host.
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$|SGE_GPU$|SGE_HGR_"
)


class NotRunError(LaunchError):
    """The command never started, and so has had no effect."""


class Answer(NamedTuple):
    command: str
    status: int | None
    output: str
    stderr: str

    def checked(self) -> str:
        if self.status:
            said = self.stderr.strip() or self.output.strip() or f"status {self.status}"
            raise LaunchError(f"{self.command} said: {said}")
        return self.output


async def run(
    command: Sequence[str], name: str | None = None, env: Mapping[str, str] | None = None
) -> Answer:
    name = name or command[0]
    inherited = {k: v for k, v in os.environ.items() if not _NOT_PASSED_ON.match(k)}
    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env={**inherited, **(env or {})},
            # Ctrl-C must not cut a submission off before it has told us the job's id.
            start_new_session=True,
        )
    except OSError as error:
        raise NotRunError(
            f"cannot run {name} ({error.strerror}); start the cluster on a host that submits jobs"
        ) from None
    try:
        streams = await asyncio.wait_for(process.communicate(), COMMAND_SECONDS)
    except TimeoutError:
        raise LaunchError(f"{name} did not answer within {COMMAND_SECONDS:g} s") from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
    return Answer(name, process.returncode, *(data.decode(errors="replace") for data in streams))


def by_first_word(listing: str) -> dict[str, str]:
    """Of a listing whose lines begin with a job's id."""
    return dict(re.findall(r"^\s*(\S+) +(.*)$", listing, re.MULTILINE))


async def call_for_job(command: Sequence[str], shell: bool) -> str:
    """In place of dask-jobqueue's own, which has no time limit, and drops stderr."""
    if not shell:
        return (await run(command)).checked()
    line = " ".join(command).removesuffix(" 2> /dev/null")  # As LSF's job submits.
    return (await run(["/bin/sh", "-c", line], line.partition("<")[0])).checked()
