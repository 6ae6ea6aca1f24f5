"""A step's task: one partition, batch by batch."""

import contextlib
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from distributed import Reschedule, get_worker

from dask_rig._upstream import scheduling as upstream
from dask_rig.errors import DeviceMemoryError, RigWarning
from dask_rig.pipeline.contract import Step
from dask_rig.pipeline.factory import StepFactory
from dask_rig.pipeline.instances import StepInstances, cache_for, give_back_memory
from dask_rig.pipeline.placement import REPORT, Report, StepPlacement, halving_warning


def run_partition(
    placement: StepPlacement, factory: StepFactory, number: int, partition: Any
) -> Any:
    try:
        worker = get_worker()
    except ValueError:
        worker = None
    cache, name = cache_for(worker, factory), placement.name
    with cache.using(placement, factory) as own:
        try:
            with _naming(f"while making the step {name}, for partition {number}"):
                step = cache.take(own, factory)
            try:
                result, report = _run(
                    step, own, partition, f"in the step {name}, partition {number}"
                )
            finally:
                cache.give_back(own, step)
        except Exception as error:
            others = cache.loaded_beside(own)
            if not (others and _release_if_out_of_memory(error)):
                raise
            give_back_memory()
            if not cache.report_conflict([placement, *others]):
                raise _too_few_gpus(placement, others) from error
            own.batch_size, report = factory.batch_size, None
    if report is None:
        raise Reschedule  # Not in the handler, where it would count as running out of memory.
    if worker is not None:
        upstream.send_with_result(worker, REPORT, tuple(report))
    elif report.halved:
        warnings.warn(halving_warning(name, *report.halved), RigWarning, stacklevel=1)
    return result


def _too_few_gpus(placement: StepPlacement, others: list[StepPlacement]) -> DeviceMemoryError:
    names = " and ".join(each.name for each in (*others, placement))
    return DeviceMemoryError(
        f"the steps {names} do not fit together on one GPU, and the cluster has too few GPU "
        "workers to keep them apart; add GPU workers, or finish one step before the next starts, "
        "by writing its result or with wait(result.persist())"
    )


def _run(step: Step, own: StepInstances, partition: Any, where: str) -> tuple[Any, Report | None]:
    began, rows = time.perf_counter(), own.format.count(partition)
    results, start, too_many = [], 0, 0
    while start < rows:
        stop = min(rows, start + (own.batch_size or rows))
        with _naming(f"{where}, rows {start} to {stop - 1}"):
            try:
                results.append(own.format.apply(step, partition, start, stop))
                start = stop
                continue
            except Exception as error:
                if stop - start == 1 or not _release_if_out_of_memory(error):
                    raise
        too_many = too_many or stop - start
        own.batch_size = (stop - start + 1) // 2
        give_back_memory()
    halved = (too_many, own.batch_size or rows) if too_many else None
    return own.format.concat(results, partition), Report(rows, time.perf_counter() - began, halved)


def _release_if_out_of_memory(error: Exception) -> bool:
    """The failed call's local variables would keep its arrays on the GPU."""
    from dask_rig.store.out_of_memory import chain_of, is_out_of_memory

    if not (isinstance(error, DeviceMemoryError) or is_out_of_memory(error)):
        return False
    for link in chain_of(error):
        traceback.clear_frames(link.__traceback__)
    return True


@contextlib.contextmanager
def _naming(where: str) -> Iterator[None]:
    """The error keeps its type and traceback. A note is left out of `str`, so is second best."""
    try:
        yield
    except Exception as error:
        if error.args == (str(error),):
            error.args = (f"{error} ({where})",)
        if where not in str(error):
            error.add_note(where)
        raise
