"""Limits that make the host smaller than it looks."""

import os
import resource
from collections.abc import Iterator

from dask_rig.doctor.findings import Finding, ok, warning
from dask_rig.machine import Machine
from dask_rig.options.values import format_spans
from dask_rig.planning import Plan
from dask_rig.planning.records import counted
from dask_rig.planning.shares import readable

_CHECK = "limits"
_FEW_FILES = 4096
_PROCESSES_PER_WORKER = 256
_FOR_CORES = {
    "cgroup": "raise the container's or job's CPU limit (--cpus), if the rest is meant for it",
    "Slurm": "ask Slurm for more (--cpus-per-task, --exclusive), if you need them",
}
_FOR_MEMORY = {
    "cgroup": "raise the container's or job's memory limit, if the rest is meant for it",
    "rlimit": "lift it with `ulimit -m unlimited`, unless a batch system set it",
    "Slurm": "ask Slurm for more (--mem), if you need it",
}


def check_limits(machine: Machine, planned: Plan) -> Iterator[Finding]:
    yield from _shrinking(machine)
    yield from _for_gpu_workers(machine, planned)
    yield from _per_process(machine, planned)
    granted = f"{counted(machine.cores, 'core')} and {readable(machine.usable_memory)} of memory"
    yield ok(_CHECK, f"workers share {granted}")


def _shrinking(machine: Machine) -> Iterator[Finding]:
    if len(machine.cpus) < (present := os.cpu_count() or 0):
        yield warning(
            _CHECK,
            f"this process may run on {len(machine.cpus)} of the host's {present} CPUs "
            f"({format_spans(machine.cpus)})",
            "widen its taskset or cpuset, or the job's binding (--cpu-bind=none), if you need them",
        )
    for who, cores in machine.cpu_limits.items():
        text = f"the {who} limit grants {cores:g} of {counted(len(machine.cpus), 'core')}"
        yield warning(_CHECK, text, _FOR_CORES.get(who, f"raise the {who} limit"))
    for who, size in machine.memory_limits.items():
        text = f"the {who} limit grants {readable(size)} of {readable(machine.memory)} of memory"
        yield warning(_CHECK, text, _FOR_MEMORY.get(who, f"raise the {who} limit"))


def _for_gpu_workers(machine: Machine, planned: Plan) -> Iterator[Finding]:
    gpus = [slot.gpus[0] for slot in planned if slot.gpus]
    if len(gpus) > machine.cores:
        text = f"{len(gpus)} GPU workers have only {counted(machine.cores, 'core')} to feed them"
        yield warning(_CHECK, text, "get at least one core per GPU, or use fewer GPUs")
    if far := [gpu.label for gpu in gpus if gpu.cpus and not set(gpu.cpus) & set(machine.cpus)]:
        yield warning(
            _CHECK,
            f"none of the CPUs near GPU {', '.join(far)} was granted, which slows its copies",
            "get CPUs on each GPU's own socket (in Slurm, --gres-flags=enforce-binding)",
        )


def _per_process(machine: Machine, planned: Plan) -> Iterator[Finding]:
    def limit(kind: int, hard: bool = False) -> float:
        value = resource.getrlimit(kind)[hard]
        return float("inf") if value == resource.RLIM_INFINITY else value

    if (space := limit(resource.RLIMIT_AS)) < float("inf"):
        yield warning(
            _CHECK,
            f"each process may map only {readable(int(space))}, and GPU drivers and thread "
            "pools map far more than they use",
            "lift it with `ulimit -v unlimited`",
        )
    if (files := limit(resource.RLIMIT_NOFILE, hard=True)) < _FEW_FILES:
        text = f"a process may open only {files:g} files, and loaders pass each tensor as one"
        yield warning(_CHECK, text, f"have the hard limit (`ulimit -Hn`) raised to {_FEW_FILES}")
    if (tasks := limit(resource.RLIMIT_NPROC)) < (needed := _PROCESSES_PER_WORKER * len(planned)):
        text = f"this user may have only {tasks:g} processes and threads in all"
        yield warning(_CHECK, text, f"raise it with `ulimit -u {needed}`")
    if machine.infiniband and (locked := limit(resource.RLIMIT_MEMLOCK)) < machine.usable_memory:
        text = f"InfiniBand needs locked memory, and a process may lock {readable(int(locked))}"
        yield warning(_CHECK, text, "lift it with `ulimit -l unlimited`")
