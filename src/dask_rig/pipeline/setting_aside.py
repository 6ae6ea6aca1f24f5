"""The bad rows of one task: each is recorded, counted against the limit, and left out."""

import itertools
import traceback
import warnings

from dask_rig.errors import RigWarning, StepCrashError, StepTimeoutError, TooManyBadRowsError
from dask_rig.pipeline.bad_rows import BadRow, as_plain_data
from dask_rig.pipeline.factory import StepFactory
from dask_rig.pipeline.instances import InstanceCache
from dask_rig.pipeline.spans import Span
from dask_rig.pipeline.tally import Note

#: The errors that take a time limit or a new process to find.
IS_COSTLY = (StepCrashError, StepTimeoutError)


class SetAside:
    def __init__(self, cache: InstanceCache, factory: StepFactory, sizes: dict[int, int]) -> None:
        """`sizes` has the rows of each of the task's partitions."""
        self._cache, self._factory, self._sizes = cache, factory, sizes
        self._rows: dict[int, list[BadRow]] = {number: [] for number in sizes}
        self._unsaved: set[int] = set()
        self.has_good_rows = False

    def skip_known(self, span: Span) -> list[range]:
        """Leave out what an earlier attempt did. Returns the rows between those."""
        known, log = [], self._factory.log
        for number, start in zip(span.numbers, span.edges, strict=False):
            for record in log.read(number) if log else ():
                known.append(start + record.row)
                self._leave_out(span, known[-1], record, None)
        ends = itertools.pairwise([-1, *sorted(known), span.edges[-1]])
        return [rows for before, after in ends if (rows := range(before + 1, after))]

    def add(self, span: Span, position: int, error: Exception) -> None:
        (at, row), batches = span.locate(position), self._factory.format
        label, values = batches.describe(batches.slice(span.partitions[at], row, row + 1))
        record = BadRow(
            step=self._factory.placement.name,
            partition=span.numbers[at],
            row=row,
            index=as_plain_data(label),
            input=as_plain_data(values),
            exception=as_plain_data(f"{type(error).__name__}: {error}"),
            traceback="".join(traceback.format_exception(error)),
        )
        self._unsaved.add(record.partition)
        self._leave_out(span, position, record, error)

    def _leave_out(self, span: Span, at: int, record: BadRow, error: Exception | None) -> None:
        self._rows[record.partition].append(record)
        batches = self._factory.format
        if (filled := batches.fill(batches.slice(span.rows, at, at + 1))) is None:
            span.left_out.append(at)
        else:
            span.results[at] = filled
        self._tell([self._note(record.partition, record, error)], error)

    def finish(self) -> None:
        if self._factory.placement.max_bad_rows and not self._factory.placement.is_sample:
            self._tell([self._note(number, None, None) for number in self._sizes], None)
        if log := self._factory.log:
            for number in self._unsaved:
                log.save(number, sorted(self._rows[number], key=lambda record: record.row))

    def _note(self, number: int, record: BadRow | None, error: Exception | None) -> Note:
        log = self._factory.log
        return Note(
            partition=number,
            rows=self._sizes[number],
            new=[record.to_json()] if record else [],
            count=len(self._rows[number]),
            is_slow=isinstance(error, IS_COSTLY),
            has_good_rows=self.has_good_rows,
            is_finished=record is None,
            expected=self._factory.partitions,
            earlier_bad_rows=log.earlier_bad_rows if log else 0,
            earlier_rows=log.earlier_rows if log else 0,
        )

    def _tell(self, notes: list[Note], error: Exception | None) -> None:
        if (tally := self._cache.tally) is None:
            verdict = self._cache.ask("rig_bad_rows", use=self._factory.placement.use, notes=notes)
        elif not (verdict := tally.add_all(notes)) and (warning := tally.take_warning()):
            warnings.warn(warning, RigWarning, stacklevel=1)
        if verdict:
            raise TooManyBadRowsError(verdict) from error
