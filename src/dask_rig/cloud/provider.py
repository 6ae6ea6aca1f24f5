"""What each cloud must provide. Its methods block, and each has a time limit."""

import abc
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from dask.utils import format_time

from dask_rig.cloud.settings import Role, Settings
from dask_rig.errors import LaunchError
from dask_rig.scaling.backend import GroupStatus

#: On everything that we make, with the cluster's id. Nothing without it is listed or ended.
TAG = "dask-rig-cluster"
#: For a VM to be made, or ended.
OPERATION_SECONDS = 900.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0

Outcome = TypeVar("Outcome")
CloudSettings = TypeVar("CloudSettings", bound=Settings)


class UnavailableError(LaunchError):
    """The provider has no such VM for us just now, for want of capacity or quota."""


@dataclass(frozen=True, kw_only=True)
class VmSpec(Generic[CloudSettings]):
    name: str
    cluster: str
    role: Role
    type: str
    is_spot: bool
    #: Whether its script installs NVIDIA's driver, if the OS has none.
    installs_driver: bool
    #: Whether it is to have the right to delete itself.
    deletes_itself: bool
    user_data: str = field(repr=False)
    #: Where it waits for its bundle.
    delivery_port: int
    settings: CloudSettings


class Addresses(NamedTuple):
    #: Firewalls let the VMs reach each other by this alone.
    private: str
    #: The one for the client, if that is another.
    public: str | None


class ListedVm(NamedTuple):
    cluster: str
    name: str
    state: str
    type: str
    created: str
    #: What else it takes to find it: an instance's id, a zone, or a resource group.
    place: str


class Provider(abc.ABC, Generic[CloudSettings]):
    name: ClassVar[str]
    #: The default of `self_delete`.
    vms_delete_themselves: ClassVar[bool] = False
    #: For a drain on a spot VM, where the notice allows more than the usual.
    spot_drain: ClassVar[str | None] = None

    def self_deletion(self, name: str, settings: CloudSettings) -> dict[str, Any] | None:
        """For `host.delete_self`, where powering off does not end every charge."""
        return None

    def clusters_with_stopped_vms(self) -> set[str]:
        """Where VMs that end themselves stop by default, and keep a disk that is charged for."""
        return set()

    @abc.abstractmethod
    def create(self, spec: VmSpec[CloudSettings]) -> Addresses:
        """Returns once it runs. Whatever it raises, `destroy` is called next."""

    @abc.abstractmethod
    def destroy(self, name: str, place: str | None = None) -> None:
        """However little of it is there. `place` is for one that another program made."""

    @abc.abstractmethod
    def survey(self, names: Collection[str]) -> Mapping[str, GroupStatus]:
        """Leaves out those whose state is not known."""

    @abc.abstractmethod
    def console(self, name: str) -> str: ...

    @abc.abstractmethod
    def tagged(self) -> list[ListedVm]:
        """All that any cluster has left here."""


def wait_for(look: Callable[[], Outcome | None], what: str) -> Outcome:
    deadline, pause = time.monotonic() + OPERATION_SECONDS, _FIRST_PAUSE
    while (outcome := look()) is None:
        if time.monotonic() > deadline:
            raise LaunchError(f"{what} took more than {format_time(OPERATION_SECONDS)}")
        time.sleep(pause)
        pause = min(_LONGEST_PAUSE, pause * 2)
    return outcome
