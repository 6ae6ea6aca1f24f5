"""Amazon EC2."""

import contextlib
import gzip
import random
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import botocore.config
import botocore.session
import dask.config
from botocore.exceptions import ClientError, NoRegionError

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

_FILTER_VALUES = 200
_CANONICAL, _UBUNTU = "099720109477", "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-{}-server-*"
_ARM_TYPES = r"a1\.|[a-z]+\d+g"
_ALIVE = ("pending", "running")
_UNAVAILABLE = {
    *("InsufficientInstanceCapacity", "InsufficientHostCapacity", "InsufficientCapacity"),
    *("InsufficientReservedInstanceCapacity", "InsufficientVolumeCapacity"),
    *("UnfulfillableCapacity", "SpotMaxPriceTooLow", "MaxSpotInstanceCountExceeded"),
    *("VcpuLimitExceeded", "InstanceLimitExceeded"),
    "Unsupported",  # The zone does not offer the type.
}
_TAKEN_BACK = {
    "Server.InsufficientInstanceCapacity",
    *("Server.SpotInstanceShutdown", "Server.SpotInstanceTermination"),
}
# Once throttled, an adaptive client paces all its threads. Each request keeps its ClientToken.
_RETRIES = {"mode": "adaptive", "total_max_attempts": 12}


@dataclass(kw_only=True, repr=False)
class Ec2Settings(Settings):
    config_sections = ("ec2",)
    by_role = ("instance_type",)
    of_place = ("region", "vpc")

    region: str | None = None
    availability_zone: str | Sequence[str] | None = None
    ami: str | None = None
    instance_type: VmTypes = ()
    scheduler_instance_type: VmTypes = ()
    worker_instance_type: VmTypes = ()
    vpc: str | None = None
    subnet_id: str | None = None
    security_groups: Sequence[str] = ()
    filesystem_size: int = 40
    key_name: str | None = None
    iam_instance_profile: Mapping[str, str] = field(default_factory=dict)
    instance_tags: Mapping[str, str] = field(default_factory=dict)
    volume_tags: Mapping[str, str] = field(default_factory=dict)
    use_private_ip: bool = False
    enable_detailed_monitoring: bool = False

    def type_keyword(self, role: Role) -> VmTypes:
        return self.worker_instance_type if role == "worker" else self.scheduler_instance_type

    def gpu_vendor(self, role: Role, type: str) -> Vendor | None:
        family = type.partition(".")[0]
        return "amd" if family == "g4ad" else "nvidia" if re.match(r"(p|g|gr)\d", family) else None


def _raise_if_unavailable(response: tuple[Any, Mapping[str, Any]] | None, **_: Any) -> None:
    """A want of capacity has status 500, which botocore would retry while other types wait."""
    error = response[1].get("Error", {}) if response else {}
    if error.get("Code") in _UNAVAILABLE:
        raise UnavailableError(error.get("Message") or error["Code"])


def _filters(wanted: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [
        {"Name": name, "Values": [value] if isinstance(value, str) else list(value)}
        for name, value in wanted.items()
        if value
    ]


class Ec2(Provider[Ec2Settings]):
    name, spot_drain = "aws", "100s"

    def __init__(self, region: str | None) -> None:
        session = botocore.session.get_session()

        def client() -> Any:
            config = botocore.config.Config(retries=dict(_RETRIES), max_pool_connections=64)
            return session.create_client("ec2", region, config=config)

        try:
            # EC2 allows far fewer launches than other requests, which must not wait behind them.
            self._api, self._launcher = client(), client()
        except NoRegionError:
            raise OptionError("no AWS region is set; give region (--region)") from None
        self._launcher.meta.events.register_first(
            "needs-retry.ec2.RunInstances", _raise_if_unavailable
        )
        #: None while a request has had no answer, and so may have made one.
        self._ids: dict[str, str | None] = {}
        #: Ids that were just given out, and that EC2 may not know of yet.
        self._unseen: set[str] = set()
        self._images: dict[str, str] = {}
        self._networks: dict[str | None, tuple[str, list[str]]] = {}
        self._looking_up = threading.Lock()

    def create(self, spec: VmSpec[Ec2Settings]) -> Addresses:
        with self._looking_up:  # So that many VMs at once share each answer.
            request = self._request(spec)
        self._ids[spec.name] = None
        (instance,) = self._launcher.run_instances(**request)["Instances"]
        id = self._ids[spec.name] = instance["InstanceId"]
        self._unseen.add(id)

        def addresses() -> Addresses | None:
            for found in self._describe({"instance-id": id}):
                self._unseen.discard(id)
                if (seen := _status(found)).state == "ended":
                    is_taken = found.get("StateReason", {}).get("Code") in _TAKEN_BACK
                    raise (UnavailableError if is_taken else LaunchError)(seen.note)
                if spec.settings.use_private_ip:
                    return Addresses(found["PrivateIpAddress"], None)
                if public := found.get("PublicIpAddress"):
                    return Addresses(found["PrivateIpAddress"], public)
            return None

        return wait_for(addresses, "getting an address")

    def _request(self, spec: VmSpec[Ec2Settings]) -> dict[str, Any]:
        settings, zone = spec.settings, spec.settings.availability_zone
        zone = zone if isinstance(zone, str | None) else random.choice(zone)
        if zone not in self._networks:
            self._networks[zone] = self._network(settings, zone)
        subnet, groups = self._networks[zone]
        tags = {"instance": settings.instance_tags, "volume": settings.volume_tags}
        ours = {"Name": spec.name, "Dask Cluster": spec.cluster, TAG: spec.cluster}
        disk = {"DeleteOnTermination": True, "VolumeSize": settings.filesystem_size}
        spot = {"MarketType": "spot", "SpotOptions": {"SpotInstanceType": "one-time"}}
        optional = {
            "KeyName": settings.key_name,
            "IamInstanceProfile": settings.iam_instance_profile,
            "Placement": zone and {"AvailabilityZone": zone},
            "InstanceMarketOptions": spec.is_spot and spot,
        }
        return {
            "ImageId": settings.ami or self._ubuntu_for(spec.type),
            "InstanceType": spec.type,
            "MinCount": 1,
            "MaxCount": 1,
            "UserData": gzip.compress(spec.user_data.encode()),
            "InstanceInitiatedShutdownBehavior": "terminate",
            "Monitoring": {"Enabled": bool(settings.enable_detailed_monitoring)},
            "BlockDeviceMappings": [
                {"DeviceName": "/dev/sda1", "Ebs": {**disk, "VolumeType": "gp3"}}
            ],
            "NetworkInterfaces": [
                {
                    "DeviceIndex": 0,
                    "SubnetId": subnet,
                    "Groups": groups,
                    "AssociatePublicIpAddress": not settings.use_private_ip,
                    "DeleteOnTermination": True,
                }
            ],
            # In the request itself, so that there is never a VM without them.
            "TagSpecifications": [
                {
                    "ResourceType": kind,
                    "Tags": [
                        {"Key": key, "Value": value} for key, value in {**own, **ours}.items()
                    ],
                }
                for kind, own in tags.items()
            ],
            **{name: value for name, value in optional.items() if value},
        }

    def _network(self, settings: Ec2Settings, zone: str | None) -> tuple[str, list[str]]:
        subnet, groups = settings.subnet_id, settings.security_groups
        if subnet and groups:
            return subnet, list(groups)
        wanted = {"subnet-id": subnet, "vpc-id": settings.vpc, "availability-zone": zone}
        wanted["default-for-az"] = None if subnet or settings.vpc else "true"
        if not (subnets := self._api.describe_subnets(Filters=_filters(wanted))["Subnets"]):
            raise OptionError("no subnet was found; give a subnet_id")
        # Always the same one, since traffic between zones is charged for.
        chosen = min(subnets, key=lambda each: (each["AvailabilityZone"], each["SubnetId"]))
        if not groups:
            usual = _filters({"group-name": "dask-default", "vpc-id": chosen["VpcId"]})
            found = self._api.describe_security_groups(Filters=usual)["SecurityGroups"]
            if not (groups := [group["GroupId"] for group in found]):
                raise OptionError(
                    "there is no security group called dask-default; give security_groups that "
                    "let you reach the scheduler's port, and the VMs each other"
                )
        return chosen["SubnetId"], list(groups)

    def _ubuntu_for(self, type: str) -> str:
        name = _UBUNTU.format("arm64" if re.match(_ARM_TYPES, type) else "amd64")
        if name not in self._images:
            wanted = _filters({"name": name, "owner-id": _CANONICAL})
            if not (images := self._api.describe_images(Filters=wanted)["Images"]):
                raise OptionError("this region has no image of Ubuntu 24.04; give an ami")
            self._images[name] = max(images, key=lambda image: image["CreationDate"])["ImageId"]
        return self._images[name]

    def _describe(self, wanted: Mapping[str, Any]) -> list[dict[str, Any]]:
        """A filter, unlike a list of ids, allows for one that EC2 has yet to hear of."""
        pages = self._api.get_paginator("describe_instances").paginate(Filters=_filters(wanted))
        return [i for page in pages for each in page["Reservations"] for i in each["Instances"]]

    def destroy(self, name: str, place: str | None = None) -> None:
        ids = [id] if (id := place or self._ids.get(name)) else []
        if not ids and name in self._ids:
            ids = [i["InstanceId"] for i in self._describe({"tag:Name": name, "tag-key": TAG})]
        try:
            if ids:
                self._api.terminate_instances(InstanceIds=ids)
        except ClientError as error:
            # EC2 soon forgets one that has ended itself.
            is_unknown = error.response["Error"]["Code"] == "InvalidInstanceID.NotFound"
            if not is_unknown or self._unseen.intersection(ids):
                raise
        self._ids.pop(name, None)

    def survey(self, names: Collection[str]) -> Mapping[str, GroupStatus]:
        name_of = {id: name for name in names if (id := self._ids.get(name))}
        ids = list(name_of)
        return {
            name_of[instance["InstanceId"]]: _status(instance)
            for start in range(0, len(ids), _FILTER_VALUES)
            for instance in self._describe({"instance-id": ids[start : start + _FILTER_VALUES]})
        }

    def console(self, name: str) -> str:
        id = self._ids[name]
        with contextlib.suppress(ClientError):  # Older types have only the buffered output.
            return str(self._api.get_console_output(InstanceId=id, Latest=True).get("Output", ""))
        return str(self._api.get_console_output(InstanceId=id).get("Output", ""))

    def tagged(self) -> list[ListedVm]:
        listed, states = [], (*_ALIVE, "stopping", "stopped")
        for found in self._describe({"tag-key": TAG, "instance-state-name": states}):
            tags, id = {tag["Key"]: tag["Value"] for tag in found["Tags"]}, found["InstanceId"]
            facts = found["State"]["Name"], found["InstanceType"], found["LaunchTime"].isoformat()
            listed.append(ListedVm(tags[TAG], tags.get("Name", id), *facts, id))
        return listed


def _status(instance: Mapping[str, Any]) -> GroupStatus:
    if (state := instance["State"]["Name"]) in _ALIVE:
        return GroupStatus("running")
    reason = instance.get("StateReason", {})
    seen = GroupStatus("ended", reason.get("Message") or state)
    return seen._replace(cause="pre-empted") if "Spot" in reason.get("Code", "") else seen


def provider_at(region: str | None = None) -> Ec2:
    return Ec2(region or dask.config.get("cloudprovider.ec2.region"))


@shows_options(without=("name", "dashboard_address", "host"))
class EC2Cluster(CloudCluster[Ec2Settings]):
    """dask-cloudprovider's keywords, dask-rig's options, and those in docs/cloud.md."""

    settings_class = Ec2Settings

    def make_provider(self, settings: Ec2Settings) -> Ec2:
        return Ec2(settings.region)
