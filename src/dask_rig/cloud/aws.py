"""Amazon EC2."""

import contextlib
import gzip
import random
import re
from collections.abc import Collection, Mapping
from typing import Any

import botocore.config
import botocore.session
import dask.config
import dask_cloudprovider.aws.ec2
from botocore.exceptions import ClientError, NoRegionError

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

_FILTER_VALUES = 200
_CANONICAL, _UBUNTU = "099720109477", "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-{}-server-*"
_ARM_TYPES = r"a1\.|[a-z]+\d+g"
_ALIVE = ("pending", "running")
# "Unsupported" is for a type that the zone does not offer.
_UNAVAILABLE = (
    r"Insufficient\w*Capacity|UnfulfillableCapacity|SpotMaxPriceTooLow|Unsupported"
    r"|(Vcpu|Instance)LimitExceeded|MaxSpotInstanceCountExceeded"
)


def _filters(wanted: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [
        {"Name": name, "Values": [value] if isinstance(value, str) else list(value)}
        for name, value in wanted.items()
        if value
    ]


class Ec2(Provider):
    name, type_key, most_user_data = "aws", "instance_type", 16384
    spot_drain = "100s"

    def __init__(self, region: str | None) -> None:
        config = botocore.config.Config(retries={"mode": "standard"}, max_pool_connections=64)
        try:
            self._api = botocore.session.get_session().create_client("ec2", region, config=config)
        except NoRegionError:
            raise OptionError("no AWS region is set; give region (--region)") from None
        #: None while a request has had no answer, and so may have made one.
        self._ids: dict[str, str | None] = {}
        #: Ids that were just given out, and that EC2 may not know of yet.
        self._unseen: set[str] = set()
        self._images: dict[str, str] = {}

    def gpu_vendor(self, type: str, settings: Mapping[str, Any]) -> str | None:
        family = type.partition(".")[0]
        return "amd" if family == "g4ad" else "nvidia" if re.match(r"(p|g|gr)\d", family) else None

    def encoded(self, user_data: str) -> bytes:
        return gzip.compress(user_data.encode())

    def create(self, order: Order) -> Addresses:
        request = self._request(order)
        self._ids[order.name] = None
        try:
            (instance,) = self._api.run_instances(**request)["Instances"]
        except ClientError as error:
            if re.fullmatch(_UNAVAILABLE, error.response["Error"]["Code"]):
                raise UnavailableError(error.response["Error"]["Message"]) from error
            raise
        id = self._ids[order.name] = instance["InstanceId"]
        self._unseen.add(id)

        def addresses() -> Addresses | None:
            for found in self._describe({"instance-id": id}):
                self._unseen.discard(id)
                if (seen := _status(found)).state == "ended":
                    is_taken = re.search("Capacity|Spot", seen.note)
                    raise (UnavailableError if is_taken else LaunchError)(seen.note)
                if order.settings["use_private_ip"]:
                    return Addresses(found["PrivateIpAddress"], None)
                if public := found.get("PublicIpAddress"):
                    return Addresses(found["PrivateIpAddress"], public)
            return None

        return wait_for(addresses, "getting an address")

    def _request(self, order: Order) -> dict[str, Any]:
        settings, zone = order.settings, order.settings["availability_zone"]
        zone = random.choice(zone) if isinstance(zone, list | tuple) else zone
        subnet, groups = self._network(settings, zone)
        ours = {"Name": order.name, "Dask Cluster": order.cluster, TAG: order.cluster}
        disk = {"DeleteOnTermination": True, "VolumeSize": settings["filesystem_size"]}
        spot = {"MarketType": "spot", "SpotOptions": {"SpotInstanceType": "one-time"}}
        optional = {
            "KeyName": settings["key_name"],
            "IamInstanceProfile": settings["iam_instance_profile"],
            "Placement": zone and {"AvailabilityZone": zone},
            "InstanceMarketOptions": order.is_spot and spot,
        }
        return {
            "ImageId": settings["ami"] or self._ubuntu_for(order.type),
            "InstanceType": order.type,
            "MinCount": 1,
            "MaxCount": 1,
            "UserData": order.user_data,
            "InstanceInitiatedShutdownBehavior": "terminate",
            "Monitoring": {"Enabled": bool(settings["enable_detailed_monitoring"])},
            "BlockDeviceMappings": [
                {"DeviceName": "/dev/sda1", "Ebs": {**disk, "VolumeType": "gp3"}}
            ],
            "NetworkInterfaces": [
                {
                    "DeviceIndex": 0,
                    "SubnetId": subnet,
                    "Groups": groups,
                    "AssociatePublicIpAddress": not settings["use_private_ip"],
                    "DeleteOnTermination": True,
                }
            ],
            # In the request itself, so that there is never a VM without them.
            "TagSpecifications": [
                {
                    "ResourceType": kind,
                    "Tags": [
                        {"Key": key, "Value": value}
                        for key, value in {**settings[f"{kind}_tags"], **ours}.items()
                    ],
                }
                for kind in ("instance", "volume")
            ],
            **{name: value for name, value in optional.items() if value},
        }

    def _network(self, settings: Mapping[str, Any], zone: str | None) -> tuple[str, list[str]]:
        subnet, groups = settings["subnet_id"], settings["security_groups"]
        if subnet and groups:
            return subnet, list(groups)
        wanted = {"subnet-id": subnet, "vpc-id": settings["vpc"], "availability-zone": zone}
        wanted["default-for-az"] = None if subnet or settings["vpc"] else "true"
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

    def tagged(self) -> list[Listed]:
        listed, states = [], (*_ALIVE, "stopping", "stopped")
        for found in self._describe({"tag-key": TAG, "instance-state-name": states}):
            tags, id = {tag["Key"]: tag["Value"] for tag in found["Tags"]}, found["InstanceId"]
            facts = found["State"]["Name"], found["InstanceType"], found["LaunchTime"].isoformat()
            listed.append(Listed(tags[TAG], tags.get("Name", id), *facts, id))
        return listed


def _status(instance: Mapping[str, Any]) -> GroupStatus:
    if (state := instance["State"]["Name"]) in _ALIVE:
        return GroupStatus("running")
    return GroupStatus("ended", instance.get("StateReason", {}).get("Message") or state)


def provider_at(region: str | None = None) -> Provider:
    return Ec2(region or dask.config.get("cloudprovider.ec2.region"))


@shows_options(without=("name", "dashboard_address", "host"))
class EC2Cluster(CloudCluster, dask_cloudprovider.aws.ec2.EC2Cluster):  # type: ignore[misc]
    """dask-cloudprovider's keywords, dask-rig's options, and those in docs/cloud.md."""

    config_section, type_keywords = "ec2", ("instance_type", "worker_instance_type")

    def make_provider(self) -> Provider:
        return provider_at(self.region)
