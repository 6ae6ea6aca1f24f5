"""Azure's virtual machines. Requests are in the REST API's own form."""

import base64
import contextlib
import functools
import re
import secrets
import subprocess
import urllib.request
import uuid
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import dask.config
import dask_cloudprovider.azure.azurevm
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
    Listed,
    Order,
    Provider,
    UnavailableError,
    wait_for,
)
from dask_rig.errors import LaunchError, OptionError
from dask_rig.options.signatures import shows_options
from dask_rig.scaling.backend import GroupStatus

_ENDPOINT = "https://management.azure.com"
_DOWNLOAD_SECONDS, _POLL_SECONDS = 20, 5
_AMD_SIZES, _ARM_SIZES = r"_NG|MI300X|_V710_|_NV\d+as_v4", r"Standard_[A-Z]+\d+p"
_UBUNTU = {"publisher": "Canonical", "offer": "ubuntu-24_04-lts", "version": "latest"}
_UNAVAILABLE = r"Allocation(Request|Failed)|SkuNotAvailable|Quota|quota"
_VM_CONTRIBUTOR = "9980e02c-c2be-4d73-94e8-173b1dc7cf3c"
# Of a VM's fields, all others are under "properties".
_OUTER = ("tags", "plan", "identity", "zones", "extendedLocation", "placement", "properties")
_WITH_VM = {"deleteOption": "Delete"}


class Azure(Provider):
    """A VM's address, network interface and disk all have its name."""

    name, type_key, most_user_data = "azure", "vm_size", 65535

    def __init__(self, subscription: str, group: str | None) -> None:
        self._subscription, self._group = subscription, group
        self._endpoint = dask.config.get("cloudprovider.azure.endpoint", _ENDPOINT).rstrip("/")
        credential = DefaultAzureCredential()
        where = {"base_url": self._endpoint, "credential_scopes": [f"{self._endpoint}/.default"]}
        self._compute, self._network = (
            client(credential, subscription, polling_interval=_POLL_SECONDS, **where)
            for client in (ComputeManagementClient, NetworkManagementClient)
        )

    def gpu_vendor(self, type: str, settings: Mapping[str, Any]) -> str | None:
        if re.search(_AMD_SIZES, type, re.IGNORECASE):
            return "amd"
        return "nvidia" if re.search("_N[CDV]", type, re.IGNORECASE) else None

    def _url_of(self, name: str) -> str:
        group = f"{self._endpoint}/subscriptions/{self._subscription}/resourceGroups/{self._group}"
        return f"{group}/providers/Microsoft.Compute/virtualMachines/{name}"

    def self_deletion(self, name: str) -> dict[str, Any]:
        """One that has only powered off is charged for in full."""
        token = f"metadata/identity/oauth2/token?api-version=2018-02-01&resource={self._endpoint}/"
        url, version = self._url_of(name), "?api-version=2024-07-01"
        requests = [["DELETE", f"{url}{version}"], ["POST", f"{url}/deallocate{version}"]]
        return {"cloud": self.name, "token": token, "requests": requests}

    def create(self, order: Order) -> Addresses:
        extra = _in_rest_form(order.settings["extra_vm_options"] or {})
        tags = {"creator": "dask-cloudprovider", "cluster-id": order.cluster, TAG: order.cluster}
        common = {"location": order.settings["location"], "tags": extra.get("tags", {}) | tags}
        needs_right = order.deletes_itself and "identity" not in extra
        identity = {"identity": {"type": "SystemAssigned"}} if needs_right else {}
        try:
            interface, public = self._connect(order, common)
            body = dask.config.merge(_body(order, interface.id), identity, extra, common)
            vm = self._put(self._compute.virtual_machines, order.name, body)
        except HttpResponseError as error:
            is_unavailable = re.search(_UNAVAILABLE, str(error))
            text = str(error).partition("\n")[0]
            raise (UnavailableError if is_unavailable else LaunchError)(text) from error
        if needs_right:
            self._let_delete_itself(order, vm.identity.principal_id)
        private = interface.ip_configurations[0].private_ip_address
        return Addresses(private, public if order.settings.get("public_ingress") else None)

    def _put(self, kind: Any, name: str, body: Mapping[str, Any]) -> Any:
        return _outcome(kind.begin_create_or_update(self._group, name, body))

    def _connect(self, order: Order, common: Mapping[str, Any]) -> tuple[Any, str | None]:
        """Its network interface, and any public address."""
        settings, network = order.settings, self._network
        subnet = self._subnet(settings["vnet"], settings["subnet"])
        # As those of new networks are. Without a way out, nothing can be installed or pulled.
        is_shut_in = subnet.default_outbound_access is False and not (
            subnet.nat_gateway or subnet.route_table
        )
        may_be_public = settings["cluster"].public_ingress
        if is_shut_in and not may_be_public and settings["bootstrap"]:
            raise OptionError(
                f"the subnet {subnet.name} has no way to the internet; give it a NAT gateway, or "
                "pass public_ingress=True, or bootstrap=False with an image that has all it needs"
            )
        own, public = {"subnet": {"id": subnet.id}}, None
        if settings.get("public_ingress") or (is_shut_in and may_be_public):
            static = {"publicIPAllocationMethod": "Static", "publicIPAddressVersion": "IPv4"}
            body = {**common, "sku": {"name": "Standard"}, "properties": static}
            public = self._put(network.public_ip_addresses, order.name, body)
            own["publicIPAddress"] = {"id": public.id, "properties": _WITH_VM}
        firewall = network.network_security_groups.get(self._group, settings["security_group"])
        properties = {
            "ipConfigurations": [{"name": order.name, "properties": own}],
            "networkSecurityGroup": {"id": firewall.id},
        }
        body = {**common, "properties": properties}
        return self._put(network.network_interfaces, order.name, body), public and public.ip_address

    def _subnet(self, vnet: str, given: str | None) -> Any:
        """By its id, by its name, or else the first."""
        if given and given.startswith("/"):
            parts = given.split("/")
            return self._network.subnets.get(parts[4], parts[-3], parts[-1])
        for subnet in self._network.subnets.list(self._group, vnet):
            if given in (None, "", subnet.name):
                return subnet
        raise OptionError(f"the network {vnet} has no subnet {given or 'at all'}; check subnet")

    def _let_delete_itself(self, order: Order, principal: str) -> None:
        """The right is over this VM alone."""
        roles = "providers/Microsoft.Authorization"
        role = f"/subscriptions/{self._subscription}/{roles}/roleDefinitions/{_VM_CONTRIBUTOR}"
        grant = {
            "roleDefinitionId": role,
            "principalId": principal,
            "principalType": "ServicePrincipal",
        }
        assignment = f"{roles}/roleAssignments/{uuid.uuid4()}"
        url = f"{self._url_of(order.name)}/{assignment}?api-version=2022-04-01"
        reply = self._compute.send_request(HttpRequest("PUT", url, json={"properties": grant}))
        try:
            reply.raise_for_status()
        except HttpResponseError as error:
            text = (
                f"a VM was refused the right to delete itself ({reply.reason}), "
                "so it would go on costing if this program were killed; get the right to assign "
                "roles, name an identity in extra_vm_options, or accept that with self_delete=False"
            )
            if order.insists_on_that:
                raise LaunchError(text) from error
            warnings.warn(text, stacklevel=1)

    def destroy(self, name: str, place: str | None = None) -> None:
        compute, network = self._compute, self._network
        kinds = network.network_interfaces, network.public_ip_addresses, compute.disks

        def delete(kind: Any) -> bool | None:
            try:
                with contextlib.suppress(ResourceNotFoundError):
                    _outcome(kind.begin_delete(place or self._group, name))
            except HttpResponseError as error:
                # An interface is held for three minutes for a VM that could not be made.
                if "NicReservedForAnotherVm" in str(error):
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
            name: GroupStatus("ended" if state.startswith(("stop", "de")) else "running", state)
            for name in names
            for state in [self._power(self._group, name)]
        }

    def console(self, name: str) -> str:
        found = self._compute.virtual_machines.retrieve_boot_diagnostics_data(self._group, name)
        address = found.serial_console_log_blob_uri
        with urllib.request.urlopen(address, timeout=_DOWNLOAD_SECONDS) as log:
            return str(log.read().decode(errors="replace"))

    def tagged(self) -> list[Listed]:
        def every(kind: Any) -> dict[tuple[str, str], Any]:
            found = kind.list(self._group) if self._group else kind.list_all()
            return {(each.id.split("/")[4].lower(), each.name): each for each in found}

        def ours(found: Mapping[tuple[str, str], Any]) -> dict[tuple[str, str], Any]:
            return {place: each for place, each in found.items() if TAG in (each.tags or ())}

        network, vms = self._network, every(self._compute.virtual_machines)
        parts = ours(every(network.public_ip_addresses)) | ours(every(network.network_interfaces))
        # A VM whose tag was taken off is someone's to keep, with its parts.
        listed = [
            Listed(part.tags[TAG], name, "parts only", "", "", group)
            for (group, name), part in parts.items()
            if (group, name) not in vms
        ]
        for (group, name), vm in ours(vms).items():
            size = getattr(vm.hardware_profile.vm_size, "value", vm.hardware_profile.vm_size)
            created = vm.time_created.isoformat() if vm.time_created else ""
            listed.append(
                Listed(vm.tags[TAG], name, self._power(group, name), size, created, group)
            )
        return listed


def _outcome(poller: Any) -> Any:
    poller.wait(OPERATION_SECONDS)
    if not poller.done():
        raise LaunchError("Azure did not finish in time")
    return poller.result()


def _body(order: Order, interface: str) -> dict[str, Any]:
    settings, plan = order.settings, order.settings["marketplace_plan"]
    image = settings["cluster"].chosen_image
    if plan:
        image = {"publisher": plan["publisher"], "offer": plan["product"], "sku": plan["name"]}
    if not image.keys() & {"id", "sharedGalleryImageId", "communityGalleryImageId"}:
        sku = "server-arm64" if re.match(_ARM_SIZES, order.type) else "server"
        image = {**_UBUNTU, "sku": sku, **image}
    disk = {"name": order.name, "createOption": "FromImage", "diskSizeGB": settings["disk_size"]}
    spot = {"priority": "Spot", "evictionPolicy": "Delete", "billingProfile": {"maxPrice": -1}}
    properties = {
        "hardwareProfile": {"vmSize": order.type},
        "osProfile": {
            "computerName": order.name,
            "adminUsername": "dask",
            # It must have one, with every kind of character. Nobody is told it.
            "adminPassword": f"Aa1-{secrets.token_urlsafe(32)}",
            "customData": base64.b64encode(order.user_data).decode(),
        },
        "storageProfile": {"imageReference": image, "osDisk": disk | _WITH_VM},
        "networkProfile": {"networkInterfaces": [{"id": interface, "properties": _WITH_VM}]},
        # Azure keeps a VM's console only if asked to.
        "diagnosticsProfile": {"bootDiagnostics": {"enabled": True}},
        **(spot if order.is_spot else {}),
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


def provider_at(subscription: str | None = None, resource_group: str | None = None) -> Provider:
    config = dask.config.get("cloudprovider.azure")
    try:
        subscription = subscription or dask.config.get("subscription_id", config=config)
        subscription = subscription or cloudprovider.default_azure_subscription()
    except (OSError, ValueError, subprocess.CalledProcessError):
        raise OptionError("no Azure subscription is set; give --subscription") from None
    return Azure(subscription, resource_group or dask.config.get("resource_group", config=config))


@shows_options(without=("name", "dashboard_address", "host"))
class AzureVMCluster(CloudCluster, dask_cloudprovider.azure.azurevm.AzureVMCluster):  # type: ignore[misc]
    """dask-cloudprovider's keywords, dask-rig's options, and those in docs/cloud.md."""

    config_section, type_keywords = "azure.azurevm", ("vm_size",)

    def adjusted(self, stock: dict[str, Any]) -> dict[str, Any]:
        """It would write `vm_image` into this program's Dask config."""
        configured = cloudprovider.chosen_in_config("azure.azurevm.vm_image") or {}
        self.chosen_image = _camel_cased({**configured, **(stock.pop("vm_image", None) or {})})
        return stock

    def make_provider(self) -> Provider:
        return provider_at(self.subscription_id, self.resource_group)
