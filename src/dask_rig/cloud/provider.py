"""What each cloud must provide. Its methods block, and each has a time limit."""

import abc
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

from dask.utils import format_time

from dask_rig.errors import LaunchError
from dask_rig.scaling.backend import GroupStatus

#: On everything that we make, with the cluster's id. Nothing without it is listed or ended.
TAG = "dask-rig-cluster"
#: For a VM to be made, or ended.
OPERATION_SECONDS = 900.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0

Outcome = TypeVar("Outcome")


class UnavailableError(LaunchError):
    """The provider has no such VM for us just now, for want of capacity or quota."""


@dataclass(frozen=True, kw_only=True)
class Order:
    name: str
    cluster: str
    type: str
    is_spot: bool
    #: Whether it is to have the right to delete itself.
    deletes_itself: bool
    #: Whether it has failed if it is refused that right.
    insists_on_that: bool
    user_data: bytes
    #: What dask-cloudprovider's class made of its keywords and config, for this role.
    settings: Mapping[str, Any]


class Addresses(NamedTuple):
    #: Firewalls let the VMs reach each other by this alone.
    private: str
    #: The one for the client, if that is another.
    public: str | None


class Listed(NamedTuple):
    cluster: str
    name: str
    state: str
    type: str
    created: str
    #: What else it takes to find it: an instance's id, a zone, or a resource group.
    place: str


class Provider(abc.ABC):
    name: ClassVar[str]
    #: Of the workers' type of VM, in an order's settings.
    type_key: ClassVar[str]
    most_user_data: ClassVar[int]
    #: For a drain on a spot VM, where the notice allows more than the usual.
    spot_drain: ClassVar[str | None] = None

    @abc.abstractmethod
    def gpu_vendor(self, type: str, settings: Mapping[str, Any]) -> str | None:
        """ "nvidia", "amd" or None."""

    def encoded(self, user_data: str) -> bytes:
        return user_data.encode()

    def self_deletion(self, name: str) -> dict[str, Any] | None:
        """For `host.delete_self`, where powering off does not end every charge."""
        return None

    @abc.abstractmethod
    def create(self, order: Order) -> Addresses:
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
    def tagged(self) -> list[Listed]:
        """All that any cluster has left here."""


def wait_for(look: Callable[[], Outcome | None], what: str) -> Outcome:
    deadline, pause = time.monotonic() + OPERATION_SECONDS, _FIRST_PAUSE
    while (outcome := look()) is None:
        if time.monotonic() > deadline:
            raise LaunchError(f"{what} took more than {format_time(OPERATION_SECONDS)}")
        time.sleep(pause)
        pause = min(_LONGEST_PAUSE, pause * 2)
    return outcome
