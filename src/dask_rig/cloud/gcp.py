"""Google Compute Engine."""

import contextlib
import json
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

import dask.config
import google.auth
import google_auth_httplib2
import googleapiclient.discovery
import httplib2
from google.oauth2 import service_account
from googleapiclient.errors import HttpError

from dask_rig.cloud.cluster import CloudCluster
from dask_rig.cloud.provider import (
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

_ENDPOINT = "https://compute.googleapis.com/compute/v1/"
_SCOPE = "https://www.googleapis.com/auth/{}"
_VM_SCOPES = ("devstorage.read_write", "logging.write", "monitoring.write")
_UBUNTU = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-{}"
_ARM_TYPES = r"(t2a|c4a|n4a|a4x)-"
_ALIVE = ("PROVISIONING", "STAGING", "RUNNING", "REPAIRING")
_UNAVAILABLE = {
    *("ZONE_RESOURCE_POOL_EXHAUSTED", "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS"),
    *("QUOTA_EXCEEDED", "quotaExceeded"),
}
_THROTTLED = {"RATE_LIMIT_EXCEEDED", "RESOURCE_OPERATION_RATE_EXCEEDED"}
_REQUEST_SECONDS = 60
# The SDK's pauses double, and these add up to about four minutes. Rate limits are by the minute.
_RETRIES = 8


@dataclass(kw_only=True, repr=False)
class GceSettings(Settings):
    config_sections = ("gcp",)
    by_role = ("machine_type", "ngpus", "gpu_type")
    of_place = ("projectid", "network_projectid", "service_account_credentials")

    projectid: str | None = None
    zone: str
    network: str
    network_projectid: str | None = None
    public_ingress: bool = True
    machine_type: VmTypes = ()
    scheduler_machine_type: VmTypes = ()
    worker_machine_type: VmTypes = ()
    ngpus: int = 0
    scheduler_ngpus: int = 0
    worker_ngpus: int = 0
    gpu_type: str | None = None
    scheduler_gpu_type: str | None = None
    worker_gpu_type: str | None = None
    on_host_maintenance: str | None = None
    source_image: str | None = None
    filesystem_size: int = 50
    disk_type: str | None = None
    preemptible: bool = False
    instance_labels: Mapping[str, str] = field(default_factory=dict)
    service_account: str = "default"
    service_account_credentials: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for count, model in (self.attached_gpus("scheduler"), self.attached_gpus("worker")):
            if count and not model:
                raise OptionError("ngpus attaches GPUs, but of no type; give a gpu_type")

    @property
    def asks_for_spot(self) -> bool:
        return bool(self.preemptible)

    def type_keyword(self, role: Role) -> VmTypes:
        return self.worker_machine_type if role == "worker" else self.scheduler_machine_type

    def attached_gpus(self, role: Role) -> tuple[int, str | None]:
        if role == "worker":
            return self.worker_ngpus, self.worker_gpu_type
        return self.scheduler_ngpus, self.scheduler_gpu_type

    def gpu_vendor(self, role: Role, type: str) -> Vendor | None:
        # The A and G series come with their GPUs, but for g1-small, which is a shared core.
        has_own = re.fullmatch(r"[ag][2-9]\w*", _series(type))
        return "nvidia" if has_own or self.attached_gpus(role)[0] else None


def _series(type: str) -> str:
    return type.partition("-")[0]


class Gce(Provider[GceSettings]):
    name = "gcp"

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
        self._types = api.machineTypes()

    def _call(self, method: Any, **arguments: Any) -> Any:
        """On a connection of its own, since threads cannot share one."""
        with contextlib.closing(httplib2.Http(timeout=_REQUEST_SECONDS)) as plain:
            http = google_auth_httplib2.AuthorizedHttp(self._credentials, plain)
            request = method(project=self._project, **arguments)
            return request.execute(http=http, num_retries=_RETRIES)

    def _operate(self, method: Any, zone: str, **arguments: Any) -> None:
        """A request that is accepted can still fail, and only its operation says why."""

        def outcome(operation: str) -> Any:
            now = self._call(self._operations.get, zone=zone, operation=operation)
            return now if now["status"] == "DONE" else None

        def attempt() -> list[dict[str, str]] | None:
            # With an id, a request that the SDK sends again makes no second VM.
            begun = self._call(method, zone=zone, requestId=str(uuid.uuid4()), **arguments)
            done = wait_for(lambda: outcome(begun["name"]), "the operation")
            errors: list[dict[str, str]] = done.get("error", {}).get("errors", [])
            # The SDK does not see that an operation was throttled.
            return None if any(error["code"] in _THROTTLED for error in errors) else errors

        if errors := wait_for(attempt, "waiting for GCP's rate limit"):
            text = "; ".join(f"{error['code']}: {error.get('message')}" for error in errors)
            is_unavailable = any(error["code"] in _UNAVAILABLE for error in errors)
            raise (UnavailableError if is_unavailable else LaunchError)(text)

    def self_deletion(self, name: str, settings: GceSettings) -> dict[str, Any]:
        url = f"{self._endpoint}/projects/{self._project}/zones/{self._zone}/instances/{name}"
        token = "computeMetadata/v1/instance/service-accounts/default/token"
        return {"cloud": self.name, "token": token, "requests": [["DELETE", url]]}

    def create(self, spec: VmSpec[GceSettings]) -> Addresses:
        zone = self._zone
        try:
            self._operate(self._instances.insert, zone, body=self._body(spec))
        except HttpError as error:
            is_unavailable = not _UNAVAILABLE.isdisjoint(_reasons(error)) or (
                error.status_code == HTTPStatus.BAD_REQUEST and self._zone_lacks(spec.type)
            )
            raise (UnavailableError if is_unavailable else LaunchError)(error.reason) from error
        made = self._call(self._instances.get, zone=zone, instance=spec.name)
        interface = made["networkInterfaces"][0]
        public = next((way.get("natIP") for way in interface.get("accessConfigs", ())), None)
        return Addresses(interface["networkIP"], None if _is_on_gce() else public)

    def _zone_lacks(self, type: str) -> bool:
        try:
            self._call(self._types.get, zone=self._zone, machineType=type)
        except HttpError as error:
            return bool(error.status_code == HTTPStatus.NOT_FOUND)
        return False

    def _body(self, spec: VmSpec[GceSettings]) -> dict[str, Any]:
        settings, series = spec.settings, _series(spec.type)
        here = f"projects/{self._project}/zones/{self._zone}"
        labels = {**settings.instance_labels, TAG: spec.cluster}
        network = f"projects/{settings.network_projectid or self._project}/regions/"
        network += f"{self._zone.rpartition('-')[0]}/subnetworks/{settings.network}"
        disk = {
            "sourceImage": self._image(settings.source_image, spec.type),
            "diskSizeGb": str(settings.filesystem_size),
            "labels": labels,
        }
        # Otherwise GCP picks by the series. For these it may pick pd-standard, which G2 refuses.
        if disk_type := settings.disk_type or (series in ("a2", "g2") and "pd-balanced"):
            disk["diskType"] = f"{here}/diskTypes/{disk_type}"
        # VMs with GPUs cannot migrate, and E2's must, unless they are spot VMs.
        maintenance = "MIGRATE" if series == "e2" and not spec.is_spot else "TERMINATE"
        access = [{"name": "External NAT", "type": "ONE_TO_ONE_NAT"}]
        scopes = [*_VM_SCOPES, "compute"] if spec.deletes_itself else _VM_SCOPES
        spot = {"provisioningModel": "SPOT", "instanceTerminationAction": "DELETE"}
        count, model = settings.attached_gpus(spec.role)
        gpus = {"acceleratorCount": count, "acceleratorType": f"{here}/acceleratorTypes/{model}"}
        metadata = {"google-logging-enabled": "true", "user-data": spec.user_data}
        return {
            "name": spec.name,
            "machineType": f"{here}/machineTypes/{spec.type}",
            "labels": labels,
            "tags": {"items": ["http-server", "https-server"]},
            "disks": [{"boot": True, "autoDelete": True, "initializeParams": disk}],
            "networkInterfaces": [
                {"subnetwork": network, "accessConfigs": access * bool(settings.public_ingress)}
            ],
            "serviceAccounts": [
                {"email": settings.service_account, "scopes": [*map(_SCOPE.format, scopes)]}
            ],
            "metadata": {"items": [{"key": key, "value": text} for key, text in metadata.items()]},
            "scheduling": {
                "onHostMaintenance": (settings.on_host_maintenance or maintenance).upper(),
                # It cannot rejoin, but only a VM that runs can delete itself.
                "automaticRestart": spec.deletes_itself and not spec.is_spot,
                **(spot if spec.is_spot else {}),
            },
            "guestAccelerators": [gpus] if count else [],
        }

    def _image(self, given: str | None, type: str) -> str:
        if not given:
            return _UBUNTU.format("arm64" if re.match(_ARM_TYPES, type) else "amd64")
        return given if "/" in given else f"projects/{self._project}/global/images/{given}"

    def destroy(self, name: str, place: str | None = None) -> None:
        zone = place or self._zone
        try:
            self._operate(self._instances.delete, zone, instance=name)
        except HttpError as error:
            if error.status_code != HTTPStatus.NOT_FOUND:
                raise

    def _pages(self, method: Any, **arguments: Any) -> Iterator[Any]:
        token = None
        while True:
            page = self._call(method, filter=f"labels.{TAG}:*", pageToken=token, **arguments)
            yield page
            if not (token := page.get("nextPageToken")):
                return

    def _in_zone(self) -> list[Any]:
        pages = self._pages(self._instances.list, zone=self._zone)
        return [each for page in pages for each in page.get("items", ())]

    def clusters_with_stopped_vms(self) -> set[str]:
        stopped = (each for each in self._in_zone() if each["status"] == "TERMINATED")
        return {each["labels"][TAG] for each in stopped if TAG in each.get("labels", ())}

    def survey(self, names: Collection[str]) -> Mapping[str, GroupStatus]:
        states = {each["name"]: each["status"] for each in self._in_zone()}
        return {
            name: GroupStatus("running" if state in _ALIVE else "ended", state)
            for name in names
            for state in [states.get(name, "deleted")]
        }

    def console(self, name: str) -> str:
        output = self._call(self._instances.getSerialPortOutput, zone=self._zone, instance=name)
        return str(output.get("contents", ""))

    def tagged(self) -> list[ListedVm]:
        return [
            ListedVm(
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


def _reasons(error: HttpError) -> list[str]:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return [each["reason"] for each in json.loads(error.content)["error"]["errors"]]
    return []


def _is_on_gce() -> bool:
    with contextlib.suppress(OSError):
        return Path("/sys/class/dmi/id/product_name").read_text().startswith("Google")
    return False


def provider_at(project: str | None = None) -> Gce:
    settings = GceSettings.read({"projectid": project})
    return Gce(settings.projectid, settings.zone, None)


@shows_options(without=("name", "dashboard_address", "host"))
class GCPCluster(CloudCluster[GceSettings]):
    """dask-cloudprovider's keywords, dask-rig's options, and those in docs/cloud.md."""

    settings_class = GceSettings

    def make_provider(self, settings: GceSettings) -> Gce:
        return Gce(settings.projectid, settings.zone, settings.service_account_credentials)
