"""From one GPU to another within a host, with no copy on the host.

A handle is slow to open, and managed or pooled memory has none. So each receiver exports one
buffer of its own GPU's memory. The sender fills it on request, and the receiver empties it.
"""

import contextlib
import os
import pickle
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import cloudpickle
import psutil

from dask_rig.errors import DriverError
from dask_rig.machine import cuda_driver
from dask_rig.options import Options
from dask_rig.store import Store, pinned
from dask_rig.store.adapters.base import Span
from dask_rig.store.copying import Piece
from dask_rig.store.packing import Packed, pack, unpack
from dask_rig.store.synchronization import wait_for_all_streams
from dask_rig.transfer import peer_memory
from dask_rig.transfer.ipc_buffers import IpcBuffer, PeerBuffers, copy_on_device
from dask_rig.transfer.route import Peer, Route, RouteRefusedError

_LEAST_BYTES = _MOST_HOST_BYTES = 2**20
_LEASE_SECONDS, _BUFFER_WAIT_SECONDS = 60.0, 10.0
_BUFFER_BYTES, _BUFFER_SHARE = 64 * 2**20, 1 / 64
_PATTERN_BYTES = 4096


class _Lease(NamedTuple):
    spans: Sequence[Span]
    #: It keeps the value on the device.
    holding: contextlib.ExitStack


class _LeavingInPlace:
    """A copier for `pack`, which only notes what there is to copy."""

    spans: Sequence[Span] = ()

    def to_host(self, spans: Sequence[Span], keep_pinned: bool = True) -> list[list[Piece]]:
        self.spans = spans
        return [[] for _ in spans]


class _Pulling(NamedTuple):
    """A copier for `unpack`, which has the sender fill the buffer as often as it takes."""

    buffer: IpcBuffer
    peer: Peer
    lease: str

    def to_device(self, spans: Sequence[Span], copies: Sequence[Sequence[Piece]]) -> None:
        # An allocator may have recycled memory that is still in use.
        wait_for_all_streams(cuda_driver.own_device.ordinal)
        for pieces in _batches([span.size for span in spans], self.buffer.size):
            self.peer.ask({"lease": self.lease, "buffer": self.buffer.handle, "pieces": pieces})
            moves = [
                (spans[number].pointer + start, self.buffer.pointer + at, size)
                for number, start, at, size in pieces
            ]
            copy_on_device(moves)


def _batches(sizes: Sequence[int], room: int) -> Iterator[list[tuple[int, int, int, int]]]:
    """Each piece is a span's number, where it starts there and in the buffer, and its size."""
    pieces, used = [], 0
    for number, whole in enumerate(sizes):
        start = 0
        while start < whole:
            pieces.append((number, start, used, size := min(whole - start, room - used)))
            start, used = start + size, used + size
            if used == room:
                yield pieces
                pieces, used = [], 0
    if pieces:
        yield pieces


class CudaIpc(Route):
    name = "cuda_ipc"

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._leases: dict[str, _Lease] = {}
        self._opened = PeerBuffers()
        self._receiving = threading.Lock()
        self._buffer: IpcBuffer | None = None
        self._checked: set[str] = set()
        #: A sender that did not answer, and so may yet write to the buffer.
        self._unanswered: psutil.Process | None = None

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        return (
            options.cuda_ipc and cuda_driver.own_device.vendor == "nvidia" and not options.uses_ucx
        )

    def handshake(self) -> Any:
        with contextlib.suppress(DriverError):
            seen = list(map(cuda_driver.uuid_of, range(cuda_driver.call("cuDeviceGetCount"))))
            return {"host": peer_memory.neighbourhood(), "gpus": seen}
        return None

    def agrees(self, ours: Any, theirs: Any) -> bool:
        """Each must see the other's GPU, which is the first that that one sees."""
        if not (ours and theirs and ours["host"] and ours["host"] == theirs["host"]):
            return False
        return ours["gpus"][0] in theirs["gpus"] and theirs["gpus"][0] in ours["gpus"]

    def is_worth_trying(self, size: int) -> bool:
        """With no room, a value is better left on the host until its task starts."""
        return size >= _LEAST_BYTES and self.store.tiers.has_room_for(size)

    # The sender

    def send(self, key: Hashable) -> dict[str, Any] | None:
        with contextlib.ExitStack() as holding:
            holding.enter_context(self.store.holding([key]))
            if (value := self.store.only_on_device(key, _LEAST_BYTES, _MOST_HOST_BYTES)) is None:
                return None
            try:
                packed = pack(value, left := _LeavingInPlace())
                wait_for_all_streams(cuda_driver.own_device.ordinal)
            except Exception:  # The host's route will say what is wrong.
                return None
            if not left.spans or len(left.spans) != len(packed.copies):
                return None
            if any(span.device != cuda_driver.own_device.ordinal for span in left.spans):
                return None
            lease = os.urandom(8).hex()
            expiry = threading.Timer(_LEASE_SECONDS, self.serve, [{"lease": lease}])
            expiry.daemon = True
            holding.callback(expiry.cancel)
            self._leases[lease] = _Lease(left.spans, holding.pop_all())
            expiry.start()
        buffers = [bytes(view) if view.readonly else bytearray(view) for view in packed.buffers]
        form = cloudpickle.dumps((packed.structure, buffers))
        return {"lease": lease, "pid": os.getpid(), "form": form}

    @cuda_driver.relaxed_capture_mode()
    def serve(self, request: dict[str, Any]) -> None:
        """Fill a buffer with a pattern or with pieces of a value, or else end a lease."""
        with self._opened.lock:
            if "pattern" in request:
                self._opened.write(request["buffer"], request["pattern"])
            elif "pieces" in request:
                spans, buffer = (
                    self._leases[request["lease"]].spans,
                    self._opened[request["buffer"]],
                )
                copy_on_device(
                    (buffer + at, spans[number].pointer + start, size)
                    for number, start, at, size in request["pieces"]
                )
            elif lease := self._leases.pop(request["lease"], None):
                lease.holding.close()

    # The receiver

    def receive(self, ticket: dict[str, Any], peer: Peer) -> Any:
        if not self._receiving.acquire(timeout=_BUFFER_WAIT_SECONDS):
            peer.ask({"lease": ticket["lease"]})
            raise TimeoutError("the buffer is in use")
        try:
            return self._receive(ticket, peer)
        except OSError:
            raise
        except Exception as error:
            raise OSError(repr(error)) from None
        finally:
            try:
                # It is answered after any earlier request, so none can then be under way.
                peer.ask({"lease": ticket["lease"]})
            except OSError:
                with contextlib.suppress(psutil.Error):
                    self._unanswered = self._unanswered or psutil.Process(ticket["pid"])
            self._receiving.release()

    def _receive(self, ticket: dict[str, Any], peer: Peer) -> Any:
        if self._unanswered is not None and self._unanswered.is_running():
            raise OSError("a sender that did not answer may still write to the buffer")
        self._unanswered, tiers = None, self.store.tiers
        buffer = self._buffer_for(peer)
        structure, buffers = pickle.loads(ticket["form"])
        packed = Packed(
            structure, [memoryview(each) for each in buffers], [[] for _ in structure.segments]
        )
        if not tiers.has_room_for(packed.device_size):
            raise OSError("there is no room for it on the device")
        return unpack(packed, _Pulling(buffer, peer, ticket["lease"]), tiers.allocate)

    def _buffer_for(self, peer: Peer) -> IpcBuffer:
        """Each new peer must first write a known pattern there, as it would a value."""
        try:
            if self._buffer is None:
                size = int(min(_BUFFER_BYTES, self.store.tiers.limits.share * _BUFFER_SHARE))
                self._buffer = IpcBuffer(max(pinned.GRAIN, size - size % pinned.GRAIN))
            if peer.address not in self._checked:
                pattern = os.urandom(_PATTERN_BYTES)
                peer.ask({"buffer": self._buffer.handle, "pattern": pattern})
                if self._buffer.read(len(pattern)) != pattern:
                    raise DriverError("a test pattern did not arrive")
                self._checked.add(peer.address)
        except DriverError as error:
            raise RouteRefusedError(str(error)) from None
        return self._buffer
