"""A step's task: one partition or several, batch by batch."""

import contextlib
import functools
import queue
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from distributed import Reschedule, Worker, get_worker, secede

from dask_rig._upstream import scheduling as upstream
from dask_rig.errors import DeviceMemoryError, RigError, RigWarning
from dask_rig.pipeline.contract import Copied
from dask_rig.pipeline.factory import Call, Instance, StepFactory
from dask_rig.pipeline.gpu_memory import give_back_memory, release_if_out_of_memory
from dask_rig.pipeline.instances import InstanceCache, StepInstances, cache_for
from dask_rig.pipeline.overlap import Overlap
from dask_rig.pipeline.placement import REPORT, Report, StepPlacement, halving_warning
from dask_rig.pipeline.setting_aside import IS_COSTLY, SetAside
from dask_rig.pipeline.spans import Span

_POLL_SECONDS = 1.0


class _Batch(NamedTuple):
    span: Span
    rows: range


def run_partition(factory: StepFactory, number: int, partition: Any) -> Any:
    return run_partitions(factory, [number], [partition])[0]


def run_partitions(factory: StepFactory, numbers: list[int], partitions: list[Any]) -> list[Any]:
    """The result for each."""
    return run_and_report(factory, numbers, partitions)[0]


def run_and_report(
    factory: StepFactory, numbers: list[int], partitions: list[Any]
) -> tuple[list[Any], Report]:
    worker, placement = _worker(), factory.placement
    if worker is not None and placement.concurrency:
        secede()  # It only waits, so the worker may start the next.
    cache = cache_for(worker, factory)
    with cache.using(factory, len(numbers)) as own:
        try:
            results, report = _Task(cache, own, factory, numbers, partitions).run()
        except Exception as error:
            others = cache.loaded_beside(own)
            if not (others and release_if_out_of_memory(error)):
                raise
            give_back_memory()
            if not cache.report_conflict([placement, *others]):
                raise _too_few_gpus(placement, others) from error
            own.batch_size, report = placement.batch_size, None
    if report is None:
        raise Reschedule  # Not in the handler, where it would count as running out of memory.
    if worker is not None:
        upstream.send_with_result(worker, REPORT, tuple(report))
    elif cache.tally is not None:
        cache.tally.seconds += report.seconds
        if report.halved:
            warnings.warn(halving_warning(placement.name, *report.halved), RigWarning, stacklevel=1)
    return results, report


def load(factory: StepFactory) -> None:
    """Make the step while its first input is being prepared."""
    cache = cache_for(_worker(), factory)
    try:
        with cache.using(factory, 0) as own:
            cache.give_back(own, cache.take(own, factory))
    except Exception as error:  # The first partition meets it again, and reports it.
        traceback.clear_frames(error.__traceback__)
        give_back_memory()


def _worker() -> Worker | None:
    try:
        return get_worker()
    except ValueError:
        return None


class CallUnderWay(NamedTuple):
    step: str
    partition: int
    #: Its partitions and rows.
    where: str
    seconds: float
    stack: str


#: Those of this process that are calling a step.
_tasks: set["_Task"] = set()


def calls_under_way() -> list[CallUnderWay]:
    """The oldest of each task."""
    return list(filter(None, (task.oldest_call(0) for task in _tasks.copy())))


def describe_call(use: str, number: int, least: float) -> CallUnderWay | None:
    """The oldest of the task that begins with this partition, if it has taken `least` or more."""
    found = (task.oldest_call(least) for task in _tasks.copy() if task.key == (use, number))
    return next(found, None)


def _too_few_gpus(placement: StepPlacement, others: list[StepPlacement]) -> DeviceMemoryError:
    names = " and ".join(each.name for each in (*others, placement))
    return DeviceMemoryError(
        f"the steps {names} do not fit together on one GPU, and the cluster has too few GPU "
        "workers to keep them apart; add GPU workers, or finish one step before the next starts, "
        "by writing its result or with wait(result.persist())"
    )


class _Task:
    """A batch that fails is split, until its parts fit in memory or its bad rows are found."""

    def __init__(
        self,
        cache: InstanceCache,
        own: StepInstances,
        factory: StepFactory,
        numbers: list[int],
        partitions: list[Any],
    ) -> None:
        self._cache, self._own, self._factory = cache, own, factory
        self._placement, self._format = factory.placement, factory.format
        self.key, self._numbers = (self._placement.use, numbers[0]), numbers
        self._sizes = list(map(self._format.count, partitions))
        self._spans = self._spans_of(partitions)
        self._bad = SetAside(cache, factory, dict(zip(numbers, self._sizes, strict=True)))
        #: The next to be called is the last.
        self._pending: list[_Batch] = []
        self._calls: dict[Call, _Batch] = {}
        self._were_killed: set[_Batch] = set()
        #: The size of the first batch that ran out of memory.
        self._too_many = 0
        self._call_seconds = self._last_call_seconds = 0.0
        self._outputs: dict[Span, list[Any]] = {}
        self._overlap: Overlap[dict[_Batch, Copied]] = Overlap()
        self._last_span: Span | None = None

    def _spans_of(self, partitions: list[Any]) -> list[Span]:
        may_span, sizes = self._placement.spans_partitions, self._sizes
        filled = [at for at, size in enumerate(sizes) if size and may_span]
        shared = self._format.spans([partitions[at] for at in filled]) if filled else []
        groups = [[filled[at] for at in group] for group in shared]
        groups += [[at] for at, size in enumerate(sizes) if not (size and may_span)]

        def span(group: list[int]) -> Span:
            columns = (self._numbers, partitions, sizes)
            numbers, own, counts = ([column[at] for at in group] for column in columns)
            return Span(numbers, own, counts, self._format.join(own))

        return list(map(span, groups))

    def run(self) -> tuple[list[Any], Report]:
        for span in reversed(self._spans):
            self._pending += [_Batch(span, rows) for rows in reversed(self._bad.skip_known(span))]
        began = time.perf_counter()
        if self._pending:
            with self._making():
                self._instance = self._cache.take(self._own, self._factory)
            began = time.perf_counter()
            _tasks.add(self)
            try:
                self._call_for_all()
                self._overlap.result()
            finally:
                self._overlap.close()
                _tasks.discard(self)
                for call in self._calls:
                    self._instance.cancel(call)
                self._cache.give_back(self._own, self._instance)
                del self._instance  # An error's traceback would keep the model.
        self._bad.finish()
        results: dict[int, Any] = {}
        for span in self._spans:
            outputs = self._outputs.get(span) or self._format.outputs(span)
            results.update(zip(span.numbers, outputs, strict=True))
        seconds = time.perf_counter() - began
        if concurrency := self._placement.concurrency:
            seconds = self._call_seconds / concurrency
        halved = (self._too_many, self._own.batch_size or 0) if self._too_many else None
        report = Report(self._sizes, seconds, self._own.load_seconds, halved)
        return [results[number] for number in self._numbers], report

    def _call_for_all(self) -> None:
        instance: Instance = self._instance
        ended = queue.SimpleQueue[Call]()
        most = 1 if self._placement.is_sample else instance.most_calls
        while self._pending or self._calls:
            with self._making():
                instance.make_ready()
            if self._pending and len(self._calls) < most and ended.empty():
                batch = self._next_batch()
                self._pending.pop()
                call = Call(self._factory, self._input_for(batch), ended.put)
                self._calls[call] = batch
                instance.start(call)
            if not self._pending or len(self._calls) >= most or not ended.empty():
                try:
                    call = ended.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    continue
                self._note_end(call, self._calls.pop(call))

    def _next_batch(self) -> _Batch:
        """It stays pending."""
        (span, rows), size = self._pending[-1], self._own.batch_size
        if size and len(rows) > size:
            self._pending[-1:] = _Batch(span, rows[size:]), _Batch(span, rows[:size])
        return self._pending[-1]

    def _rows_of(self, batch: _Batch) -> Any:
        return self._format.slice(batch.span.rows, batch.rows.start, batch.rows.stop)

    def _input_for(self, batch: _Batch) -> Any:
        """On a GPU, the next batch is copied during this one's call, and the last span finished."""
        placement = self._placement
        is_local = not (placement.is_isolated or placement.concurrency)
        if not (placement.needs_gpu and is_local) or placement.has_device_data or self._too_many:
            return self._rows_of(batch)
        ready = (self._overlap.result() or {}).get(batch)
        before, self._last_span = self._last_span, batch.span
        if self._pending:
            finished = None if before is batch.span else before
            work = functools.partial(self._meanwhile, self._next_batch(), finished)
            self._overlap.start(work, self._last_call_seconds)
        return ready or self._rows_of(batch)

    def _meanwhile(self, upcoming: _Batch, finished: Span | None) -> dict[_Batch, Copied]:
        if finished:
            self._outputs[finished] = self._format.outputs(finished)
        return {upcoming: Copied(rows := self._rows_of(upcoming), self._format.copy(rows))}

    def _note_end(self, call: Call, batch: _Batch) -> None:
        (span, rows), error, call.error = batch, call.error, None
        self._call_seconds += call.seconds
        self._last_call_seconds = call.seconds
        if error is None:
            span.results[rows.start] = call.result
            self._bad.has_good_rows = True
            if self._placement.is_sample and self._format.has_enough(self._format.outputs(span)[0]):
                self._pending.clear()
            return
        if getattr(error, "was_killed", False) and batch not in self._were_killed:
            self._were_killed.add(batch)
            self._pending.append(batch)
        elif len(rows) > 1 and release_if_out_of_memory(error):
            self._too_many = self._too_many or len(rows)
            self._own.batch_size = min((len(rows) + 1) // 2, self._own.batch_size or len(rows))
            self._pending.append(batch)
        elif not self._may_be_the_rows(error):
            where = self._format.where(span, rows)
            _say_where(error, f"in the step {self._placement.name}, {where}")
            raise error
        elif len(rows) == 1:
            self._bad.add(span, rows.start, error)
        else:
            # Halving would pay for a time limit or a new process at every level.
            size = 1 if isinstance(error, IS_COSTLY) else (len(rows) + 1) // 2
            starts = reversed(range(0, len(rows), size))
            self._pending += [_Batch(span, rows[at : at + size]) for at in starts]
        if self._too_many and not self._placement.is_isolated:
            del error
            give_back_memory()

    def _may_be_the_rows(self, error: Exception) -> bool:
        """A result that breaks the contract is the step's fault, as is a GPU that another fills."""
        if not self._placement.max_bad_rows:
            return False
        if release_if_out_of_memory(error):
            return not self._cache.loaded_beside(self._own)
        return isinstance(error, IS_COSTLY) or not isinstance(error, RigError)

    def oldest_call(self, least: float) -> CallUnderWay | None:
        """For another thread."""
        instance, now = getattr(self, "_instance", None), time.monotonic()
        calls: Sequence[tuple[Call, _Batch]] = list(self._calls.copy().items())
        begun = [(now - call.began, call, batch) for call, batch in calls if call.began]
        if instance is None or not begun:
            return None
        seconds, call, (span, rows) = max(begun, key=lambda each: each[0])
        if seconds < least:
            return None
        number = span.numbers[span.locate(rows.start)[0]]
        where, stack = self._format.where(span, rows), instance.stack(call)
        return CallUnderWay(self._placement.name, number, where, seconds, stack)

    @contextlib.contextmanager
    def _making(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name = self._placement.name
            doing = "in" if self._calls else "while making"
            _say_where(error, f"{doing} the step {name}, for partition {self._numbers[0]}")
            raise


def _say_where(error: Exception, where: str) -> None:
    """The error keeps its type and traceback. A note is left out of `str`, so is second best."""
    if error.args == (str(error),):
        error.args = (f"{error} ({where})",)
    if where not in str(error):
        error.add_note(where)
