"""A GPU worker's side of every transfer: agreeing on routes, answering, and fetching.

Copies are made off the event loop. A value arrives packed, and goes on the GPU when a task
needs it and there is room.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, NamedTuple

from dask.typing import Key

from dask_rig._upstream import distributed as upstream
from dask_rig._upstream.distributed import Event
from dask_rig.errors import DriverError, LostValueError
from dask_rig.options import Options
from dask_rig.store import serialization
from dask_rig.store.disk import File
from dask_rig.store.mapping import Measurement, Sized
from dask_rig.store.packing import Packed
from dask_rig.transfer import traffic
from dask_rig.transfer.cuda_ipc import CudaIpc
from dask_rig.transfer.endpoint import Endpoint
from dask_rig.transfer.network import Network
from dask_rig.transfer.route import Peer, Route, RouteRefusedError
from dask_rig.transfer.shared_files import SharedFiles
from dask_rig.transfer.ucx import UcxFromDevice

logger = logging.getLogger("dask_rig.store")

#: In order of preference. The network comes after them all.
ROUTES: list[type[Route]] = [CudaIpc, SharedFiles, UcxFromDevice]

# How long sending a value may keep failing for a reason that could pass.
_SENDING_SECONDS = 60.0
_ASKING_SECONDS, _SERVING_SECONDS = 5.0, 30.0
_BUSY = {"status": "busy"}  # The peer asks again in a moment.


class _Unsent(NamedTuple):
    error: Exception


class GpuTransfers:
    def __init__(self, endpoint: Endpoint, options: Options) -> None:
        self._endpoint, self._worker, self._store = endpoint, endpoint.worker, endpoint.store
        self._network = Network(self._store)
        self._routes = {cls.name: cls(self._store) for cls in ROUTES if cls.is_wanted(options)}
        self._handshakes: dict[str, Any] | None = None
        #: The routes that each peer has agreed to, by its address.
        self.agreed: dict[str, list[Route]] = {}
        self._failing_since: dict[Key, float] = {}
        self._worker.handlers.update(
            rig_routes=self._own_handshakes, rig_tickets=self._issue_tickets, rig_serve=self._serve
        )

    # Agreeing

    async def _own_handshakes(self) -> dict[str, Any]:
        if self._handshakes is None:
            ask = lambda: {name: route.handshake() for name, route in self._routes.items()}  # noqa: E731
            self._handshakes = await self._endpoint.off_loop(ask)
        return self._handshakes

    async def _routes_to(self, peer: str | None, wanted: list[Route]) -> list[Route]:
        """Those of them that it agrees to. `peer` is None for a client."""
        if peer is None or not wanted:
            return []
        if peer not in self.agreed:
            try:
                async with asyncio.timeout(_ASKING_SECONDS):
                    theirs = await self._worker.rpc(peer).rig_routes()
            except OSError:
                return []
            except Exception:  # A worker of another kind.
                theirs = {}
            ours = await self._own_handshakes()
            shared = [name for name in ours if name in theirs]
            routes = [self._routes[name] for name in shared]
            self.agreed[peer] = [r for r in routes if r.agrees(ours[r.name], theirs[r.name])]
        return [route for route in self.agreed[peer] if route in wanted]

    # Sending

    async def answer(
        self,
        keys: Collection[Key],
        peer: str | None,
        reply: Callable[[Collection[Key]], Awaitable[Any]],
    ) -> Any:
        """`reply` is Dask's own, which reads each key from the store."""
        worker, store = self._worker, self._store
        routes = await self._routes_to(peer, [r for r in self._routes.values() if r.is_in_reply])
        slow = [key for key in keys if key in store and not store.is_plain(key)]
        if slow and upstream.is_sending_too_much(worker):
            return _BUSY
        with store.holding(keys):
            with upstream.counted_as_sending(worker):
                ready = await self._endpoint.off_loop(self._prepare, slow, routes) if slow else {}
            unsent = {key: ready.pop(key).error for key in slow if type(ready.get(key)) is _Unsent}
            for key in ready:
                self._failing_since.pop(key, None)
            if unsent and await self._may_pass(unsent):
                if not ready:
                    return _BUSY
                # The peer takes them to be missing, and asks the scheduler where they are.
                keys = [key for key in keys if key not in self._failing_since]
            with store.substituting(ready):
                return await reply(keys)

    async def _may_pass(self, unsent: Mapping[Key, Exception]) -> bool:
        """Gives up each value that has failed for too long. Returns whether any is left."""
        is_broken = await self._endpoint.off_loop(self._endpoint.is_broken)
        self._failing_since = {k: at for k, at in self._failing_since.items() if k in self._store}
        now = time.monotonic()
        for key, error in unsent.items():
            is_late = now - self._failing_since.setdefault(key, now) > _SENDING_SECONDS
            if is_broken or is_late or isinstance(error, LostValueError):
                del self._failing_since[key]
                self._endpoint.forget(key, error)
        return any(key in self._failing_since for key in unsent)

    def _prepare(self, keys: Collection[Key], routes: list[Route]) -> dict[Any, Any]:
        ready = {}
        for key in keys:
            try:
                with contextlib.suppress(KeyError):
                    forms = (route.send(key) for route in (*routes, self._network))
                    ready[key] = next((form for form in forms if form is not None), None)
            except Exception as error:
                ready[key] = _Unsent(error)
        return ready

    async def _issue_tickets(self, route: str, keys: Collection[Key]) -> list[tuple[Key, Any]]:
        def issue() -> list[tuple[Key, Any]]:
            tickets = []
            for key in keys:
                with contextlib.suppress(KeyError):
                    tickets.append((key, self._routes[route].send(key)))
            return [(key, ticket) for key, ticket in tickets if ticket is not None]

        return await self._endpoint.off_loop(issue)

    async def _serve(self, route: str, request: Any) -> Any:
        # Not in the copying threads, which may all be waiting for that very peer.
        try:
            return {"reply": await asyncio.to_thread(self._routes[route].serve, request)}
        except (DriverError, KeyError) as error:
            return {"error": str(error)}

    # Receiving

    async def fetch(
        self,
        peer: str,
        keys: Collection[Key],
        nbytes: int,
        ask: Callable[[Collection[Key]], Awaitable[Event]],
    ) -> Event:
        """`ask` is Dask's own request for keys. Returns the event that it would."""
        taken: dict[Key, Sized] = {}
        ticketed = (route for route in self._routes.values() if not route.is_in_reply)
        wanted = [route for route in ticketed if route.is_worth_trying(nbytes)]
        try:
            for route in await self._routes_to(peer, wanted):
                taken |= await self._take(route, peer, [key for key in keys if key not in taken])
        except OSError:
            # Each further request would dial a dead peer until its time ran out.
            return upstream.unreachable_event(peer, nbytes)
        if rest := [key for key in keys if key not in taken]:
            with serialization.staying_packed():
                event = await ask(rest)
        else:
            event = upstream.received_event(peer, nbytes)
        if (data := upstream.received_data(event)) is None:
            return event
        for key, measured in (await self._endpoint.off_loop(self._sort_arrivals, data)).items():
            self._store.expect(key, measured)
        data.update({key: Sized(form) for key, form in data.items() if type(form) is Packed})
        data.update(taken)
        for key in [key for key in data if type(data[key]) is Sized]:
            data[key].size = getattr(upstream.task_of(self._worker, key), "nbytes", None)
        return event

    async def _take(self, route: Route, peer: str, keys: list[Key]) -> dict[Key, Sized]:
        try:
            tickets = await self._worker.rpc(peer).rig_tickets(route=route.name, keys=keys)
        except RuntimeError:
            return {}

        loop, measured = asyncio.get_running_loop(), {}
        broken: list[OSError] = []

        async def request(message: Any) -> Any:
            async with asyncio.timeout(_SERVING_SECONDS):
                answer = await self._worker.rpc(peer).rig_serve(route=route.name, request=message)
            if "error" in answer:
                raise DriverError(answer["error"])
            return answer["reply"]

        def ask(message: Any) -> Any:
            if not broken:
                try:
                    asking = asyncio.run_coroutine_threadsafe(request(message), loop)
                    return asking.result(2 * _SERVING_SECONDS)
                except OSError as error:
                    broken.append(error.with_traceback(None))
            raise OSError(f"{peer} does not answer")

        def receive() -> dict[Key, Sized]:
            taken = {}
            for key, ticket in tickets:
                try:
                    form = route.receive(ticket, Peer(peer, ask))
                except OSError as error:
                    if isinstance(error, RouteRefusedError) and route in self.agreed[peer]:
                        logger.info("%s is not used with %s: %s", route.name, peer, error)
                        self.agreed[peer] = [r for r in self.agreed[peer] if r is not route]
                    continue
                taken[key] = Sized(form, route.discard)
                if type(form) not in (File, serialization.Bundle):
                    measured[key] = self._store.measure(form)
            return taken

        taken = await self._endpoint.off_loop(receive) if tickets else {}
        if broken:
            raise broken[0]
        for key, measurement in measured.items():
            self._store.expect(key, measurement)
        for key in taken:
            size = getattr(upstream.task_of(self._worker, key), "nbytes", None)
            traffic.received[route.name] += size or 0
        return taken

    def _sort_arrivals(self, data: dict[Key, Any]) -> dict[Key, Measurement]:
        """Leaves each device value in one piece, and measures the others."""
        data.update({key: serialization.in_one_piece(value) for key, value in data.items()})
        live = (key for key in data if type(data[key]) not in (Packed, serialization.Bundle))
        return {key: self._store.measure(data[key]) for key in live}

    def accept(self, data: dict[Key, Any], put: Callable[[dict[Key, Any]], Any]) -> Any:
        """Scattered or gathered values. `put` is Dask's own, which knows only their host size."""
        with serialization.unpacking_again() as has_packed:
            if has_packed:
                data = {key: serialization.in_one_piece(value) for key, value in data.items()}
            reply = put(data)
        for key in filter(self._store.__contains__, data):
            reply["nbytes"][key] = self._store.size_of(key)
            upstream.correct_size(self._worker, key, reply["nbytes"][key])
        return reply
