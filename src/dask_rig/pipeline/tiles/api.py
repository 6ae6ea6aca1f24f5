"""`map_tiles`: its arguments, and which kind of array the data is."""

import sys
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from dask_rig.errors import OptionError
from dask_rig.pipeline.contract import check_fill_value
from dask_rig.pipeline.request import checked_request
from dask_rig.rows import is_xarray, library_of


def map_tiles(
    array: Any,
    step: Any,
    *,
    depth: int | Sequence[Any] | Mapping[Any, Any],
    boundary: str | float | Sequence[Any] | Mapping[Any, Any] = "none",
    batch_size: int | None = None,
    on: str | Mapping[str, float] | None = None,
    workers: int | None = None,
    concurrency: int | None = None,
    init_args: Sequence[Any] = (),
    init_kwargs: Mapping[str, Any] | None = None,
    meta: Any = None,
    max_bad_rows: float = 0,
    timeout: float | str | timedelta | None = None,
    fill_value: Any = None,
) -> Any:
    """Call `step` on each tile of `array`, and join the results as if it had seen the whole.

    A tile is a chunk, with `depth` elements of its neighbours around it. The step returns a result
    for all of that, and the overlap is cut off. The result may have other channels, and may be
    larger or smaller by a whole factor.

    Parameters
    ----------
    array
        A Dask array, or a chunked xarray object.
    step
        A function of one tile, or a class whose instances are. It may be async.
    depth
        How far the step looks to each side: a number for every axis, a tuple with one for each,
        or a dict by axis or dimension name. A pair stands for the depths before and after. An axis
        that a dict leaves out is not divided, so every tile has all of it.
    boundary
        What a tile has beyond the array's edge: "none" for nothing, "reflect", "nearest",
        "periodic", or a number. It can also be a tuple or a dict, as `depth` can.
    batch_size
        If given, the step gets a stack of up to this many tiles of one shape, along a new first
        axis. It is halved if GPU memory runs out.
    on, workers, concurrency, init_args, init_kwargs, timeout
        As for `map_batches`.
    meta
        What the step returns: a dtype if it keeps a tile's shape; an empty array with 0 for each
        tiled axis, as in `np.empty((5, 0, 0), "float32")`; or a lazy array like the whole result.
        Without it, this call runs the first tile on the cluster to find out.
    max_bad_rows, fill_value
        How many tiles the step may fail on, as a count or a fraction, and the value that takes the
        place of their results.

    Returns
    -------
    A lazy array or xarray object, with a chunk for each tile.
    """
    request = checked_request(
        step,
        batch_size=batch_size,
        span_partitions=True,
        on=on,
        workers=workers,
        concurrency=concurrency,
        init_args=init_args,
        init_kwargs=init_kwargs,
        max_bad_rows=max_bad_rows,
        timeout=timeout,
        fill_value=fill_value,
    )
    check_fill_value(fill_value, request.max_bad_rows, keeps_rows=True)
    if is_xarray(array):
        from dask_rig.pipeline.tiles import xarrays

        return xarrays.map_over(array, request, depth, boundary, meta)
    if (library := sys.modules.get("dask.array")) and isinstance(array, library.Array):
        from dask_rig.pipeline.tiles import arrays

        return arrays.map_over(array, request, depth, boundary, meta)
    raise OptionError(
        f"map_tiles takes a Dask array or a chunked xarray object, not a {library_of(array)}."
        f"{type(array).__name__}; make one with dask.array.from_array or dask.array.from_zarr"
    )
