"""A route: a way for a value to get from one worker's store to another's."""

from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple

from dask_rig.options import Options
from dask_rig.store import Store


class Peer(NamedTuple):
    address: str
    #: Has its end of the route `serve` a request. It blocks, and raises what that does, or OSError.
    ask: Callable[[Any], Any]


class RouteRefusedError(OSError):
    """The route will never work with this peer."""


class Route:
    """To add one, subclass this in a file of its own, and list it in `gpu_transfers.ROUTES`.

    Two workers exchange their `handshake` once, and use the routes that they agree on. A value
    that none of those takes goes over the network. From `handshake` on, the methods are
    called off the event loop.
    """

    name: ClassVar[str]
    #: Whether `send` gives the value to put in Dask's own reply, rather than a ticket.
    is_in_reply: ClassVar[bool] = False

    def __init__(self, store: Store) -> None:
        self.store = store

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        raise NotImplementedError

    def agrees(self, ours: Any, theirs: Any) -> bool:
        """It must give the same answer at both ends."""
        return bool(ours and theirs)

    def is_worth_trying(self, size: int) -> bool:
        """For a fetch of that many bytes."""
        return True

    def handshake(self) -> Any:
        """What a peer must know of this end, as plain data."""
        return True

    def send(self, key: Hashable) -> Any:
        """None to leave this value to the next route."""
        raise NotImplementedError

    def serve(self, request: Any) -> Any:
        """At the sender, for a receiver that needs more than the ticket."""
        raise NotImplementedError

    def receive(self, ticket: Any, peer: Peer) -> Any:
        """What to set the key to. After an OSError, the value is left to the next route."""
        raise NotImplementedError

    def discard(self, received: Any) -> None:
        """It is not going to be stored after all. This may be called in any thread."""
