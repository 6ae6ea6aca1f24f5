"""Azure's keywords, and the request for a VM, in the REST API's own form. No I/O."""

import base64
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import dask.config

from dask_rig.cloud.provider import (
    VmSpec,
)
from dask_rig.cloud.settings import Role, Settings, Vendor, VmTypes
from dask_rig.errors import OptionError

_AMD_SIZES, _ARM_SIZES = r"_NG|MI300X|_V710_|_NV\d+as_v4", r"Standard_[A-Z]+\d+p"
_UBUNTU = {"publisher": "Canonical", "offer": "ubuntu-24_04-lts", "version": "latest"}
# Of a VM's fields, all others are under "properties".
_OUTER = ("tags", "plan", "identity", "zones", "extendedLocation", "placement", "properties")
WITH_VM = {"deleteOption": "Delete"}


@dataclass(kw_only=True, repr=False)
class AzureSettings(Settings):
    config_sections = ("azure", "azure.azurevm")
    of_place = ("location", "resource_group", "subscription_id", "vnet")

    location: str = ""
    resource_group: str = ""
    subscription_id: str | None = None
    vnet: str = ""
    subnet: str | None = None
    security_group: str = ""
    public_ingress: bool = True
    vm_size: VmTypes = ()
    scheduler_vm_size: VmTypes = ()
    vm_image: Mapping[str, Any] = field(default_factory=dict)
    disk_size: int = 50
    marketplace_plan: Mapping[str, str] = field(default_factory=dict)
    extra_vm_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("location", "resource_group", "vnet", "security_group"):
            if not getattr(self, name):
                raise OptionError(f"no {name} is set; give one, here or in Dask's config")
        plan = self.marketplace_plan
        if plan and not all(map(plan.get, ("name", "publisher", "product"))):
            raise OptionError(
                "marketplace_plan is incomplete; give its name, publisher and product"
            )
        self.extra_vm_options = _in_rest_form(self.extra_vm_options)

    @property
    def user_identity(self) -> str | None:
        """The id of the user's identity that a VM acts as, unless it has one of its own."""
        identity = self.extra_vm_options.get("identity", {})
        is_users = str(identity.get("type", "")).lower() == "userassigned"
        return next(iter(identity.get("userAssignedIdentities", ())), None) if is_users else None

    def type_keyword(self, role: Role) -> VmTypes:
        return self.vm_size if role == "worker" else self.scheduler_vm_size or self.vm_size

    def gpu_vendor(self, role: Role, type: str) -> Vendor | None:
        if re.search(_AMD_SIZES, type, re.IGNORECASE):
            return "amd"
        return "nvidia" if re.search("_N[CDV]", type, re.IGNORECASE) else None


def security_profile(spec: VmSpec[AzureSettings]) -> dict[str, Any]:
    """Trusted Launch can be the default, and its Secure Boot refuses a driver that a VM builds."""
    if not spec.installs_driver:
        return {}
    settings = spec.settings
    asked = settings.extra_vm_options.get("properties", {}).get("securityProfile", {})
    has_own_image = settings.vm_image or settings.marketplace_plan
    if asked.get("uefiSettings", {}).get("secureBootEnabled") and not has_own_image:
        raise OptionError(
            "Secure Boot would refuse the NVIDIA driver that the VM builds; switch it off, or "
            "give a vm_image that has a signed driver"
        )
    profile: dict[str, Any] = {"securityType": "Standard"}
    if asked.get("securityType", "Standard") != "Standard":
        profile = {} if has_own_image else {"uefiSettings": {"secureBootEnabled": False}}
    return {"properties": {"securityProfile": profile}}


def vm_body(spec: VmSpec[AzureSettings], interface: str) -> dict[str, Any]:
    settings, plan = spec.settings, spec.settings.marketplace_plan
    image = _camel_cased(settings.vm_image)
    if plan:
        image = {"publisher": plan["publisher"], "offer": plan["product"], "sku": plan["name"]}
    if not image.keys() & {"id", "sharedGalleryImageId", "communityGalleryImageId"}:
        sku = "server-arm64" if re.match(_ARM_SIZES, spec.type) else "server"
        image = {**_UBUNTU, "sku": sku, **image}
    disk = {"name": spec.name, "createOption": "FromImage", "diskSizeGB": settings.disk_size}
    spot = {"priority": "Spot", "evictionPolicy": "Delete", "billingProfile": {"maxPrice": -1}}
    properties = {
        "hardwareProfile": {"vmSize": spec.type},
        "osProfile": {
            "computerName": spec.name,
            "adminUsername": "dask",
            # It must have one, with every kind of character. Nobody is told it.
            "adminPassword": f"Aa1-{secrets.token_urlsafe(32)}",
            "customData": base64.b64encode(spec.user_data.encode()).decode(),
        },
        "storageProfile": {"imageReference": image, "osDisk": disk | WITH_VM},
        "networkProfile": {"networkInterfaces": [{"id": interface, "properties": WITH_VM}]},
        # Azure keeps a VM's console only if asked to.
        "diagnosticsProfile": {"bootDiagnostics": {"enabled": True}},
        **(spot if spec.is_spot else {}),
    }
    return {"properties": properties, **({"plan": _camel_cased(plan)} if plan else {})}


def _in_rest_form(options: Mapping[str, Any]) -> dict[str, Any]:
    """dask-cloudprovider documents them as older SDKs took them: flat, and in snake case."""
    fields = _camel_cased(options)
    outer = {name: fields.pop(name) for name in _OUTER if name in fields}
    return dask.config.merge({"properties": fields}, outer)


def _camel_cased(value: Any) -> Any:
    if hasattr(value, "as_dict"):
        value = value.as_dict()
    if isinstance(value, list | tuple):
        return [_camel_cased(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    fields = {re.sub(r"_(\w)", lambda m: m[1].upper(), key): each for key, each in value.items()}
    # The keys of these are the user's own.
    kept = ("tags", "userAssignedIdentities")
    return {key: each if key in kept else _camel_cased(each) for key, each in fields.items()}
