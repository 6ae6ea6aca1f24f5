"""Which of a parallel launch's tasks this process is, from its launcher's variables."""

import contextlib
import hashlib
import itertools
import os
import socket
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dask_rig.errors import OptionError

#: Set for the script, so that a `dask-rig run` inside it is not taken for another task.
INSIDE_VARIABLE = "_DASK_RIG_IN_ALLOCATION"
# Slurm numbers its batch, extern and interactive steps from here.
_SPECIAL_STEPS = 0xFFFFFFF0


class _Launcher(NamedTuple):
    """The names of its variables."""

    rank: str
    size: str = ""
    #: How many tasks are on this node.
    local_size: str = ""
    #: One that only this launcher sets, if others set `rank` too.
    mark: str = ""


_SLURM = _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
# These start their own daemons with srun, or run inside its tasks, so they come before it.
_ABOVE_SLURM = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", mark="TORCHELASTIC_RUN_ID"),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", mark="MPI_LOCALNRANKS"),
    _Launcher("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_SIZE"),
    _Launcher("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
)
_PALS = _Launcher("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_SIZE")
# srun's MPI plugins set these too.
_OTHERS = (
    _PALS,
    _Launcher("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_SIZE"),
    _Launcher("PMI_ID", "PMI_SIZE", "MPI_LOCALNRANKS"),
    _Launcher("PMIX_RANK"),
    _Launcher("ALPS_APP_PE"),
)
# pbsdsh's and blaunch's, with the first task's number, which a job's own script may have as well.
_TASK_NUMBERS = {"PBS_VNODENUM": 0, "PBS_NODENUM": 0, "LSF_PM_TASKID": 1}
# What every task of one launch agrees on, and another launch does not.
_IDENTITY = (
    *("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports", "I_MPI_HYDRA_UUID", "MPIRUN_ID"),
    *("PALS_APID", "ALPS_APP_ID", "FLUX_JOB_ID", "TORCHELASTIC_RUN_ID"),
    *("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID"),
)
_SLURM_IDENTITY = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
# How the file PALS_APINFO begins: a version, a length, and then an item's size, an offset and a
# count for each of its network profiles, its commands and its tasks.
_PALS_HEADER, _PALS_VERSIONS = struct.Struct("iN" + "NNi" * 3), range(1, 6)


@dataclass(frozen=True)
class Task:
    rank: int
    size: int
    node: str
    launch_id: str
    is_on_only_node: bool


def this_task(environ: Mapping[str, str], ntasks: int | None = None) -> Task | None:
    """None unless this is one of several. `ntasks` is for a launcher that does not say."""
    if INSIDE_VARIABLE in environ:
        return None
    numbers = {name: int(value) for name, value in environ.items() if _is_count(value)}
    if (launcher := _launcher_of(environ, numbers)) is None:
        _refuse_copies(numbers)
        return None
    rank, size = numbers[launcher.rank], numbers.get(launcher.size)
    if launcher is _PALS:
        size = _tasks_in_pals_file(environ.get("PALS_APINFO", "")) or size
    if (size := size or ntasks) == 1:
        return None
    if size is None or rank >= size:
        raise OptionError(
            f"this is task {rank} of a parallel launch ({launcher.rank}), which does not say how "
            "many tasks it has; give that number as --ntasks, or --alone for each task to run the "
            "script on a cluster of its own"
        )
    if launcher is _SLURM:
        identity = list(map(environ.get, _SLURM_IDENTITY))
        node = environ.get("SLURMD_NODENAME") or socket.gethostname()
        is_on_only_node = numbers.get("SLURM_STEP_NUM_NODES") == 1
    else:
        identity = list(map(environ.get, _IDENTITY))
        if launcher.mark == "TORCHELASTIC_RUN_ID":
            identity.append(environ.get("MASTER_PORT"))
        elif launcher.local_size == "MPI_LOCALNRANKS":
            identity.append(_hydra_port())
        node, is_on_only_node = socket.gethostname(), numbers.get(launcher.local_size) == size
    facts = repr([*identity, size, sys.argv[1:], os.getuid()])
    return Task(rank, size, node, hashlib.sha256(facts.encode()).hexdigest()[:24], is_on_only_node)


def _is_count(text: str) -> bool:
    return text.isdecimal() and len(text) < 20


def _launcher_of(environ: Mapping[str, str], numbers: Mapping[str, int]) -> _Launcher | None:
    for launcher in _ABOVE_SLURM:
        if launcher.rank in numbers and (launcher.mark or launcher.rank) in environ:
            return launcher
    other = next((launcher for launcher in _OTHERS if launcher.rank in numbers), None)
    if numbers.get("SLURM_STEP_ID", _SPECIAL_STEPS) >= _SPECIAL_STEPS or _SLURM.rank not in numbers:
        return other
    rank, size = numbers[_SLURM.rank], numbers.get(_SLURM.size)
    if other and (numbers[other.rank], numbers.get(other.size, size)) != (rank, size):
        return other
    # Under --pty only the first task has a terminal, and runs what the user types. Tasks that
    # are started from that shell inherit the variable, but not the terminal.
    is_typed = "SLURM_PTY_PORT" in environ and (os.isatty(0) or os.isatty(2))
    return None if is_typed else _SLURM


def _refuse_copies(numbers: Mapping[str, int]) -> None:
    for name, first in _TASK_NUMBERS.items():
        if numbers.get(name, first) > first:
            raise OptionError(
                f"this is one of several copies ({name}={numbers[name]}) that cannot find each "
                "other; start them with mpiexec, or give --alone for each to run the script on a "
                "cluster of its own"
            )


def _tasks_in_pals_file(path: str) -> int | None:
    """With PMIx, PALS puts the number of tasks in no variable."""
    with contextlib.suppress(OSError, struct.error), open(path, "rb") as file:
        version, *_, tasks = _PALS_HEADER.unpack(file.read(_PALS_HEADER.size))
        return int(tasks) if version in _PALS_VERSIONS and tasks > 0 else None
    return None


def _hydra_port() -> str | None:
    """MPICH names a launch only by the port of its mpiexec, which each node's proxy is given."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            for flag, address in itertools.pairwise(parent.cmdline()):
                if flag == "--control-port":
                    return str(address.rpartition(":")[2])
    return None
