"""Each task's part: find the first task's scheduler, start what it grants, and stay to the end."""

import asyncio
import contextlib
import dataclasses
import json
import math
import os
import signal
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dask.utils import format_time
from distributed import Security, connect
from distributed.comm.core import Comm

from dask_rig.allocation.grants import Grant, Offer
from dask_rig.allocation.tasks import Task
from dask_rig.background import Background
from dask_rig.deploy.host import RigWorker
from dask_rig.deploy.remote import REMOTE_DEFAULTS
from dask_rig.errors import LaunchError, RigError
from dask_rig.machine import Machine, limits, probe
from dask_rig.options import Options
from dask_rig.options.declarations import Use, names_for
from dask_rig.planning.devices import Devices

OPERATION = "rig_allocation"
_RENDEZVOUS_SECONDS = 120.0
_ATTEMPT_SECONDS, _POLL_SECONDS = 5.0, 0.1


def rendezvous_file(folder: Path, task: Task) -> Path:
    return folder / f"run-{task.launch_id}.json"


def rendezvous_seconds(options: Options) -> float:
    return options.death_timeout or _RENDEZVOUS_SECONDS


async def follow(task: Task, folder: Path, options: Options, given: Mapping[str, Any]) -> None:
    """For every task but the first."""
    path, limit = rendezvous_file(folder, task), rendezvous_seconds(options)
    deadline = time.monotonic() + limit
    trouble = f"{path} never appeared; give a --shared-directory that every node can read"
    while time.monotonic() < deadline:
        # Read afresh each time, as a killed launch may have left one of the same name.
        with contextlib.suppress(OSError, ValueError):
            os.listdir(folder)  # Or NFS would go on saying that the file is missing.
            rendezvous = json.loads(path.read_bytes())
            address, security = rendezvous["address"], Security(**rendezvous["security"])
            trouble = f"{address} cannot be reached; name the right network with --interface"
            comm = await connect(
                address, _ATTEMPT_SECONDS, **security.get_connection_args("worker")
            )
            break
        await asyncio.sleep(_POLL_SECONDS)
    else:
        raise LaunchError(f"task {task.rank} on {task.node} waited {format_time(limit)}: {trouble}")
    await join(comm, task, address, security, options, given)


async def join(
    comm: Comm,
    task: Task,
    address: str,
    security: Security,
    options: Options,
    given: Mapping[str, Any],
) -> None:
    """Errors go to the first task, which reports one of them."""
    workers: RigWorker | None = None

    async def start(machine: Machine, grant: Grant | None) -> None:
        nonlocal workers
        with contextlib.suppress(OSError):
            try:
                if grant is not None:
                    workers = _Granted(address, machine, grant, {**given, "security": security})
                    await workers
                    _drain_on_sigterm(workers, background)
            except Exception as error:
                text = str(error) if isinstance(error, RigError) else repr(error)
                await comm.write({"error": text})
            else:
                await comm.write({"workers": len(workers.slots) if workers else 0})

    background = Background(f"task {task.rank}")
    try:
        with contextlib.suppress(OSError):
            await comm.write({"op": OPERATION, "rank": task.rank, "node": task.node})
            machine = await asyncio.to_thread(probe)
            try:
                await comm.write({"offer": tuple(_offer(task, machine, options))})
            except RigError as error:
                await comm.write({"error": str(error)})
            if "grant" in (answer := await comm.read()):
                grant = answer["grant"] and Grant(*answer["grant"])
                background.start(start(machine, grant))
                await comm.read()  # The end, which may come before the workers have started.
    finally:
        background.cancel()
        await background.wait()
        if workers is not None:
            await workers.close()
        await comm.close()


def _offer(task: Task, machine: Machine, options: Options) -> Offer:
    gpus = () if options.gpus == "none" else Devices(machine, options).visible
    whole_node = {k: v for k, v in os.environ.items() if k != "SLURM_CPUS_PER_TASK"}
    caps = [*limits.batch_cpus(whole_node).values(), limits.cgroup_cpus(Path("/"))]
    return Offer(
        node=task.node,
        gpus=[gpu.mask_name for gpu in gpus],
        cpus=machine.cpus,
        cores=machine.cores,
        node_cores=min(filter(None, caps), default=math.inf),
        node_memory=machine.usable_memory,
    )


class _Granted(RigWorker):
    _defaults = REMOTE_DEFAULTS
    _reports_failure = False

    def __init__(self, address: str, own: Machine, grant: Grant, given: dict[str, Any]) -> None:
        self._granted = dataclasses.replace(
            own,
            cpus=tuple(grant.cpus),
            cpu_limits={"allocation": grant.cores},
            memory_limits={"allocation": grant.memory},
        )
        options = {k: v for k, v in given.items() if k not in names_for(Use.SCHEDULER)}
        if grant.gpus is not None:
            options["gpus"] = list(grant.gpus)
        super().__init__(address, asynchronous=True, **options)


def _drain_on_sigterm(workers: RigWorker, background: Background) -> None:
    """The first task passes the signal to the script instead."""
    if threading.current_thread() is threading.main_thread():
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGTERM, lambda: background.start(workers.drain())
        )
