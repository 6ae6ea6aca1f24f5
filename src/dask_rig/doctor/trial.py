"""Starting one worker per GPU, and sending data through each."""

import asyncio
import contextlib
import logging
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask.config
from distributed import Client, get_worker

from dask_rig.deploy.local import LocalRigCluster
from dask_rig.deploy.scheduler import LOOPBACK
from dask_rig.doctor import nvidia
from dask_rig.doctor.findings import Finding, ok, problem
from dask_rig.doctor.library_trial import try_libraries
from dask_rig.errors import RigError, RigWarning
from dask_rig.launch.losses import EVENT_TOPIC
from dask_rig.options import Options
from dask_rig.options.declarations import Use, names_for
from dask_rig.planning import Plan, Slot
from dask_rig.planning.shares import readable
from dask_rig.worker.current import here

_CHECK = "trial"
_DATA_BYTES = 4 * 2**20
_POLL_SECONDS = 0.05
_SEE_THE_LOG = "start with any finding above, or see the whole log with `dask-rig run`"


def try_workers(options: Options, planned: Plan, timeout: float) -> list[Finding]:
    """A host with no GPU tries one worker. One that fails does not stop the others."""
    slots = [slot for slot in planned if slot.gpus] or [planned[0]]
    given = {name: getattr(options, name) for name in names_for(Use.DOCTOR)}
    # A library that crashes its worker is reported at once.
    config = {"rig": {}, "jit-unspill": False, "distributed.scheduler.allowed-failures": 0}
    with _quiet(), dask.config.set(config):
        try:
            return asyncio.run(_try(given, slots, timeout))
        except (RigError, OSError) as error:
            return [problem(_CHECK, f"no cluster could be started: {error}", _SEE_THE_LOG)]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Whatever goes wrong is reported as a finding."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore", category=RigWarning):
            yield
    finally:
        logging.disable(before)


async def _try(given: dict[str, Any], slots: list[Slot], timeout: float) -> list[Finding]:
    given.update(host=LOOPBACK, dashboard_address=None, silence_logs=logging.CRITICAL)
    # Workers that are added to a running cluster fail one by one.
    async with (
        LocalRigCluster(0, asynchronous=True, restart_limit=0, **given) as cluster,
        Client(cluster, asynchronous=True, set_as_default=False) as client,
    ):
        cluster.scale(len(slots))
        findings = await asyncio.gather(*(_try_one(cluster, client, s, timeout) for s in slots))
    working = (slot for slot, found in zip(slots, findings, strict=True) if found.level == "ok")
    if gpus := [gpu for slot in working for gpu in slot.gpus]:
        findings += await try_libraries(given, gpus, timeout)
    return findings


async def _try_one(cluster: LocalRigCluster, client: Client, slot: Slot, timeout: float) -> Finding:
    who = f"GPU {slot.gpus[0].label}" if slot.gpus else "a CPU worker"
    fix = _SEE_THE_LOG + ("; or leave this GPU out with --gpus" if slot.gpus else "")
    data, started = os.urandom(_DATA_BYTES), time.monotonic()
    running = asyncio.ensure_future(_send_through(cluster, client, slot, data))
    try:
        # A task that is tied to a worker which has gone would wait for ever.
        while not (await asyncio.wait([running], timeout=_POLL_SECONDS))[0]:
            if failure := _failure_of(cluster, slot):
                return problem(_CHECK, f"{who}: {failure}", fix)
            if time.monotonic() - started > timeout:
                text = f"{who}: no data came back within {timeout:g} s"
                return problem(_CHECK, text, f"raise --timeout, or {fix}")
        returned = running.result()
    except Exception as error:
        return problem(_CHECK, f"{who}: {type(error).__name__}: {error}", fix)
    finally:
        running.cancel()
    if returned != data:
        fix = "stop using this host, and have its memory, disk and GPU tested"
        return problem(_CHECK, f"{who}: the data came back changed", fix)
    route = "its GPU and scratch folder" if slot.vendor == "nvidia" else "its scratch folder"
    who = f"the worker on {who}" if slot.gpus else who
    return ok(_CHECK, f"{who} passed {readable(len(data))} through {route}, unchanged")


async def _send_through(cluster: LocalRigCluster, client: Client, slot: Slot, data: bytes) -> Any:
    while not any(worker.name == slot.name for worker in cluster.scheduler.running):
        await asyncio.sleep(_POLL_SECONDS)
    [sent] = await client.scatter([data], workers=[slot.name], hash=False)
    return await client.submit(_round_trip, sent, workers=[slot.name], pure=False)


def _failure_of(cluster: LocalRigCluster, slot: Slot) -> str:
    events = (event for _, event in cluster.scheduler.get_events(EVENT_TOPIC))
    # On a busy host an event can be lost, and the cluster's own record comes a moment later.
    recorded = str(cluster.failures.get(slot.name) or "")
    return next((e["message"] for e in events if e.get("worker") == slot.name), recorded)


def _round_trip(data: bytes) -> bytes:
    if here().vendor == "nvidia":  # Only a library can reach an AMD GPU.
        data = nvidia.through_gpu(data)
    file = Path(get_worker().local_directory, "trial")
    file.write_bytes(data)
    return file.read_bytes()
