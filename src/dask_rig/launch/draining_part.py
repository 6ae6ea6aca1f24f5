"""The scheduler's part in draining: it keeps copies safe, and opens handover stores for jobs."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed import Scheduler, Status, rpc
from distributed.active_memory_manager import ReduceReplicas, SuggestionGenerator
from distributed.comm.addressing import unparse_host_port
from distributed.comm.core import CommClosedError
from distributed.metrics import time
from distributed.scheduler import WorkerState

from dask_rig import extension
from dask_rig._upstream import departed_peers, patches, shuffles
from dask_rig._upstream import worker_protocol as protocol
from dask_rig._upstream.scheduler_records import is_serving
from dask_rig.errors import RigError
from dask_rig.launch.drain import CAN_STORE_KEY, confirm_copies
from dask_rig.launch.handover_store import HandoverStore, default_folder
from dask_rig.launch.notices import GANGS_PART
from dask_rig.launch.roles import is_handover_store
from dask_rig.worker.messages import DRAINING_PART

logger = logging.getLogger("dask_rig")

_PROXY_SECONDS, _CONNECT_SECONDS, _CONFIRMING_SECONDS = 1.0, 2.0, 25.0
_POLL_SECONDS = 0.01
# For ranks on a worker that Dask retires, as under the default `drain_timeout`.
_GRACE_SECONDS = 20.0


async def install_from_launcher(
    address: str, connection_args: dict[str, Any], is_draining: bool
) -> None:
    """Where that can be done. Until a drain, a scheduler without our extension is left alone."""
    with contextlib.suppress(OSError, ValueError, RigError):  # The second: a blocked handler.
        async with (
            asyncio.timeout(_CONNECT_SECONDS),
            rpc(address, connection_args=connection_args) as scheduler,
        ):
            if is_draining or await extension.installed(scheduler):
                await extension.ensure_installed(scheduler, Draining)


class _ReduceReplicasSafely(ReduceReplicas):
    """Dask would drop the copy that a drain has made, if a frozen worker had one too."""

    def __init__(self, is_in_doubt: Callable[[WorkerState], bool]) -> None:
        self._is_in_doubt = is_in_doubt

    def run(self) -> SuggestionGenerator:
        in_doubt = set(filter(self._is_in_doubt, self.manager.scheduler.workers.values()))
        for suggestion in super().run():
            if in_doubt.isdisjoint(suggestion.ts.who_has or ()):
                yield suggestion


class Draining(extension.Part):
    name = DRAINING_PART

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._stores: list[HandoverStore] = []
        self._folder: str | None = None
        self._proxied: set[asyncio.Future[Any]] = set()
        self._last_departure = time()
        patches.apply(patches.PROMPT_RESTART, scheduler, restart_workers=self._returning_promptly)
        self._hide_stores()
        handlers = scheduler.handlers
        patches.apply(patches.AWAIT_PROXIED_REQUESTS, handlers, proxy=self._forwarding_quietly)
        patches.apply(patches.CONFIRM_RETIREMENT, handlers, retire_workers=self._confirming_first)
        protocol.honour_loose_restrictions(scheduler)
        departed_peers.dial_briefly(scheduler.rpc, scheduler.workers)
        shuffles.choose_receivers(scheduler, is_serving)
        shuffles.restart_when_stale(scheduler)
        if manager := scheduler.extensions.get("amm"):
            for policy in [each for each in manager.policies if type(each) is ReduceReplicas]:
                manager.policies.remove(policy)
                manager.add_policy(_ReduceReplicasSafely(self._is_in_doubt))

    def handlers(self) -> Mapping[str, Callable[..., Any]]:
        return {
            "rig_open_store": self._open_store,
            "rig_allow_stores": self._allow_stores,
            "rig_movable_tasks": self._movable_tasks,
            "rig_nbytes": self._sizes,
        }

    def restart(self, scheduler: Scheduler) -> None:
        """A restart empties the metadata."""
        scheduler.set_metadata([CAN_STORE_KEY], self._folder is not None)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._last_departure = time()

    async def before_close(self) -> None:
        protocol.release_all_keys(self.scheduler)
        # A worker logs a traceback if it is cut off while it fetches, perhaps from a store.
        if self._proxied:
            await asyncio.wait(self._proxied, timeout=_PROXY_SECONDS)
        for store in self._stores:
            await store.close()

    def _is_in_doubt(self, worker: WorkerState) -> bool:
        return not is_serving(worker) or worker.last_seen < self._last_departure

    def _forwarding_quietly(self, _usual: Any) -> Any:
        async def proxy(msg: Any, worker: str, serializers: Any = None) -> Any:
            answer = asyncio.ensure_future(
                protocol.forward(self.scheduler, worker, msg, serializers)
            )
            self._proxied.add(answer)
            answer.add_done_callback(self._proxied.discard)
            try:
                return await answer
            except Exception as error:
                if self.scheduler.status not in (Status.closing, Status.closed):
                    raise
                # Dask logs any other error of a handler.
                raise CommClosedError("the scheduler is closing") from error

        return proxy

    def _confirming_first(self, usual: Any) -> Any:
        async def retire_workers(**asked: Any) -> Any:
            leaving = protocol.workers_to_retire(self.scheduler, **asked)
            if any(len(task.who_has or ()) > 1 for each in leaving for task in each.has_what):
                self._last_departure = time()
                addresses = [each.address for each in leaving]
                where = self.scheduler.address, self.scheduler.connection_args
                if not await confirm_copies(addresses, *where, _CONFIRMING_SECONDS):
                    logger.warning(
                        "not retiring %s, since the workers with the other copies of its results "
                        "do not answer; try again when they do, or add a worker",
                        ", ".join(str(each.name) for each in leaving),
                    )
                    return {}
            if GANGS_PART in self.scheduler.plugins:
                stop_gangs = self.scheduler.handlers["rig_stop_gangs"]
                await stop_gangs([each.address for each in leaving], _GRACE_SECONDS)
            return await usual(**asked)

        return retire_workers

    def _returning_promptly(self, usual: Any) -> Any:
        async def restart_workers(
            workers: Any = None, timeout: float = 30, wait_for_workers: bool = True, **rest: Any
        ) -> Any:
            present = self.scheduler.workers
            wanted, deadline = len(present), time() + timeout
            is_ours = wait_for_workers and rest.get("on_error", "raise") == "raise"
            leave_to_dask = wait_for_workers and not is_ours
            outcome = await usual(workers, timeout=timeout, wait_for_workers=leave_to_dask, **rest)
            while is_ours and len(present) < wanted:
                if time() > deadline:
                    raise TimeoutError(
                        f"{wanted - len(present)} of {wanted} workers have not returned {timeout} "
                        "s after a restart, and one without a nanny never does; give a longer "
                        "timeout, or wait_for_workers=False"
                    )
                await asyncio.sleep(_POLL_SECONDS)
            return outcome

        return restart_workers

    def _sizes(self, keys: Sequence[Key]) -> dict[Key, int]:
        """Of those that have not been forgotten."""
        return {key: task.get_nbytes() for key in keys if (task := self.scheduler.tasks.get(key))}

    def _movable_tasks(self, worker: str) -> list[str]:
        """One that is bound to this worker's address would wait for ever, if sent back."""
        known = self.scheduler.workers.get(worker)
        return [
            str(task.key)
            for task in (known.processing if known else ())
            if task.loose_restrictions or task.worker_restrictions != {worker}
        ]

    def _allow_stores(self, folder: str | None) -> None:
        """From a cluster that replaces the workers that it loses."""
        self._folder = folder or default_folder(None)
        self.restart(self.scheduler)

    async def _open_store(self, sources: Sequence[str]) -> str:
        assert self._folder is not None
        scheduler = self.scheduler
        store = HandoverStore(scheduler.address, scheduler.connection_args, self._folder)
        self._stores = [store, *(each for each in self._stores if not each.closed.is_set())]
        host = f"{scheduler.address.partition('://')[0]}://{unparse_host_port(scheduler.ip)}"
        await store.open(sources, host, scheduler.security, "scheduler")
        return store.address

    def _hide_stores(self) -> None:
        """From `client.run` and `client.nthreads`, and from a restart, which would await them."""
        scheduler = self.scheduler

        def real() -> list[str]:
            return [at for at, w in scheduler.workers.items() if not is_handover_store(w.extra)]

        def broadcast(usual: Any) -> Any:
            # Dask passes `serializers` only to a handler that names it.
            async def to_real(workers: Any = None, serializers: Any = None, **rest: Any) -> Any:
                workers = real() if workers is None and rest.get("hosts") is None else workers
                return await usual(workers=workers, serializers=serializers, **rest)

            return to_real

        def ncores(usual: Any) -> Any:
            return lambda workers=None: usual(real() if workers is None else workers)

        def restart_workers(usual: Any) -> Any:
            async def without_stores(workers: Any = None, **rest: Any) -> Any:
                for address in scheduler.workers.keys() - real() if workers is None else ():
                    await scheduler.remove_worker(address, expected=True, stimulus_id="dask-rig")
                return await usual(workers, **rest)

            return without_stores

        patch = patches.HIDE_HANDOVER_STORES
        patches.apply(patch, scheduler.handlers, broadcast=broadcast, ncores=ncores)
        patches.apply(patch, scheduler, restart_workers=restart_workers)
