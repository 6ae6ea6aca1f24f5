"""Finding out what a step returns, by running its first batch on the cluster."""

import uuid
from typing import Any

from dask.base import get_scheduler

from dask_rig._upstream import graphs
from dask_rig._upstream.collection_graphs import task_graph
from dask_rig.errors import OptionError
from dask_rig.pipeline.contract import BatchFormat
from dask_rig.pipeline.layer import StepLayer
from dask_rig.pipeline.request import StepRequest

_MOST_AT_ONCE = 32


def samples_of(
    request: StepRequest,
    sampler: BatchFormat,
    collections: list[Any],
    inputs: list[Any] | None,
    has_device_data: bool,
    example: str,
) -> list[Any]:
    """What `sampler` makes of the first results that have rows. There is at least one.

    `inputs` has the step's input for each partition. By default those are the one collection's.
    The scheduler keeps the step loaded afterwards, for the computation that follows.
    """
    fix = f"give meta, as in meta={example}, or meta=data if the result is like the input"
    get = get_scheduler()
    if get is None:
        raise OptionError(
            f"without meta, the first batch of {request.name} runs on the cluster to show what it "
            f"returns, and there is no cluster yet; start a Client first, or {fix}"
        )
    if getattr(getattr(get, "__self__", None), "asynchronous", False):
        raise OptionError(f"an asynchronous client cannot wait here for a first batch; {fix}")
    tasks, keys, annotations = task_graph(collections)
    layer, name = StepLayer(request, sampler, has_device_data), f"{request.name}-{uuid.uuid4().hex}"
    count = len(keys if inputs is None else inputs)
    samples: list[Any] = []
    numbers = range(1)
    while numbers and not sampler.has_enough(samples):
        own = layer.shared_tasks(name, count)
        for number in numbers:
            partition = graphs.TaskRef(keys[number]) if inputs is None else inputs[number]
            own.update(layer.partition_tasks(name, number, partition))
        own = graphs.as_tasks(own)
        own.update(graphs.needed(tasks, [key for t in own.values() for key in t.dependencies]))
        found = get(graphs.annotated(own, annotations), [(name, number) for number in numbers])
        samples += [sample for each in found for sample in each]
        numbers = range(count)[numbers.stop :][: min(2 * len(numbers), _MOST_AT_ONCE)]
    if not samples and request.max_bad_rows:
        raise OptionError(
            f"{request.name} gave no rows, or failed on them all, so nothing shows what it "
            f"returns; leave max_bad_rows out to see its error, or {fix}"
        )
    if not samples:
        raise OptionError(f"{request.name} gave no rows, so nothing shows what it returns; {fix}")
    return samples
