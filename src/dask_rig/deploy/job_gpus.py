"""Which of a node's GPUs are a job's, where the queue does not hide the others."""

import contextlib
import errno
import os
import re
import socket
import subprocess
import time
from collections.abc import Sequence

from dask_rig.errors import LaunchError
from dask_rig.machine import Gpu, Machine, probe, vendors
from dask_rig.options import Options
from dask_rig.planning.devices import Devices, labels
from dask_rig.planning.records import counted

# Grid Engine lists what it granted of a resource map in a variable named after the resource.
_GRANTED = re.compile(r"SGE_GPU|SGE_HGR_(n?gpus?|gpu_card|cuda)", re.IGNORECASE)
_SLURM_GRANTED = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
# The job before this one may still be ending.
_WAIT_SECONDS, _POLL_SECONDS = 15.0, 0.5
_SINFO_SECONDS = 30.0

#: Open for as long as this process lives.
_locks: list[socket.socket] = []


def claim_gpus(wanted: int) -> None:
    """Sets this process's mask to that many GPUs that no other job has."""
    machine = probe()
    devices = Devices(machine, Options())
    visible = devices.choose(None)
    has_mask = machine.mask is not None or bool(machine.amd_masks)
    # With too few, planning says what is wrong.
    if len(visible) < wanted or (has_mask and len(visible) == wanted):
        return
    granted = _granted_by_grid_engine(visible)
    is_choice = len(visible) > wanted
    chosen: list[Gpu] = []
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        for gpu in granted if len(granted) == wanted else visible:
            if len(chosen) == wanted or gpu in chosen:
                continue
            if not (is_choice and gpu not in granted and _is_busy(machine, gpu)) and _lock(gpu):
                chosen.append(gpu)
        if len(chosen) == wanted:
            os.environ.update(devices.environment(chosen))
            return
        if time.monotonic() > deadline:
            raise LaunchError(
                f"the job asked for {counted(wanted, 'GPU')}, but of {labels(visible)} on "
                f"{machine.hostname} other jobs leave {len(chosen)} free, and the queue does not "
                "say which are this job's; ask for the resource by which the site counts GPUs, or "
                "set CUDA_VISIBLE_DEVICES in job_script_prologue"
            )
        time.sleep(_POLL_SECONDS)


def _granted_by_grid_engine(visible: Sequence[Gpu]) -> list[Gpu]:
    """Each site names its cards: 0, gpu0 or a UUID."""
    text = " ".join(value for name, value in os.environ.items() if _GRANTED.fullmatch(name))
    names = set(re.findall(r"(?:GPU|MIG)-[0-9a-f-]{36}|\d+", text))
    return [gpu for gpu in visible if names & {gpu.uuid, gpu.label}]


def _is_busy(machine: Machine, gpu: Gpu) -> bool:
    """AMD's driver does not say which card a process is on, and MPS's server is on them all."""
    return gpu.vendor == "nvidia" and not machine.mps and bool(vendors.processes_using(gpu))


def _lock(gpu: Gpu) -> bool:
    """A name in Linux's abstract namespace is one for all users, and goes when its owner dies."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0dask-rig-gpu-{gpu.uuid}")
    except OSError as error:
        lock.close()
        if error.errno == errno.EADDRINUSE:
            return False
        raise
    _locks.append(lock)
    return True


def hide_gpus_of_other_jobs() -> None:
    """In a job that the user submitted, where the queue says what it granted but sets no mask."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return
    if any(map(_GRANTED.fullmatch, os.environ)):
        devices = Devices(probe(), Options())
        if granted := _granted_by_grid_engine(devices.visible):
            os.environ.update(devices.environment(granted))
    # Slurm sets none for a job that asked for no GPU.
    node = os.environ.get("SLURMD_NODENAME")
    if not node or any(name in os.environ for name in _SLURM_GRANTED) or not probe().gpus:
        return
    # Where Slurm does not manage the GPUs, they come with the node.
    command = ["sinfo", "--all", "--noheader", "--Node", f"--nodes={node}", "--format=%G"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        resources = subprocess.check_output(command, text=True, timeout=_SINFO_SECONDS)
        if re.search(r"(^|,)gpu\b", resources, re.MULTILINE):
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
