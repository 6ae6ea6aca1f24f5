"""The scheduler that a cluster class runs in the caller's process."""

import re
from collections.abc import Mapping
from typing import Any

from distributed import Scheduler, Security
from distributed.comm.addressing import parse_host_port
from distributed.utils import get_ip_interface

from dask_rig import extension, monitor
from dask_rig._upstream import listeners
from dask_rig._upstream.gpu_metrics import servers_without_gpu_metrics
from dask_rig._upstream.queuing import has_default_saturation
from dask_rig._upstream.scheduler_records import HTTP_PREFIX_KEY
from dask_rig.deploy.short_tasks import ShortTasks
from dask_rig.errors import LaunchError
from dask_rig.launch.draining_part import Draining
from dask_rig.network.keys import protocol_of
from dask_rig.options import Options
from dask_rig.script.lookup import ScriptNames

LOOPBACK = "127.0.0.1"
DASHBOARD_PORT = 8787
ON_OWN_ADDRESS = f"port {DASHBOARD_PORT} on the scheduler's address"


def scheduler_error(error: BaseException, port: int) -> LaunchError:
    while error.__cause__ is not None:
        error = error.__cause__
    fix = (
        f"; choose another scheduler_port than {port}"
        if isinstance(error, OSError) and port
        else ""
    )
    return LaunchError(f"the scheduler failed to start: {error}{fix}")


def make_scheduler(**options: Any) -> Scheduler:
    with servers_without_gpu_metrics():
        scheduler = Scheduler(**options)
    extend(scheduler)
    return scheduler


def extend(scheduler: Scheduler) -> None:
    """With the parts that dask-rig's own clusters have from the start."""
    listeners.ignore_late_handshakes()
    monitor.attach(scheduler)
    extension.install(scheduler, Draining)
    extension.install(scheduler, ScriptNames)
    if has_default_saturation(scheduler):
        extension.install(scheduler, ShortTasks)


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


def settings_among(
    keywords: dict[str, Any], scheduler_options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """On a cluster that spans hosts, these two keywords are the scheduler's. Removes them."""
    own: dict[str, Any] = {
        name: keywords.pop(name) for name in ("host", "dashboard_address") if name in keywords
    }
    return {**(scheduler_options or {}), **own}


def reachable_settings(
    given: Mapping[str, Any], options: Options, security: Security
) -> dict[str, Any]:
    """For a scheduler that other hosts reach. Its HTTP routes have no TLS, so stay on loopback."""
    settings = {"port": 0, "protocol": protocol_of(options, security), "security": security}
    if options.interface and not given.get("host"):
        settings["interface"] = options.interface
    if options.scheduler_file:
        settings["scheduler_file"] = options.scheduler_file
    address = given.get("dashboard_address", f"{LOOPBACK}:{DASHBOARD_PORT}")
    has_page = address is not None and given.get("dashboard") is not False
    page = {"dashboard": has_page, "dashboard_address": address or f"{LOOPBACK}:0"}
    return {**settings, **given, **page}


def is_loopback(dashboard_address: Any) -> bool:
    return str(dashboard_address).startswith((LOOPBACK, "localhost"))


def link_to_dashboard(usual: str, dashboard_address: Any) -> str:
    """Dask's link names the scheduler's host, even if the dashboard is on loopback."""
    if not is_loopback(dashboard_address):
        return usual
    return re.sub(r"^(https?://)[^/]+(:\d+/)", rf"\g<1>{LOOPBACK}\2", usual)


def with_http_prefix(link: str, scheduler_info: Mapping[str, Any]) -> str:
    """Dask's link leaves it out, unless the user's own template for links has it."""
    page = f"{scheduler_info.get(HTTP_PREFIX_KEY, '/')}status"
    if link.endswith(page) or not link.endswith("/status"):
        return link
    return link.removesuffix("/status") + page
