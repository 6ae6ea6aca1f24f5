"""The scheduler that a cluster class runs in the caller's process."""

from typing import Any

from distributed import Scheduler, Security
from distributed.comm.addressing import parse_host_port
from distributed.utils import get_ip_interface

from dask_rig import distributed_internals
from dask_rig.errors import LaunchError
from dask_rig.options import Options

LOOPBACK = "127.0.0.1"
DASHBOARD_PORT = 8787
ON_OWN_ADDRESS = f"port {DASHBOARD_PORT} on the scheduler's address"


def scheduler_error(error: BaseException, port: int) -> LaunchError:
    while error.__cause__ is not None:
        error = error.__cause__
    mend = (
        f"; choose another scheduler_port than {port}"
        if isinstance(error, OSError) and port
        else ""
    )
    return LaunchError(f"the scheduler failed to start: {error}{mend}")


def make_scheduler(**options: Any) -> Scheduler:
    with distributed_internals.servers_without_gpu_metrics():
        return Scheduler(**options)


def scheduler_options(options: Options, security: Security, dashboard: Any) -> dict[str, Any]:
    scheme, _, host = (options.host or ("" if options.interface else LOOPBACK)).rpartition("://")
    protocol = options.protocol or scheme or ("tls" if security.require_encryption else "tcp")
    own_address = get_ip_interface(options.interface) if options.interface else host
    if dashboard is None or dashboard is ON_OWN_ADDRESS:
        # Dask serves its health and metrics routes even without a dashboard.
        port = DASHBOARD_PORT if dashboard else 0
        address: Any = [(parse_host_port(own_address, 0)[0], port)]
    else:
        address = dashboard
    return {
        "host": host or None,
        "interface": options.interface,
        "protocol": f"{protocol.removesuffix('://')}://",
        "security": security,
        "scheduler_file": options.scheduler_file,
        "dashboard": dashboard is not None,
        "dashboard_address": address,
    }
