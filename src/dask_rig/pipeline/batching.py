"""A step's task: one partition, batch by batch."""

import contextlib
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from distributed import Reschedule, get_worker

from dask_rig._upstream import scheduling as upstream
from dask_rig.errors import (
    DeviceMemoryError,
    RigError,
    RigWarning,
    StepCrashError,
    StepTimeoutError,
    TooManyBadRowsError,
)
from dask_rig.pipeline.bad_rows import BadRow, as_plain_data
from dask_rig.pipeline.factory import Instance, StepFactory
from dask_rig.pipeline.gpu_memory import give_back_memory, release_if_out_of_memory
from dask_rig.pipeline.instances import InstanceCache, StepInstances, cache_for
from dask_rig.pipeline.placement import REPORT, Report, StepPlacement, halving_warning
from dask_rig.pipeline.tally import Note
from dask_rig.rows import take_rows

_ENDS_THE_PROCESS = (StepCrashError, StepTimeoutError)

#: The calls under way in this process, by the step's use and the partition.
_calls: dict[tuple[str, int], tuple[Instance, range, float]] = {}


def run_partition(factory: StepFactory, number: int, partition: Any) -> Any:
    try:
        worker = get_worker()
    except ValueError:
        worker = None
    cache, placement = cache_for(worker, factory), factory.placement
    with cache.using(factory) as own:
        try:
            result, report = _Partition(cache, own, factory, number, partition).run()
        except Exception as error:
            others = cache.loaded_beside(own)
            if not (others and release_if_out_of_memory(error)):
                raise
            give_back_memory()
            if not cache.report_conflict([placement, *others]):
                raise _too_few_gpus(placement, others) from error
            own.batch_size, report = factory.batch_size, None
    if report is None:
        raise Reschedule  # Not in the handler, where it would count as running out of memory.
    if worker is not None:
        upstream.send_with_result(worker, REPORT, tuple(report))
    elif cache.tally is not None:
        cache.tally.seconds += report.seconds
        if report.halved:
            warnings.warn(halving_warning(placement.name, *report.halved), RigWarning, stacklevel=1)
    return result


def describe_call(use: str, number: int, least: float) -> tuple[float, str, str] | None:
    """How long this partition's call has taken, if `least` or more; its rows; and its stack."""
    if (call := _calls.get((use, number))) is None:
        return None
    instance, rows, began = call
    seconds = time.monotonic() - began
    return (seconds, _named(rows), instance.stack()) if seconds >= least else None


def _too_few_gpus(placement: StepPlacement, others: list[StepPlacement]) -> DeviceMemoryError:
    names = " and ".join(each.name for each in (*others, placement))
    return DeviceMemoryError(
        f"the steps {names} do not fit together on one GPU, and the cluster has too few GPU "
        "workers to keep them apart; add GPU workers, or finish one step before the next starts, "
        "by writing its result or with wait(result.persist())"
    )


class _Partition:
    """A batch that fails is split, until its parts fit in memory or its bad rows are found."""

    def __init__(
        self, cache: InstanceCache, own: StepInstances, factory: StepFactory, number: int, data: Any
    ) -> None:
        self._cache, self._own, self._factory, self._format = cache, own, factory, own.format
        self._placement, self._number, self._data = factory.placement, number, data
        self._count = own.format.count(data)
        self._results: list[Any] = []
        self._bad: list[BadRow] = []
        self._left_out: list[int] = []
        self._has_good_rows = False
        #: The size of the first batch that ran out of memory.
        self._too_many = 0

    def run(self) -> tuple[Any, Report]:
        log = self._factory.log
        known = {each.row: each for each in log.read(self._number)} if log else {}
        with self._making():
            instance = self._cache.take(self._own, self._factory)
        began = time.perf_counter()
        try:
            start = 0
            for end in *sorted(known), self._count:
                self._run_rows(instance, range(start, end))
                if end in known:
                    self._set_aside(known[end])
                start = end + 1
        finally:
            self._cache.give_back(self._own, instance)
        if self._placement.max_bad_rows:
            self._tell(is_finished=True)
        if log and len(self._bad) > len(known):
            log.save(self._number, self._bad)
        kept = self._data
        if self._left_out:
            kept = take_rows(kept, np.delete(np.arange(self._count), self._left_out))
        halved = (self._too_many, self._own.batch_size or self._count) if self._too_many else None
        result = self._format.concat(self._results, kept)
        return result, Report(self._count, time.perf_counter() - began, halved)

    def _run_rows(self, instance: Instance, rows: range) -> None:
        pending, was_killed = [rows], set[range]()
        while pending:
            rows = pending.pop()
            if (size := self._own.batch_size) and len(rows) > size:
                pending.append(rows[size:])
                rows = rows[:size]
            if not rows:
                continue
            with self._making():
                instance.make_ready()
            try:
                self._results.append(self._call(instance, rows))
                self._has_good_rows = True
                continue
            except Exception as error:
                if getattr(error, "was_killed", False) and rows not in was_killed:
                    was_killed.add(rows)
                    pending.append(rows)
                elif len(rows) > 1 and release_if_out_of_memory(error):
                    self._too_many = self._too_many or len(rows)
                    self._own.batch_size = (len(rows) + 1) // 2
                    pending.append(rows)
                elif not self._may_be_the_rows(error):
                    _say_where(error, f"in the step {self._where()}, {_named(rows)}")
                    raise
                elif len(rows) == 1:
                    self._set_aside(self._record(rows.start, error), error)
                else:
                    # Halving would pay for a time limit or a new process at every level.
                    size = 1 if isinstance(error, _ENDS_THE_PROCESS) else (len(rows) + 1) // 2
                    pending += reversed([rows[at : at + size] for at in range(0, len(rows), size)])
            if self._too_many and not self._placement.is_isolated:
                give_back_memory()

    def _call(self, instance: Instance, rows: range) -> Any:
        key = self._placement.use, self._number
        _calls[key] = instance, rows, time.monotonic()
        try:
            return instance.call(self._format.slice(self._data, rows.start, rows.stop))
        finally:
            _calls.pop(key, None)

    def _may_be_the_rows(self, error: Exception) -> bool:
        """A result that breaks the contract is the step's fault, as is a GPU that another fills."""
        if not self._placement.max_bad_rows:
            return False
        if release_if_out_of_memory(error):
            return not self._cache.loaded_beside(self._own)
        return isinstance(error, _ENDS_THE_PROCESS) or not isinstance(error, RigError)

    def _record(self, position: int, error: Exception) -> BadRow:
        label, values = self._format.describe(
            self._format.slice(self._data, position, position + 1)
        )
        return BadRow(
            step=self._placement.name,
            partition=self._number,
            row=position,
            index=as_plain_data(label),
            input=as_plain_data(values),
            exception=as_plain_data(f"{type(error).__name__}: {error}"),
            traceback="".join(traceback.format_exception(error)),
        )

    def _set_aside(self, row: BadRow, error: Exception | None = None) -> None:
        self._bad.append(row)
        filled = self._format.fill(self._format.slice(self._data, row.row, row.row + 1))
        if filled is None:
            self._left_out.append(row.row)
        else:
            self._results.append(filled)
        self._tell(row, error)

    def _tell(
        self, row: BadRow | None = None, error: Exception | None = None, is_finished: bool = False
    ) -> None:
        log = self._factory.log
        note = Note(
            partition=self._number,
            rows=self._count,
            new=[row.to_json()] if row else [],
            count=len(self._bad),
            is_slow=isinstance(error, _ENDS_THE_PROCESS),
            has_good_rows=self._has_good_rows,
            is_finished=is_finished,
            expected=self._factory.partitions,
            earlier_bad_rows=log.earlier_bad_rows if log else 0,
            earlier_rows=log.earlier_rows if log else 0,
        )
        if (tally := self._cache.tally) is None:
            verdict = self._cache.ask("rig_bad_rows", use=self._placement.use, note=note)
        elif not (verdict := tally.add(note)) and (warning := tally.take_warning()):
            warnings.warn(warning, RigWarning, stacklevel=1)
        if verdict:
            raise TooManyBadRowsError(verdict) from error

    def _where(self) -> str:
        return f"{self._placement.name}, partition {self._number}"

    @contextlib.contextmanager
    def _making(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name = self._placement.name
            _say_where(error, f"while making the step {name}, for partition {self._number}")
            raise


def _named(rows: range) -> str:
    return f"rows {rows[0]} to {rows[-1]}"


def _say_where(error: Exception, where: str) -> None:
    """The error keeps its type and traceback. A note is left out of `str`, so is second best."""
    if error.args == (str(error),):
        error.args = (f"{error} ({where})",)
    if where not in str(error):
        error.add_note(where)
