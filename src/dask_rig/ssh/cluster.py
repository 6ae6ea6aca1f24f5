"""The cluster: a scheduler on the first host, and a launcher on each."""

import asyncio
import logging
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from distributed import Security

from dask_rig.deploy import scheduler
from dask_rig.deploy.grouped import GroupCluster, take_timing
from dask_rig.deploy.remote import forwarded_config, remote_options, without_launcher_class
from dask_rig.errors import OptionError
from dask_rig.network import keys
from dask_rig.options import values
from dask_rig.options.command_line import pack
from dask_rig.options.resolve import canonical
from dask_rig.options.signatures import shows_options
from dask_rig.scaling.backend import Backend, GroupStatus
from dask_rig.scaling.policy import ScalingTarget
from dask_rig.ssh.connections import Connector
from dask_rig.ssh.hosts import Host, parse_hosts, parse_jump_hosts
from dask_rig.ssh.remote_scheduler import RemoteScheduler
from dask_rig.ssh.session import Session

if TYPE_CHECKING:
    from dask_rig.options import keywords

_CLUSTER_KEYWORDS = ("name", "asynchronous", "loop", "scheduler_sync_interval", "shutdown_on_close")


@shows_options(without=("name", "dashboard_address", "host"))
class SSHCluster(GroupCluster):
    """Each host sizes itself. The first also runs the scheduler.

    A host is "name", "user@name:port", or a mapping of "host" and its own options.
    The options below are for each host. `prologue` is shell text to run ahead of Python,
    `jump_host` is as for `ssh -J`, and `tunnel` says whether to reach the scheduler through
    SSH (default: if its port cannot be reached). The other parameters mean what
    they do for `distributed.SSHCluster`.
    """

    group_unit = "hosts"

    def __init__(
        self,
        hosts: str | Sequence[str | Mapping[str, Any]] | Mapping[str, Mapping[str, Any] | None],
        connect_options: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        worker_options: Mapping[str, Any] | None = None,
        scheduler_options: Mapping[str, Any] | None = None,
        worker_class: type | str | None = None,
        remote_python: str | Sequence[str] | None = None,
        *,
        prologue: str | Sequence[str] | None = None,
        jump_host: Any = None,
        tunnel: bool | None = None,
        **rest: "Unpack[keywords.Ssh]",
    ) -> None:
        options: dict[str, Any] = dict(rest)
        if options.get("n_workers") is not None:
            raise OptionError("each host sizes itself; for a number on every host, give nprocs")
        parsed = parse_hosts(hosts, connect_options, remote_python, prologue)
        self._connector = Connector(parse_jump_hosts(jump_host, connect_options))
        timing, tunnel = take_timing(options), values.checked("tunnel", values.boolean, tunnel)
        own = {name: options.pop(name) for name in _CLUSTER_KEYWORDS if name in options}
        settings = scheduler.settings_among(options, scheduler_options)
        given = {**without_launcher_class(worker_class), **(worker_options or {}), **options}
        rig_options, _ = remote_options(given, {"silence_logs": logging.WARNING})
        security = keys.security_across_hosts(rig_options)
        for_scheduler, for_workers = (
            Security(**keys.as_text(security, role)) for role in ("scheduler", "worker")
        )
        working = [(h, _packed_for(h, given, for_workers)) for h in parsed if not _is_idle(h)]
        if not working:
            raise OptionError("no host has any workers; add a host, or drop nworkers=0")

        common = {"directory": os.getcwd(), "path": sys.path[:1], "config": forwarded_config()}
        settings = scheduler.reachable_settings(settings, rig_options, for_scheduler)
        self._dashboard_address = settings["dashboard_address"]
        first = {**common, "scheduler": settings, "peers": [host.name for host in parsed[1:]]}
        backend = _Hosts(
            self._connector, working, lambda: {**common, "address": self.scheduler.address}
        )
        self.set_up_fleet(backend, timing, rig_options, None, ScalingTarget(groups=len(working)))
        super().__init__(
            make_scheduler=lambda: RemoteScheduler(
                self._connector, parsed[0], first, security, tunnel
            ),
            security=security,
            **own,
        )

    def after_close(self) -> None:
        super().after_close()
        self._connector.close()

    @property
    def dashboard_link(self) -> str:
        """Through the SSH connection, unless the dashboard was given an address."""
        if port := getattr(self.scheduler, "forwarded_port", None):
            link = f"http://{scheduler.LOOPBACK}:{port}/status"
            return scheduler.with_http_prefix(link, self.scheduler_info)
        return str(super().dashboard_link)


def _is_idle(host: Host) -> bool:
    return any(canonical(k) == "n_workers" and str(v) == "0" for k, v in host.overrides.items())


def _packed_for(host: Host, given: Mapping[str, Any], security: Security) -> str:
    overridden = set(map(canonical, host.overrides)) - {None, "env"}
    shared = {name: value for name, value in given.items() if canonical(name) not in overridden}
    try:
        defaults = {"silence_logs": logging.WARNING}
        options, written = remote_options({**shared, **host.overrides}, defaults)
        if "env" in host.overrides:
            written["env"] = {**(remote_options(shared)[0].env or {}), **(options.env or {})}
        return pack({**written, "security": security})
    except OptionError as error:
        raise type(error)(f"for the host {host.label}: {error}") from None


class _Hosts(Backend):
    def __init__(
        self,
        connector: Connector,
        hosts: Sequence[tuple[Host, str]],
        common: Callable[[], Mapping[str, Any]],
    ) -> None:
        super().__init__()
        self.capacity = len(hosts)
        self._connector, self._common = connector, common
        # One that has been lost goes to the back, so that it cannot keep the others waiting.
        self._free = list(hosts)
        self._taken: dict[str, tuple[Session, str]] = {}

    async def start(self, name: str, is_wanted: Callable[[], bool]) -> None:
        host, packed = self._free.pop(0)
        settings = {**self._common(), "name": name, "packed": packed}
        session = Session(self._connector, host, settings)
        self._taken[name] = session, packed
        self.accepted[name] = await session

    def note_ready(self, name: str) -> None:
        self._taken[name][0].echo()

    async def stop(self, names: Collection[str]) -> None:
        await asyncio.gather(*(self._taken[name][0].close() for name in names))
        self._free += [(s.host, packed) for s, packed in map(self._taken.pop, names)]

    async def survey(self, names: Collection[str]) -> Mapping[str, GroupStatus]:
        endings = {name: self._taken[name][0].ending for name in names}
        return {name: GroupStatus("ended", how) for name, how in endings.items() if how}

    async def explain(self, name: str) -> str:
        return str(self.accepted[name].explain()) if name in self.accepted else ""

    def label(self, name: str) -> str:
        return f"the launcher on {self._taken[name][0].host.label}"
