"""Which VMs to ask a provider for, in order of preference. No I/O."""

import json
import random
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal

from dask_rig.cloud import user_data
from dask_rig.cloud.provider import CloudSettings, Provider, VmSpec
from dask_rig.cloud.settings import Role, Vendor
from dask_rig.errors import OptionError

# Below the ports that Linux gives out by itself.
_DELIVERY_PORTS = range(20000, 32768)


@dataclass(frozen=True, kw_only=True, repr=False)
class VmSpecs(Generic[CloudSettings]):
    provider: Provider[CloudSettings]
    settings: CloudSettings
    cluster: str
    receiver_files: Mapping[str, str]
    join_timeout: float
    #: Those that the firewall is known to let through, if the user has named any.
    worker_ports: tuple[int, ...] = ()
    # These are as the user gave them.
    gpu_vendor: Vendor | Literal["none"] | None = None
    spot: bool = False
    on_demand_fallback: bool = False
    self_delete: bool | None

    def check_workers(self) -> None:
        if self.on_demand_fallback and not self.spot:
            raise OptionError("on_demand_fallback is for spot VMs; add spot=True")
        types = self.settings.types("worker")
        if self.workers_have_gpus and not all(self._vendor("worker", type) for type in types):
            raise OptionError(
                f"only some of {', '.join(types)} are known to have GPUs; list types that "
                "are alike in that, or say whose GPUs they have with gpu_vendor"
            )

    @property
    def workers_have_gpus(self) -> bool:
        return any(self._vendor("worker", type) for type in self.settings.types("worker"))

    def _vendor(self, role: Role, type: str) -> Vendor | None:
        if role == "scheduler" or self.gpu_vendor is None:
            return self.settings.gpu_vendor(role, type)
        return None if self.gpu_vendor == "none" else self.gpu_vendor

    def for_scheduler(self, host: str, port: int) -> list[VmSpec[CloudSettings]]:
        """Its bundle comes to the scheduler's own port, the only one that the client can reach."""
        name, type = f"dask-{self.cluster}-scheduler", self.settings.types("scheduler")[0]
        return [self._spec("scheduler", name, type, (host, port), {})]

    def for_workers(self, group: str, scheduler: str) -> list[VmSpec[CloudSettings]]:
        """Every type as a spot VM comes before any at the full price."""
        markets: list[str | None] = [self.provider.name] if self.spot else []
        markets += [None] if self.on_demand_fallback or not self.spot else []
        return [
            self._spec(
                "worker",
                f"dask-{self.cluster}-worker-{secrets.token_hex(4)}",
                type,
                ("", random.SystemRandom().choice(self.worker_ports or _DELIVERY_PORTS)),
                {"name": group, "scheduler": scheduler, "spot_on": spot_on},
            )
            for spot_on in markets
            for type in self.settings.types("worker")
        ]

    def _spec(
        self, role: Role, name: str, type: str, listen: tuple[str, int], identity: dict[str, Any]
    ) -> VmSpec[CloudSettings]:
        provider, settings, vendor = self.provider, self.settings, self._vendor(role, type)
        is_spot, ends_itself = bool(identity.get("spot_on")), bool(settings.auto_shutdown)
        may_delete = (
            provider.vms_delete_themselves if self.self_delete is None else self.self_delete
        )
        deletes_itself = ends_itself and may_delete
        for_host = {
            "host": listen[0],
            "port": listen[1],
            "join_timeout": self.join_timeout,
            "powers_off": ends_itself,
            "deletion": provider.self_deletion(name, settings) if deletes_itself else None,
        }
        script = user_data.script(settings, vendor, is_spot, identity)
        if settings.debug:
            print(f"The script for {name}:\n{script}")
        files = {"script": script, "host.json": json.dumps(for_host), **self.receiver_files}
        return VmSpec(
            name=name,
            cluster=self.cluster,
            role=role,
            type=type,
            is_spot=is_spot,
            installs_driver=vendor == "nvidia" and bool(settings.bootstrap),
            deletes_itself=deletes_itself,
            user_data=user_data.render(name, files),
            delivery_port=listen[1],
            settings=settings,
        )
