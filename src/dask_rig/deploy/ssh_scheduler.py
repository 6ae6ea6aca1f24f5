"""The scheduler of an SSHCluster, on its first host."""

import ipaddress
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from distributed.utils import get_ip

from dask_rig.deploy import scheduler as schedulers
from dask_rig.process import ssh_session


async def serve(given: Mapping[str, Any], peers: Sequence[str]) -> None:
    ssh_address = os.environ.get("SSH_CONNECTION", f"- - {schedulers.LOOPBACK}").split()[2]
    is_placed = given.get("host") or given.get("interface")
    host = None if is_placed else _reachable(ssh_address, peers)
    try:
        scheduler = await schedulers.make_scheduler(**{**given, "host": given.get("host") or host})
    except (RuntimeError, OSError, ValueError, TypeError) as error:
        raise schedulers.scheduler_error(error, given["port"]) from error
    is_private = given["dashboard"] and schedulers.is_loopback(given["dashboard_address"])
    answer = {
        "address": scheduler.contact_address or scheduler.address,
        "listening": scheduler.address,
        "is_on_ssh_address": not scheduler.contact_address and scheduler.ip == ssh_address,
        "private_dashboard": is_private and scheduler.http_server.port,
    }
    print(f"{ssh_session.ANSWER}{json.dumps(answer)}", flush=True)
    try:
        await scheduler.finished()
    finally:
        await scheduler.close()


def _reachable(ssh_address: str, peers: Sequence[str]) -> str:
    """The address that SSH came in on, unless that is loopback and other hosts need more."""
    address = ssh_address
    for peer in peers:
        if ipaddress.ip_address(address).is_loopback:
            address = get_ip(peer)
    return f"[{address}]" if ":" in address else address
