"""How many GPUs and workers one job has, worked out without a GPU or a job."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from dask_rig.deploy.preparation import warn
from dask_rig.deploy.remote import hypothetical_machine, wants_gpus
from dask_rig.errors import OptionError
from dask_rig.jobqueue.queues.base import GpuRequest
from dask_rig.options import Options, values
from dask_rig.planning import Slot, plan
from dask_rig.planning.records import counted

_ANY_MEMORY = 2**50


def agreed_gpus(
    gpus_per_job: Any, gpu_type: Any, in_directives: Sequence[GpuRequest]
) -> GpuRequest:
    """The one request that the keywords and the user's own directives come to."""
    number = values.checked("gpus_per_job", values.whole_number(0, 1024), gpus_per_job)
    if gpu_type is not None and not re.fullmatch(r"\w[\w.+ -]*", str(gpu_type)):
        raise OptionError(
            f"bad gpu_type {gpu_type!r}: expected the queue's name for it, as in a100"
        )
    numbers = {n for n in (number, *(request.number for request in in_directives)) if n is not None}
    if len(numbers) > 1 or (in_directives and number == 0 and in_directives[0].number is None):
        said = "" if number is None else f"gpus_per_job={number}, but "
        asked = " and ".join(str(request.number or "some") for request in in_directives)
        raise OptionError(f"{said}the job's directives ask for {asked} GPUs; keep only one request")
    if in_directives and not numbers:
        raise OptionError(
            "the job's directives ask for GPUs without saying how many; give gpus_per_job too"
        )
    if gpu_type and in_directives and all(request.model != gpu_type for request in in_directives):
        raise OptionError(
            f"gpu_type={gpu_type!r}, but the job's directives ask for "
            f"{in_directives[0].model or 'any type'}; keep only one request"
        )
    if gpu_type and not any(numbers):
        raise OptionError("gpu_type needs a number of GPUs; give gpus_per_job too")
    return GpuRequest(max(numbers, default=0), gpu_type)


def agreed_nodes(nodes_per_job: Any, in_directives: int | None) -> int:
    nodes = values.checked("nodes_per_job", values.whole_number(1, 65535), nodes_per_job)
    if nodes and in_directives and nodes != in_directives:
        raise OptionError(
            f"nodes_per_job={nodes}, but the job's directives ask for "
            f"{counted(in_directives, 'node')}; keep only one request"
        )
    return int(nodes or in_directives or 1)


def size_job(
    options: Options, gpus: int, cores: int, memory: int
) -> tuple[list[Slot], Mapping[str, Any]]:
    """The workers on each node of a job, and the options that make its launcher agree."""
    if wants_gpus(options) and not gpus:
        raise OptionError("those options need GPUs, and the jobs ask for none; give gpus_per_job")
    if options.total_cores or options.total_memory:
        raise OptionError(
            "a job's cores and memory are its totals; drop total_cores and total_memory"
        )
    # A job may see GPUs that it was not given, so "none" is said outright.
    choice = options.gpus or ("all" if gpus else "none")
    planned = plan(hypothetical_machine(cores, memory or _ANY_MEMORY, gpus), options, gpus=choice)
    for warning in planned.warnings:
        warn(warning)
    if cores < len(planned):
        warn(
            f"cores={cores} is for the whole job, so its {len(planned)} workers share "
            f"{counted(cores, 'core')}; raise cores to {len(planned)} or more"
        )
    sizes: dict[str, Any] = {"gpus": choice, "total_cores": cores}
    sizes["total_memory"] = memory or None
    on_gpus = [slot for slot in planned if slot.gpus]
    if on_gpus and choice == "all" and not options.workers:
        # These take the first GPUs, should the job see more than it asked for.
        sizes.update(n_workers=len(on_gpus))
        if on_gpus[0].sharers > 1:
            sizes.update(workers_per_gpu=on_gpus[0].sharers)
        else:
            sizes.update(gpus_per_worker=len(on_gpus[0].gpus))
    elif not on_gpus and not options.workers and len(planned) > options.cpu_workers:
        sizes.update(n_workers=len(planned) - options.cpu_workers)
    return list(planned), sizes
