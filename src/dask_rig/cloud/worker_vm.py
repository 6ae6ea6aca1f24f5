"""On a worker's VM: its workers, which drain when the provider takes a spot VM back."""

import asyncio
import contextlib
import importlib
import json
import logging
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

from distributed import rpc

from dask_rig.cloud.host import ask_metadata
from dask_rig.deploy.remote import WORKER_MODULE
from dask_rig.launch.losses import EVENT_TOPIC
from dask_rig.options.command_line import unpack
from dask_rig.scaling.launchers import NOTICES_TOPIC, SPOT_NOTICE

logger = logging.getLogger("dask_rig")

_POLL_SECONDS, _EVENT_SECONDS = 1.0, 5.0


def _on_aws() -> bool:
    lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
    token = {"X-aws-ec2-metadata-token": ask_metadata("aws", "latest/api/token", lifetime, "PUT")}
    # Not found, until there is a notice.
    return bool(ask_metadata("aws", "latest/meta-data/spot/instance-action", token))


def _on_gcp() -> bool:
    return ask_metadata("gcp", "computeMetadata/v1/instance/preempted").strip() == "TRUE"


def _on_azure() -> bool:
    listed = json.loads(ask_metadata("azure", "metadata/scheduledevents?api-version=2020-07-01"))
    names = [n for e in listed["Events"] if e["EventType"] == "Preempt" for n in e["Resources"]]
    # A VM also hears of its neighbours' events.
    own = "metadata/instance/compute/name?api-version=2021-02-01&format=text"
    return bool(names) and ask_metadata("azure", own) in names


def _watch_for_notice(
    cloud: str, name: str, scheduler: str, connection_args: dict[str, Any]
) -> None:
    """On a notice, this process gets SIGTERM."""
    has_notice = {"aws": _on_aws, "gcp": _on_gcp, "azure": _on_azure}[cloud]
    text = f"the provider is taking back the VM of {name}, whose workers hand over"

    async def tell_scheduler() -> None:
        async with (
            asyncio.timeout(_EVENT_SECONDS),
            rpc(scheduler, connection_args=connection_args) as comm,
        ):
            await comm.log_event(topic=NOTICES_TOPIC, msg={"launcher": name, "notice": SPOT_NOTICE})
            await comm.log_event(topic=EVENT_TOPIC, msg={"action": "spot-notice", "message": text})

    def poll() -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with contextlib.suppress(Exception):  # No notice, or no answer this time.
                if has_notice():
                    break
        logger.warning("%s", text)
        os.kill(os.getpid(), signal.SIGTERM)
        with contextlib.suppress(OSError):
            asyncio.run(tell_scheduler())

    threading.Thread(target=poll, name="dask-rig-spot-notice", daemon=True).start()


def main(
    folder: Path, settings: dict[str, Any], name: str, scheduler: str, spot_on: str | None
) -> None:
    options = unpack(settings["options"])
    if spot_on:
        arguments = options["security"].get_connection_args("worker")
        _watch_for_notice(spot_on, name, scheduler, arguments)
    command = importlib.import_module(WORKER_MODULE).main
    command([scheduler, "--name", name, "--managed"], obj=options)
