"""Moving results off workers that are about to leave.

Dask's own retirement cannot be used. It counts a copy on a worker that is leaving too, gives up
on a worker that holds an actor, and waits for ever for a result that cannot be pickled.

Here a worker is first marked as leaving, then counts only copies on workers that are not. So of
two that leave at once, the later always sees that it cannot rely on the other. A copy counts only
when its holder has said that it has it. Every request goes through the scheduler, since the
caller may not be able to reach the workers.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed import rpc

from dask_rig import extension
from dask_rig._upstream.distributed import SchedulerRpc
from dask_rig.background import Background
from dask_rig.launch.notices import stop_gangs
from dask_rig.worker.messages import DRAINING_PART

_BATCH_BYTES, _BATCH_KEYS = 50 * 2**20, 1024
# Receivers are chosen afresh this often, since they may fill up or leave.
_ROUND_SECONDS = 1.0
_POLL_SECONDS, _REST_SECONDS = 0.01, 0.5
# A worker whose task holds the GIL says nothing.
_ANSWER_SECONDS = 1.0
# A copy to a receiver that is silent for this long is given up.
_SILENT_SECONDS = 3.0
_CONNECT_SECONDS, _GOODBYE_SECONDS = 5.0, 2.0
# Each failure halves a key's batch. This many more, alone, and it is left behind.
_FAILURES_ALONE = 2

#: Opens a handover store for the results of these workers, and gives its address.
OpenStore = Callable[[Sequence[str]], Awaitable[str]]
#: Under this key a scheduler's metadata says that workers will come, so it may open a store.
CAN_STORE_KEY = "dask-rig-handover"


class SchedulerUnreachable(str):
    """The account of a drain that failed for this reason."""


async def hand_over(
    addresses: Sequence[str],
    scheduler_address: str,
    connection_args: dict[str, Any],
    timeout: float,
    patience: float = 0.0,
    open_store: OpenStore | None = None,
    scheduler_may_store: bool = True,
    grace: float = 0.0,
) -> str | None:
    """Take these workers out of the cluster, their results first.

    Running tasks get `patience` seconds. Gangs get `timeout`, or `grace` if that is longer. With no
    worker to go to, results go to a handover store, if there is to be one. Returns what went wrong,
    if anything.
    """
    trouble: str | None = None
    async with rpc(
        scheduler_address, connection_args=connection_args, timeout=_CONNECT_SECONDS
    ) as scheduler:

        async def in_scheduler(sources: Sequence[str]) -> str:
            return str(await scheduler.rig_open_store(sources=sources))

        # Results move while the ranks save, so neither has to wait for the other.
        grace, began = max(timeout, grace), asyncio.get_running_loop().time()
        gangs = asyncio.ensure_future(stop_gangs(scheduler, addresses, grace))
        handover = Handover(scheduler, addresses)
        try:
            try:
                async with asyncio.timeout(timeout):
                    if open_store is None and scheduler_may_store:
                        can = await scheduler.get_metadata(keys=[CAN_STORE_KEY], default=None)
                        open_store = in_scheduler if can else None
                    await _empty(handover, patience, open_store)
            except TimeoutError:
                trouble = f"time ran out after {timeout:.3g} s"
            if await gangs:
                # Tasks may have finished meanwhile, and workers may have joined.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(began + grace):
                        await _empty(handover, 0, open_store)
                        trouble = None
            async with asyncio.timeout(_GOODBYE_SECONDS):
                await asyncio.gather(*(unregister(scheduler, at) for at in addresses))
        except OSError as error:
            trouble = trouble or SchedulerUnreachable(
                f"the scheduler could not be reached ({error!r})"
            )
        finally:
            gangs.cancel()
            handover.close()
    return trouble


async def confirm_copies(
    addresses: Sequence[str],
    scheduler_address: str,
    connection_args: dict[str, Any],
    timeout: float,
) -> bool:
    """Before Dask's own retirement of these workers: make good each copy that it would rely on."""
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(timeout),
            rpc(scheduler_address, connection_args=connection_args) as scheduler,
        ):
            with contextlib.closing(Handover(scheduler, addresses)) as handover:
                await handover.look_at_workers()
                while await handover.find_unsafe(only_copied=True):
                    await (handover.copy() if handover.receivers else asyncio.sleep(_REST_SECONDS))
            return True
    return False


async def unregister(scheduler: SchedulerRpc, address: str) -> None:
    """It then closes. As expected, so that its running tasks are not blamed."""
    # P2P starts again every shuffle that was ever stopped under the same id.
    stimulus = f"dask-rig-drain-{time.time()}"
    await scheduler.unregister(address=address, expected=True, stimulus_id=stimulus)


async def _empty(handover: "Handover", patience: float, open_store: OpenStore | None) -> None:
    await handover.look_at_workers()
    if not (handover.staying or open_store):
        return
    began = time.monotonic()
    finishing = asyncio.ensure_future(handover.finish_tasks(patience))
    try:
        while handover.present and (handover.staying or open_store):
            is_silent = time.monotonic() > began + patience + _ANSWER_SECONDS
            is_last_look = is_silent or (finishing.done() and handover.is_marked)
            if not await handover.find_unsafe(ask_again=is_last_look):
                if is_last_look:
                    return
                await asyncio.wait([finishing], timeout=_ROUND_SECONDS / 4)
                await asyncio.sleep(_POLL_SECONDS)
            elif handover.receivers:
                await handover.copy()
            elif open_store:
                handover.store = await open_store(handover.present)
            else:
                # The others are silent, or paused for want of memory, which may pass.
                await asyncio.sleep(_REST_SECONDS)
    finally:
        finishing.cancel()


class Handover:
    """The results that only these workers hold, and the copying of them to others."""

    def __init__(self, scheduler: SchedulerRpc, addresses: Collection[str]) -> None:
        self._scheduler, self._addresses = scheduler, addresses
        #: The receiver of last resort. It stays until these workers have gone.
        self.store: str | None = None
        self.workers: Mapping[str, Mapping[str, Any]] = {}
        self._unsafe: dict[Key, str] = {}
        self._confirmed: set[tuple[Key, str]] = set()
        #: Holders that the scheduler names, and that do not have the key.
        self._stale_holders: dict[Key, str] = {}
        self._key_lists = _KeyLists(scheduler)
        self._batch_limits: dict[Key, int] = {}
        self._failures_alone: dict[Key, int] = defaultdict(int)

    def close(self) -> None:
        self._key_lists.close()

    def _with_status(self, *wanted: str) -> list[str]:
        others = (at for at in self.workers if at not in self._addresses)
        return [at for at in others if self.workers[at]["status"] in wanted]

    @property
    def present(self) -> list[str]:
        return [address for address in self._addresses if address in self.workers]

    @property
    def is_marked(self) -> bool:
        return all(self.workers[at]["status"] not in ("running", "paused") for at in self.present)

    @property
    def staying(self) -> set[str]:
        return {*self._with_status("running", "paused"), *self.receivers}

    @property
    def receivers(self) -> list[str]:
        running = [at for at in self._with_status("running") if at not in self._key_lists.silent]
        return running or [at for at in self.workers if at == self.store]

    @property
    def has_left_some_behind(self) -> bool:
        return any(count >= _FAILURES_ALONE for count in self._failures_alone.values())

    def forget_failures(self) -> None:
        self._failures_alone.clear()

    async def look_at_workers(self) -> None:
        self.workers = (await self._scheduler.identity(n_workers=-1))["workers"]
        self._key_lists.stop_asking_all_but(self.workers)

    async def finish_tasks(self, patience: float) -> None:
        message = {"op": "rig_leave", "patience": patience}
        with contextlib.suppress(OSError):
            await self._scheduler.broadcast(msg=message, workers=self.present, on_error="ignore")

    async def find_unsafe(self, ask_again: bool = True, only_copied: bool = False) -> bool:
        """Whether any result that can be moved has no confirmed copy on a worker that stays.

        Without `ask_again`, what a holder said earlier still counts. With `only_copied`, results
        for which the scheduler knows of no such copy are left out.
        """
        held = await self._scheduler.has_what(workers=self.present)
        source_of = {key: source for source, keys in held.items() for key in keys}
        holders = await self._scheduler.who_has(keys=list(source_of)) if source_of else {}
        await self.look_at_workers()
        staying = self.staying | {self.store}
        copies = {(key, at) for key, found in holders.items() for at in found if at in staying}
        if ask_again:
            self._confirmed.clear()
        # A holder may be frozen, or Dask may have told it to drop its copy.
        claims = copies - self._confirmed
        said = await self._key_lists.of({at for _, at in claims})
        self._confirmed.update((key, at) for key, at in claims if key in said.get(at, ()))
        safe = {key for key, _ in copies & self._confirmed}
        self._stale_holders = {key: at for key, at in claims - self._confirmed if at in said}
        wanted = {key for key, _ in copies} if only_copied else filter(holders.get, source_of)
        self._unsafe = {
            key: source_of[key]
            for key in wanted
            if key not in safe and self._failures_alone[key] < _FAILURES_ALONE
        }
        return bool(self._unsafe)

    async def copy(self) -> None:
        """One round, each key to the receiver that then holds least."""
        sizes = await self._sizes(list(self._unsafe))
        load = {at: self.workers[at]["metrics"]["managed_bytes"] for at in self.receivers}
        shares = defaultdict(list)
        for key in sorted(sizes, key=sizes.get, reverse=True):
            # A gather would ask a stale holder for ever, so its claim is made true.
            stale = self._stale_holders.get(key)
            receiver = stale if stale in load else min(load, key=load.__getitem__)
            load[receiver] += max(1, sizes[key])
            shares[receiver].append(key)
        deadline = time.monotonic() + _ROUND_SECONDS

        async def send(receiver: str) -> None:
            with contextlib.suppress(OSError):  # It has gone, as the next round will see.
                for batch in self._batches(shares[receiver], sizes):
                    await self._send(batch, receiver)
                    if time.monotonic() > deadline:
                        return

        await asyncio.gather(*(self._while_it_answers(at, send(at)) for at in shares))
        self._key_lists.forget()

    async def _sizes(self, keys: list[Key]) -> Any:
        """If one has just been released, Dask's own handler raises, and logs a traceback."""
        if await extension.has(self._scheduler, DRAINING_PART):
            return await self._scheduler.rig_nbytes(keys=keys)
        with contextlib.suppress(KeyError):
            return await self._scheduler.nbytes(keys=keys, summary=False)
        return {}

    async def _while_it_answers(self, receiver: str, work: Awaitable[None]) -> None:
        """A copy may take any time, so its length alone says nothing about the receiver."""
        sending = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([sending], timeout=_ROUND_SECONDS))[0]:
                if not await self._key_lists.of([receiver], _SILENT_SECONDS):
                    return
            sending.result()
        finally:
            sending.cancel()

    def _batches(self, keys: list[Key], sizes: Mapping[Key, int]) -> Iterator[list[Key]]:
        batch: list[Key] = []
        room, most = _BATCH_BYTES, _BATCH_KEYS
        for key in keys:
            limit = self._batch_limits.get(key, _BATCH_KEYS)
            if batch and (sizes[key] > room or len(batch) >= min(most, limit)):
                yield batch
                batch, room, most = [], _BATCH_BYTES, _BATCH_KEYS
            batch.append(key)
            room, most = room - sizes[key], min(most, limit)
        yield batch

    async def _send(self, batch: list[Key], receiver: str) -> None:
        message = {"op": "gather", "who_has": {key: [self._unsafe[key]] for key in batch}}
        try:
            failed = set(
                (await self._scheduler.proxy(msg=message, worker=receiver)).get("keys", ())
            )
        except OSError:
            raise
        except Exception:
            failed = set(batch)
        arrived = [key for key in batch if key not in failed]
        await self._scheduler.add_keys(worker=receiver, keys=arrived)
        if failed:
            await self.look_at_workers()
        # One bad value fails its whole batch, and a receiver that is closing fails any.
        for key in failed if receiver in self.receivers else ():
            self._batch_limits[key] = max(1, len(batch) // 2)
            self._failures_alone[key] += len(batch) == 1


class _KeyLists:
    """Asks workers which keys they have.

    A question stays open until it is answered, so that a worker whose tasks hold the GIL is heard
    in the first gap between them, and a frozen one is waited for only once.
    """

    def __init__(self, scheduler: SchedulerRpc) -> None:
        self._scheduler = scheduler
        self._background = Background("asking a worker for its keys")
        self._questions: dict[str, asyncio.Task[None]] = {}
        self._answers: dict[str, set[Key]] = {}
        #: Those that did not answer in time, and have not since.
        self.silent: set[str] = set()

    async def of(
        self, workers: Collection[str], timeout: float = _ANSWER_SECONDS
    ) -> dict[str, set[Key]]:
        """Of those that answer in time, or have answered late. Each answer is given once."""
        for worker in set(workers).difference(self._questions, self._answers):
            self._questions[worker] = self._background.start(self._ask(worker))
        if awaited := (self._questions.keys() & workers) - self.silent:
            await asyncio.wait([self._questions[at] for at in awaited], timeout=timeout)
        self.silent |= self._questions.keys() & workers
        return {at: self._answers.pop(at) for at in workers if at in self._answers}

    async def _ask(self, worker: str) -> None:
        while True:
            with contextlib.suppress(OSError):
                keys = await self._scheduler.proxy(msg={"op": "keys"}, worker=worker)
                break
            await asyncio.sleep(_ANSWER_SECONDS)
        self._answers[worker] = set(keys)
        self.silent.discard(worker)
        del self._questions[worker]

    def forget(self) -> None:
        """The answers that came late, which a round of copying has made out of date."""
        self._answers.clear()

    def stop_asking_all_but(self, workers: Collection[str]) -> None:
        for gone in self._questions.keys() - workers:
            self._questions.pop(gone).cancel()
            self.silent.discard(gone)

    def close(self) -> None:
        self._background.cancel()
