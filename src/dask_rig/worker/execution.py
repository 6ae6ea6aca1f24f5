"""Running a task on a GPU worker: its inputs loaded and pinned, and room made for its result."""

import logging
import time
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping
from typing import Any

from dask.typing import Key

from dask_rig._upstream import distributed as upstream
from dask_rig._upstream.distributed import Event
from dask_rig.errors import DriverError, LostValueError
from dask_rig.options import Options
from dask_rig.store import Store, device_usage, lazy
from dask_rig.store.accounting import Entry
from dask_rig.store.mapping import Measurement
from dask_rig.store.out_of_memory import is_out_of_memory, size_refused
from dask_rig.store.synchronization import activity
from dask_rig.transfer.endpoint import Endpoint
from dask_rig.worker import allocators, failures
from dask_rig.worker.current import here
from dask_rig.worker.prefetch import Prefetcher
from dask_rig.worker.tasks import observer

logger = logging.getLogger("dask_rig.store")

# Room is made for the largest recent result of a kind. With each new one, the older fade by this.
_FADING = 0.9

#: Dask's own way to run the task, which reads its inputs from the store.
Execute = Callable[[], Awaitable[Event]]


class _Run:
    """One run of a task, as seen from its thread."""

    def __init__(self, store: Store, inputs: Collection[Key]) -> None:
        self._store, self._inputs = store, inputs
        self.has_ended = False
        self.outcome: dict[str, Any] = {}
        self.measured: Measurement | None = None
        self.error: BaseException | None = None
        #: What it asked for at once, if that is more than the worker's share.
        self.oversized_request: int | None = None

    def starting(self) -> None:
        self._store.tiers.pop_oversized_request()
        device_usage.clear_caches_for_others()

    def _end(self) -> None:
        self.has_ended = True
        self._store.tiers.borrowed.close_own()
        self._store.note_finished(self._inputs)

    def returned(self, outcome: dict[str, Any]) -> None:
        self._end()
        self.outcome = outcome
        self.measured = self._store.measure(upstream.result_in(outcome))
        tiers = self._store.tiers
        tiers.device_usage.measure(
            tiers.accounting.device + tiers.accounting.unheld(self.measured.whole)
        )
        allocators.flush_rmm_logs()

    def raised(self, error: BaseException) -> None:
        self.error = error
        self._end()
        size = size_refused(error) or self._store.tiers.pop_oversized_request()
        if (
            size
            and is_out_of_memory(error)
            and not self._store.tiers.device_usage.could_ever_hold(size)
        ):
            self.oversized_request = size


class Execution:
    def __init__(self, endpoint: Endpoint, options: Options) -> None:
        self._endpoint, self._worker, self._store = endpoint, endpoint.worker, endpoint.store
        self._options = options
        self._result_sizes: dict[str, int] = {}
        # With more threads, one task's copies already overlap another's kernels.
        self._overlaps = options.overlap_copies and upstream.thread_count(self._worker) == 1
        self._prefetcher = Prefetcher(endpoint, lambda task: self._result_sizes.get(task.prefix, 0))

    @property
    def _may_overlap(self) -> bool:
        return self._overlaps and not upstream.has_seceded_tasks(self._worker)

    async def run(self, key: Key, execute: Execute) -> Event:
        try:
            return await self._execute_with_inputs(key, execute)
        except Exception as error:
            # Anything that escaped would leave the task running for ever.
            return upstream.failure_event(self._worker, key, error)

    async def _execute_with_inputs(self, key: Key, execute: Execute) -> Event:
        task = upstream.task_of(self._worker, key)
        inputs = [dependency.key for dependency in task.dependencies] if task else []
        # Its result will probably be like the last of its kind, so make room beforehand.
        kind = task.prefix if task else ""
        expected = self._result_sizes.get(kind, 0)
        lazy_items = {}
        if task and inputs and self._options.jit_unspill:
            contained = upstream.defer_contained_inputs(
                task.run_spec, lazy.contain, lazy.converter_to
            )
            lazy_items = self._store.lazy_items_for(contained)
        with self._store.holding(each for each in inputs if each not in lazy_items) as spilled:
            if spilled or not self._store.tiers.has_room_for(expected):
                started = time.time()
                lost, error = await self._endpoint.off_loop(self._bring_back, spilled, expected)
                if lost or error:
                    return await self._without_inputs(key, lost, error)
                if task and spilled:
                    task.startstops.append(
                        {"action": "disk-read", "start": started, "stop": time.time()}
                    )
            for gone in filter(None, map(self._store.error_for, inputs)):
                raise LostValueError(str(gone))
            if self._may_overlap and not lazy_items:
                reloaded = sum(entry.size for entry in spilled.values() if entry.is_device_value)
                await self._prefetcher.begin(inputs, expected, reloaded)
            event, run = await self._attempt(
                key, execute, inputs, lazy_items, self._options.retry_on_oom
            )
            self._prefetcher.end()
            if not run.has_ended:  # A coroutine, which ran on the event loop.
                activity.note_new_work()
        if isinstance(event, upstream.Success):
            measured = run.measured or await self._endpoint.off_loop(
                self._store.measure, event.value
            )
            self._store.expect(key, measured._replace(is_exposed=True))
            if (found := measured.whole).total != found.host:
                event.nbytes = found.total
            if found.adapters or expected:
                fresh = self._store.tiers.accounting.unheld(found)
                self._result_sizes[kind] = max(fresh, int(expected * _FADING))
        return event

    def _bring_back(
        self, spilled: Mapping[Any, Entry], expected: int
    ) -> tuple[list[Key], Exception | None]:
        """Also holds the task back until earlier results have made way for it."""
        for key, entry in spilled.items():
            try:
                self._store.tiers.load(entry)
            except LostValueError as error:
                return [key], error
            except Exception as error:
                failures.release_frames(error)
                return [], error
        if not self._store.tiers.has_room_for(expected):
            self._store.tiers.settle(incoming=expected)
        return [], None

    async def _without_inputs(self, key: Key, lost: list[Key], error: Exception | None) -> Event:
        assert error is not None
        if lost:
            self._endpoint.forget(lost[0], error)
        elif is_out_of_memory(error):
            holders = await self._endpoint.off_loop(
                failures.empty_device, self._store, here().gpus[0]
            )
            error = failures.explained(error, holders, failures.ADVICE_FOR_INPUTS)
        elif isinstance(error, DriverError) and await self._endpoint.off_loop(
            self._endpoint.is_broken
        ):
            return upstream.reschedule_event(key)
        return (
            upstream.reschedule_event(key)
            if lost
            else upstream.failure_event(self._worker, key, error)
        )

    async def _attempt(
        self,
        key: Key,
        execute: Execute,
        inputs: Collection[Key],
        lazy_items: Mapping[Hashable, lazy.LazyItem],
        may_retry: bool,
    ) -> tuple[Event, _Run]:
        run = _Run(self._store, inputs)
        reset = observer.set(run)
        try:
            with self._store.substituting(lazy_items):
                event = await execute()
        finally:
            observer.reset(reset)
        # Or eviction would take the result for one that a task has kept, and copy it twice.
        upstream.take_result_from(run.outcome)
        error, run.error = run.error, None
        if error is None:
            return event, run
        failures.release_frames(error)
        if not is_out_of_memory(error):
            return event, run
        size, gpu = run.oversized_request, here().gpus[0]
        holders = await self._endpoint.off_loop(failures.empty_device, self._store, gpu, not size)
        if size:
            advice = failures.advice_for_request(size)
        elif (
            may_retry
            and (task := upstream.task_of(self._worker, key))
            and task.state != "cancelled"
        ):
            logger.warning("%s; running %s again now that results have spilled", holders, key)
            return await self._attempt(key, execute, inputs, lazy_items, may_retry=False)
        else:
            advice = failures.advice_for_task(self._options.retry_on_oom)
        return upstream.failure_event(
            self._worker, key, failures.explained(error, holders, advice)
        ), run
