"""Google Compute Engine."""

import contextlib
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import dask.config
import dask_cloudprovider.gcp.instances
import google.auth
import google_auth_httplib2
import googleapiclient.discovery
import httplib2
from google.oauth2 import service_account
from googleapiclient.errors import HttpError

from dask_rig._upstream.cloudprovider import chosen_in_config
from dask_rig.cloud.cluster import CloudCluster
from dask_rig.cloud.provider import (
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

_ENDPOINT = "https://compute.googleapis.com/compute/v1/"
_SCOPE = "https://www.googleapis.com/auth/{}"
_VM_SCOPES = ("devstorage.read_write", "logging.write", "monitoring.write")
_UBUNTU = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-{}"
_ARM_TYPES = r"(t2a|c4a|n4a|a4x)-"
_ALIVE = ("PROVISIONING", "STAGING", "RUNNING", "REPAIRING")
_UNAVAILABLE = r"RESOURCE_POOL_EXHAUSTED|QUOTA_EXCEEDED|quotaExceeded|does not exist in zone"
_NOT_FOUND, _REQUEST_SECONDS, _RETRIES = 404, 60, 3


class Gce(Provider):
    name, type_key, most_user_data = "gcp", "machine_type", 256 * 1024

    def __init__(self, project: str | None, zone: str, account: Mapping[str, Any] | None) -> None:
        scopes, own_project = [_SCOPE.format("cloud-platform")], None
        if account:
            own_project = account.get("project_id")
            credentials = service_account.Credentials.from_service_account_info(
                account, scopes=scopes
            )
        else:
            credentials, own_project = google.auth.default(scopes)
        if not (project := project or own_project):
            raise OptionError("no GCP project is set; give projectid (--project)")
        self._credentials, self._project, self._zone = credentials, project, zone
        self._endpoint = dask.config.get("cloudprovider.gcp.endpoint", _ENDPOINT).rstrip("/")
        options = {"api_endpoint": f"{self._endpoint}/"}
        api = googleapiclient.discovery.build(
            "compute", "v1", credentials=credentials, client_options=options
        )
        self._instances, self._operations = api.instances(), api.zoneOperations()

    def _call(self, method: Any, **arguments: Any) -> Any:
        """On a connection of its own, since threads cannot share one."""
        with contextlib.closing(httplib2.Http(timeout=_REQUEST_SECONDS)) as plain:
            http = google_auth_httplib2.AuthorizedHttp(self._credentials, plain)
            request = method(project=self._project, **arguments)
            return request.execute(http=http, num_retries=_RETRIES)

    def _finish(self, operation: Mapping[str, Any], zone: str) -> None:
        """A request that is accepted can still fail, and only its operation says why."""

        def outcome() -> Any:
            now = self._call(self._operations.get, zone=zone, operation=operation["name"])
            return now if now["status"] == "DONE" else None

        if errors := wait_for(outcome, "the operation").get("error", {}).get("errors"):
            text = "; ".join(f"{error['code']}: {error.get('message')}" for error in errors)
            raise (UnavailableError if re.search(_UNAVAILABLE, text) else LaunchError)(text)

    def gpu_vendor(self, type: str, settings: Mapping[str, Any]) -> str | None:
        # The A and G series come with their GPUs; others have them attached.
        return "nvidia" if settings["ngpus"] or re.match(r"[ag]\d", type) else None

    def self_deletion(self, name: str) -> dict[str, Any]:
        url = f"{self._endpoint}/projects/{self._project}/zones/{self._zone}/instances/{name}"
        token = "computeMetadata/v1/instance/service-accounts/default/token"
        return {"cloud": self.name, "token": token, "requests": [["DELETE", url]]}

    def create(self, order: Order) -> Addresses:
        # With an id, a request that is sent again makes no second VM.
        zone, request = self._zone, {"body": self._body(order), "requestId": str(uuid.uuid4())}
        try:
            self._finish(self._call(self._instances.insert, zone=zone, **request), zone)
        except HttpError as error:
            is_unavailable = re.search(_UNAVAILABLE, str(error))
            raise (UnavailableError if is_unavailable else LaunchError)(error.reason) from error
        made = self._call(self._instances.get, zone=zone, instance=order.name)
        interface = made["networkInterfaces"][0]
        public = next((way.get("natIP") for way in interface.get("accessConfigs", ())), None)
        return Addresses(interface["networkIP"], None if _is_on_gce() else public)

    def _body(self, order: Order) -> dict[str, Any]:
        settings, config = order.settings, order.settings["config"]
        here = f"projects/{self._project}/zones/{self._zone}"
        labels = {**config["instance_labels"], **settings["instance_labels"], TAG: order.cluster}
        network = f"projects/{settings['network_projectid'] or self._project}/regions/"
        network += f"{self._zone.rpartition('-')[0]}/subnetworks/{settings['network']}"
        disk = {
            "sourceImage": self._image(settings["source_image"], order.type),
            "diskType": f"{here}/diskTypes/{settings['disk_type']}",
            "diskSizeGb": str(settings["filesystem_size"]),
            "labels": labels,
        }
        access = [{"name": "External NAT", "type": "ONE_TO_ONE_NAT"}]
        scopes = [*_VM_SCOPES, "compute"] if order.deletes_itself else _VM_SCOPES
        spot = {"provisioningModel": "SPOT", "instanceTerminationAction": "DELETE"}
        gpus = {
            "acceleratorCount": settings["ngpus"],
            "acceleratorType": f"{here}/acceleratorTypes/{settings['gpu_type']}",
        }
        metadata = {"google-logging-enabled": "true", "user-data": order.user_data.decode()}
        return {
            "name": order.name,
            "machineType": f"{here}/machineTypes/{order.type}",
            "labels": labels,
            "tags": {"items": ["http-server", "https-server"]},
            "disks": [{"boot": True, "autoDelete": True, "initializeParams": disk}],
            "networkInterfaces": [
                {"subnetwork": network, "accessConfigs": access * bool(config["public_ingress"])}
            ],
            "serviceAccounts": [
                {"email": settings["service_account"], "scopes": [*map(_SCOPE.format, scopes)]}
            ],
            "metadata": {"items": [{"key": key, "value": text} for key, text in metadata.items()]},
            "scheduling": {
                "onHostMaintenance": settings["on_host_maintenance"].upper(),
                # It cannot rejoin, but only a VM that runs can delete itself.
                "automaticRestart": not order.is_spot,
                **(spot if order.is_spot else {}),
            },
            "guestAccelerators": [gpus] if settings["ngpus"] else [],
        }

    def _image(self, given: str, type: str) -> str:
        if given == _UBUNTU:
            return _UBUNTU.format("arm64" if re.match(_ARM_TYPES, type) else "amd64")
        return given if "/" in given else f"projects/{self._project}/global/images/{given}"

    def destroy(self, name: str, place: str | None = None) -> None:
        zone = place or self._zone
        try:
            self._finish(self._call(self._instances.delete, zone=zone, instance=name), zone)
        except HttpError as error:
            if error.status_code != _NOT_FOUND:
                raise

    def _pages(self, method: Any, **arguments: Any) -> Iterator[Any]:
        token = None
        while True:
            page = self._call(method, filter=f"labels.{TAG}:*", pageToken=token, **arguments)
            yield page
            if not (token := page.get("nextPageToken")):
                return

    def survey(self, names: Collection[str]) -> Mapping[str, GroupStatus]:
        pages = self._pages(self._instances.list, zone=self._zone)
        states = {each["name"]: each["status"] for page in pages for each in page.get("items", ())}
        return {
            name: GroupStatus("running" if state in _ALIVE else "ended", state)
            for name in names
            for state in [states.get(name, "deleted")]
        }

    def console(self, name: str) -> str:
        output = self._call(self._instances.getSerialPortOutput, zone=self._zone, instance=name)
        return str(output.get("contents", ""))

    def tagged(self) -> list[Listed]:
        return [
            Listed(
                cluster=found["labels"][TAG],
                name=found["name"],
                # Its TERMINATED is a VM that is kept, with its disk.
                state=found["status"].lower().replace("terminated", "stopped"),
                type=found["machineType"].rpartition("/")[2],
                created=found["creationTimestamp"],
                place=zone.rpartition("/")[2],
            )
            for page in self._pages(self._instances.aggregatedList)
            for zone, listed in page.get("items", {}).items()
            for found in listed.get("instances", ())
            if TAG in found.get("labels", ())
        ]


def _is_on_gce() -> bool:
    with contextlib.suppress(OSError):
        return Path("/sys/class/dmi/id/product_name").read_text().startswith("Google")
    return False


def provider_at(
    project: str | None = None, zone: str | None = None, account: Mapping[str, Any] | None = None
) -> Provider:
    config = dask.config.get("cloudprovider.gcp")
    return Gce(project or config["projectid"], zone or config["zone"], account)


@shows_options(without=("name", "dashboard_address", "host"))
class GCPCluster(CloudCluster, dask_cloudprovider.gcp.instances.GCPCluster):  # type: ignore[misc]
    """dask-cloudprovider's keywords, dask-rig's options, and those in docs/cloud.md."""

    config_section, type_keywords = "gcp", ("machine_type", "worker_machine_type")

    def adjusted(self, stock: dict[str, Any]) -> dict[str, Any]:
        self._account = stock.get("service_account_credentials")
        image = stock.get("source_image") or chosen_in_config("gcp.source_image") or _UBUNTU
        # Its own defaults for these are empty text, which it then compares with 0.
        has_count = stock.get("ngpus") or dask.config.get("cloudprovider.gcp.ngpus")
        counts = () if has_count else ("scheduler_ngpus", "worker_ngpus")
        return {
            **{name: dask.config.get(f"cloudprovider.gcp.{name}") or 0 for name in counts},
            **stock,
            "source_image": image,
        }

    def make_provider(self) -> Provider:
        return provider_at(self.options["projectid"], self.options["zone"], self._account)
