"""Azure's virtual machines."""

import contextlib
import functools
import subprocess
import urllib.parse
import urllib.request
from collections.abc import Collection, Mapping
from http import HTTPStatus
from typing import Any

import dask.config
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError
from azure.identity import DefaultAzureCredential
from azure.mgmt.compute import ComputeManagementClient
from azure.mgmt.network import NetworkManagementClient

from dask_rig._upstream import cloudprovider
from dask_rig.cloud.azure_roles import DeletionRights, error_code
from dask_rig.cloud.azure_specs import WITH_VM, AzureSettings, security_profile, vm_body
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
from dask_rig.errors import LaunchError, OptionError
from dask_rig.options.signatures import shows_options
from dask_rig.scaling.backend import GroupStatus

_ENDPOINT = "https://management.azure.com"
_DOWNLOAD_SECONDS, _POLL_SECONDS = 20, 5
_UNAVAILABLE = {
    *("AllocationFailed", "ZonalAllocationFailed", "SkuNotAvailable"),
    *("OverconstrainedAllocationRequest", "OverconstrainedZonalAllocationRequest"),
    *("QuotaExceeded", "PublicIPCountLimitReached"),
}
_ENDED = {"stopping", "stopped", "deallocating", "deallocated", "deleted"}
# A throttled request is sent again after the time that Azure names. The default is three times.
_RETRIES = {"retry_total": 20, "retry_status": 20, "retry_backoff_max": 30}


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
        self._rights = DeletionRights(self._compute, self._endpoint, subscription, group)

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
        security = security_profile(spec)
        try:
            interface, public = self._connect(spec, common)
            body = dask.config.merge(vm_body(spec, interface.id), security, extra, common)
            if spec.deletes_itself:
                body.setdefault("identity", {"type": "SystemAssigned"})
            machines = self._compute.virtual_machines
            creating = machines.begin_create_or_update(self._group, spec.name, body)
            try:
                # At once, since a VM whose client is killed before this can only power off.
                if spec.deletes_itself:
                    self._rights.grant(spec, self._url_of(spec.name), creating)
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
            own["publicIPAddress"] = {"id": public.id, "properties": WITH_VM}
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

    def destroy(self, name: str, place: str | None = None) -> None:
        compute, network = self._compute, self._network
        kinds = network.network_interfaces, network.public_ip_addresses, compute.disks

        def delete(kind: Any) -> bool | None:
            try:
                with contextlib.suppress(ResourceNotFoundError):
                    _outcome(kind.begin_delete(place or self._group, name))
            except HttpResponseError as error:
                # An interface is held for three minutes for a VM that could not be made.
                if error_code(error) == "NicReservedForAnotherVm":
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


def _is_unavailable(error: HttpResponseError) -> bool:
    # A quota of cores has no code of its own. Other refusals with this one name a field.
    is_conflict = error.status_code == HTTPStatus.CONFLICT
    is_quota = is_conflict and error_code(error) == "OperationNotAllowed" and not error.error.target
    return is_quota or error_code(error) in _UNAVAILABLE


def _outcome(poller: Any) -> Any:
    poller.wait(OPERATION_SECONDS)
    if not poller.done():
        raise LaunchError("Azure did not finish in time")
    return poller.result()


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
