"""Azure's virtual machines. Requests are in the REST API's own form."""

import base64
import contextlib
import fnmatch
import functools
import re
import secrets
import subprocess
import urllib.parse
import urllib.request
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import dask.config
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError
from azure.core.rest import HttpRequest
from azure.identity import DefaultAzureCredential
from azure.mgmt.compute import ComputeManagementClient
from azure.mgmt.network import NetworkManagementClient

from dask_rig._upstream import cloudprovider
from dask_rig.cloud.cluster import CloudCluster
from dask_rig.cloud.provider import (
    OPERATION_SECONDS,
    TAG,
    Addresses,
    ListedVm,
    Provider,
    UnavailableError,
    VmSpec,
    wait_for,
)
from dask_rig.cloud.settings import Role, Settings, Vendor, VmTypes
from dask_rig.errors import LaunchError, OptionError
from dask_rig.options.signatures import shows_options
from dask_rig.scaling.backend import GroupStatus

_ENDPOINT = "https://management.azure.com"
_DOWNLOAD_SECONDS, _POLL_SECONDS = 20, 5
_AMD_SIZES, _ARM_SIZES = r"_NG|MI300X|_V710_|_NV\d+as_v4", r"Standard_[A-Z]+\d+p"
_UBUNTU = {"publisher": "Canonical", "offer": "ubuntu-24_04-lts", "version": "latest"}
_UNAVAILABLE = {
    *("AllocationFailed", "ZonalAllocationFailed", "SkuNotAvailable"),
    *("OverconstrainedAllocationRequest", "OverconstrainedZonalAllocationRequest"),
    *("QuotaExceeded", "PublicIPCountLimitReached"),
}
_ENDED = {"stopping", "stopped", "deallocating", "deallocated", "deleted"}
# A throttled request is sent again after the time that Azure names. The default is three times.
_RETRIES = {"retry_total": 20, "retry_status": 20, "retry_backoff_max": 30}
_ROLES, _ROLES_VERSION = "providers/Microsoft.Authorization", "api-version=2022-04-01"
_DELETE_VM = "microsoft.compute/virtualmachines/delete"
_VM_CONTRIBUTOR = "9980e02c-c2be-4d73-94e8-173b1dc7cf3c"
# Of a VM's fields, all others are under "properties".
_OUTER = ("tags", "plan", "identity", "zones", "extendedLocation", "placement", "properties")
_WITH_VM = {"deleteOption": "Delete"}


@dataclass(kw_only=True, repr=False)
class AzureSettings(Settings):
    config_sections = ("azure", "azure.azurevm")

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


class Azure(Provider[AzureSettings]):
    """A VM's address, network interface and disk all have its name."""

    name, vms_delete_themselves = "azure", True

    def __init__(self, subscription: str, group: str | None) -> None:
        self._subscription, self._group = subscription, group
        self._endpoint = dask.config.get("cloudprovider.azure.endpoint", _ENDPOINT).rstrip("/")
        credential = DefaultAzureCredential()
        where = {"base_url": self._endpoint, "credential_scopes": [f"{self._endpoint}/.default"]}
        self._compute, self._network = (
            client(credential, subscription, polling_interval=_POLL_SECONDS, **where, **_RETRIES)
            for client in (ComputeManagementClient, NetworkManagementClient)
        )

    def _url_of(self, name: str) -> str:
        group = f"{self._endpoint}/subscriptions/{self._subscription}/resourceGroups/{self._group}"
        return f"{group}/providers/Microsoft.Compute/virtualMachines/{name}"

    def self_deletion(self, name: str, settings: AzureSettings) -> dict[str, Any]:
        """One that has only powered off is charged for in full."""
        token = f"metadata/identity/oauth2/token?api-version=2018-02-01&resource={self._endpoint}/"
        if identity := settings.user_identity:
            token += f"&msi_res_id={urllib.parse.quote(identity)}"
        url, version = self._url_of(name), "?api-version=2024-07-01"
        requests = [["DELETE", f"{url}{version}"], ["POST", f"{url}/deallocate{version}"]]
        return {"cloud": self.name, "token": token, "requests": requests}

    def create(self, spec: VmSpec[AzureSettings]) -> Addresses:
        settings, extra = spec.settings, spec.settings.extra_vm_options
        tags = {"creator": "dask-cloudprovider", "cluster-id": spec.cluster, TAG: spec.cluster}
        common = {"location": settings.location, "tags": extra.get("tags", {}) | tags}
        security = _security_profile(spec)
        try:
            interface, public = self._connect(spec, common)
            body = dask.config.merge(_body(spec, interface.id), security, extra, common)
            if spec.deletes_itself:
                body.setdefault("identity", {"type": "SystemAssigned"})
            machines = self._compute.virtual_machines
            creating = machines.begin_create_or_update(self._group, spec.name, body)
            try:
                # At once, since a VM whose client is killed before this can only power off.
                if spec.deletes_itself:
                    self._let_delete_itself(spec, creating)
            finally:
                _outcome(creating)
        except HttpResponseError as error:
            text = str(error).partition("\n")[0]
            raise (UnavailableError if _is_unavailable(error) else LaunchError)(text) from error
        private = interface.ip_configurations[0].private_ip_address
        return Addresses(private, public if settings.public_ingress else None)

    def _put(self, kind: Any, name: str, body: Mapping[str, Any]) -> Any:
        return _outcome(kind.begin_create_or_update(self._group, name, body))

    def _connect(
        self, spec: VmSpec[AzureSettings], common: Mapping[str, Any]
    ) -> tuple[Any, str | None]:
        """Its network interface, and any public address."""
        settings, network = spec.settings, self._network
        subnet = self._subnet(settings.vnet, settings.subnet)
        # As those of new networks are. Without a way out, nothing can be installed or pulled.
        is_shut_in = subnet.default_outbound_access is False and not (
            subnet.nat_gateway or subnet.route_table
        )
        may_be_public = settings.public_ingress
        if is_shut_in and not may_be_public and settings.bootstrap:
            raise OptionError(
                f"the subnet {subnet.name} has no way to the internet; give it a NAT gateway, or "
                "pass public_ingress=True, or bootstrap=False with an image that has all it needs"
            )
        own, public = {"subnet": {"id": subnet.id}}, None
        if may_be_public and (is_shut_in or spec.role == "scheduler"):
            static = {"publicIPAllocationMethod": "Static", "publicIPAddressVersion": "IPv4"}
            body = {**common, "sku": {"name": "Standard"}, "properties": static}
            public = self._put(network.public_ip_addresses, spec.name, body)
            own["publicIPAddress"] = {"id": public.id, "properties": _WITH_VM}
        firewall = network.network_security_groups.get(self._group, settings.security_group)
        properties = {
            "ipConfigurations": [{"name": spec.name, "properties": own}],
            "networkSecurityGroup": {"id": firewall.id},
        }
        body = {**common, "properties": properties}
        return self._put(network.network_interfaces, spec.name, body), public and public.ip_address

    def _subnet(self, vnet: str, given: str | None) -> Any:
        """By its id, by its name, or else the first."""
        if given and given.startswith("/"):
            parts = given.split("/")
            return self._network.subnets.get(parts[4], parts[-3], parts[-1])
        for subnet in self._network.subnets.list(self._group, vnet):
            if given in (None, "", subnet.name):
                return subnet
        raise OptionError(f"the network {vnet} has no subnet {given or 'at all'}; check subnet")

    def _let_delete_itself(self, spec: VmSpec[AzureSettings], creating: Any) -> None:
        """The right is over this VM alone."""
        vm, users = self._url_of(spec.name), spec.settings.user_identity

        def principal_id() -> str | None:
            is_made = creating.done()
            identity = self._compute.virtual_machines.get(self._group, spec.name).identity
            if users:
                listed = (identity.user_assigned_identities or {}).items()
                identity = next((own for id, own in listed if id.lower() == users.lower()), None)
            return (identity and identity.principal_id) or ("" if is_made else None)

        principal = wait_for(principal_id, "getting an identity")
        if users and not principal:
            return
        role = f"/subscriptions/{self._subscription}/{_ROLES}/roleDefinitions/{_VM_CONTRIBUTOR}"
        grant = {
            "roleDefinitionId": role,
            "principalId": principal,
            "principalType": "ServicePrincipal",
        }
        url = f"{vm}/{_ROLES}/roleAssignments/{uuid.uuid4()}?{_ROLES_VERSION}"
        try:
            self._request("PUT", url, json={"properties": grant})
        except HttpResponseError as error:
            if _code(error) == "RoleAssignmentExists" or (
                users and self._may_delete(principal, vm)
            ):
                return
            raise LaunchError(
                f"a VM was refused the right to delete itself ({_code(error) or error.reason}), so "
                "it would be charged for in full if this program were killed; get the right to "
                "assign roles, name an identity that may delete VMs in extra_vm_options, or "
                "accept that with self_delete=False"
            ) from error

    def _may_delete(self, principal: str, vm: str) -> bool:
        """The user named this identity, and is believed if its roles cannot be read."""

        def matches(patterns: list[str] | None) -> bool:
            return any(fnmatch.fnmatchcase(_DELETE_VM, each.lower()) for each in patterns or ())

        wanted = urllib.parse.quote(f"atScope() and assignedTo('{principal}')")
        url = f"{vm}/{_ROLES}/roleAssignments?{_ROLES_VERSION}&$filter={wanted}"
        with contextlib.suppress(HttpResponseError):
            for assignment in self._request("GET", url).json()["value"]:
                role = assignment["properties"]["roleDefinitionId"]
                found = self._request("GET", f"{self._endpoint}{role}?{_ROLES_VERSION}").json()
                for rights in found["properties"]["permissions"]:
                    if matches(rights.get("actions")) and not matches(rights.get("notActions")):
                        return True
            return False
        return True

    def _request(self, method: str, url: str, **body: Any) -> Any:
        reply = self._compute.send_request(HttpRequest(method, url, **body))
        reply.raise_for_status()
        return reply

    def destroy(self, name: str, place: str | None = None) -> None:
        compute, network = self._compute, self._network
        kinds = network.network_interfaces, network.public_ip_addresses, compute.disks

        def delete(kind: Any) -> bool | None:
            try:
                with contextlib.suppress(ResourceNotFoundError):
                    _outcome(kind.begin_delete(place or self._group, name))
            except HttpResponseError as error:
                # An interface is held for three minutes for a VM that could not be made.
                if _code(error) == "NicReservedForAnotherVm":
                    return None
                raise
            return True

        for kind in (compute.virtual_machines, *kinds):
            wait_for(functools.partial(delete, kind), "deleting it")

    def _power(self, group: str | None, name: str) -> str:
        try:
            statuses = self._compute.virtual_machines.instance_view(group, name).statuses
        except ResourceNotFoundError:
            return "deleted"
        codes = [status.code.partition("/") for status in statuses or ()]
        return next((state for kind, _, state in codes if kind == "PowerState"), "starting")

    def survey(self, names: Collection[str]) -> Mapping[str, GroupStatus]:
        return {
            name: GroupStatus("ended" if state in _ENDED else "running", state)
            for name in names
            for state in [self._power(self._group, name)]
        }

    def console(self, name: str) -> str:
        found = self._compute.virtual_machines.retrieve_boot_diagnostics_data(self._group, name)
        address = found.serial_console_log_blob_uri
        with urllib.request.urlopen(address, timeout=_DOWNLOAD_SECONDS) as log:
            return str(log.read().decode(errors="replace"))

    def tagged(self) -> list[ListedVm]:
        def every(kind: Any) -> dict[tuple[str, str], Any]:
            found = kind.list(self._group) if self._group else kind.list_all()
            return {(each.id.split("/")[4].lower(), each.name): each for each in found}

        def ours(found: Mapping[tuple[str, str], Any]) -> dict[tuple[str, str], Any]:
            return {place: each for place, each in found.items() if TAG in (each.tags or ())}

        network, vms = self._network, every(self._compute.virtual_machines)
        parts = ours(every(network.public_ip_addresses)) | ours(every(network.network_interfaces))
        # A VM whose tag was taken off is someone's to keep, with its parts.
        listed = [
            ListedVm(part.tags[TAG], name, "parts only", "", "", group)
            for (group, name), part in parts.items()
            if (group, name) not in vms
        ]
        for (group, name), vm in ours(vms).items():
            size = getattr(vm.hardware_profile.vm_size, "value", vm.hardware_profile.vm_size)
            created = vm.time_created.isoformat() if vm.time_created else ""
            listed.append(
                ListedVm(vm.tags[TAG], name, self._power(group, name), size, created, group)
            )
        return listed


def _code(error: HttpResponseError) -> str | None:
    return error.error.code if error.error else None


def _is_unavailable(error: HttpResponseError) -> bool:
    # A quota of cores has no code of its own. Other refusals with this one name a field.
    is_conflict = error.status_code == HTTPStatus.CONFLICT
    is_quota = is_conflict and _code(error) == "OperationNotAllowed" and not error.error.target
    return is_quota or _code(error) in _UNAVAILABLE


def _security_profile(spec: VmSpec[AzureSettings]) -> dict[str, Any]:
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


def _outcome(poller: Any) -> Any:
    poller.wait(OPERATION_SECONDS)
    if not poller.done():
        raise LaunchError("Azure did not finish in time")
    return poller.result()


def _body(spec: VmSpec[AzureSettings], interface: str) -> dict[str, Any]:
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
        "storageProfile": {"imageReference": image, "osDisk": disk | _WITH_VM},
        "networkProfile": {"networkInterfaces": [{"id": interface, "properties": _WITH_VM}]},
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


def provider_at(subscription: str | None = None, resource_group: str | None = None) -> Azure:
    config = dask.config.get("cloudprovider.azure")
    try:
        subscription = subscription or dask.config.get("subscription_id", config=config)
        subscription = subscription or cloudprovider.default_azure_subscription()
    except (OSError, ValueError, subprocess.CalledProcessError):
        raise OptionError("no Azure subscription is set; give --subscription") from None
    return Azure(subscription, resource_group or dask.config.get("resource_group", config=config))


@shows_options(without=("name", "dashboard_address", "host"))
class AzureVMCluster(CloudCluster[AzureSettings]):
    """dask-cloudprovider's keywords, dask-rig's options, and those in docs/cloud.md."""

    settings_class = AzureSettings

    def make_provider(self, settings: AzureSettings) -> Azure:
        return provider_at(settings.subscription_id, settings.resource_group)
