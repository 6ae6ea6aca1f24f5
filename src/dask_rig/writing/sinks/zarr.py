"""An array or an xarray object as Zarr. A partition is one block, and is one chunk of the store.

Zarr stores no chunk that has only the fill value, so here the marker is the commit, and goes last.
"""

import bisect
import collections
import contextlib
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np

from dask_rig.errors import OptionError, WriteError, missing_extra
from dask_rig.pipeline.copying import as_numpy
from dask_rig.pipeline.files import Folder
from dask_rig.pipeline.formats.casting import cast_exactly
from dask_rig.writing.sinks.base import MARKERS, Sink

try:
    import zarr
except ImportError as error:
    raise missing_extra("writing an array", "zarr", "zarr") from error

# xarray's own name for an unnamed DataArray, which `open_dataarray` knows.
_UNNAMED = "__xarray_dataarray_variable__"


def _regular(array: da.Array) -> da.Array:
    """Zarr's chunks are all of one size, and no two tasks may share one."""
    if math.isnan(array.size):
        raise OptionError("the array's size is not known; call compute_chunk_sizes() on it first")
    if not array.size:
        raise OptionError(f"the array is empty, of shape {array.shape}; there is nothing to write")
    regular: da.Array = array.rechunk(tuple(map(max, array.chunks)))
    return regular


def _store_of(folder: Folder) -> Any:
    if folder.is_local:
        return zarr.storage.LocalStore(folder.root)
    return zarr.storage.FsspecStore.from_mapper(folder.fs.get_mapper(folder.root))


class _ZarrSink(Sink):
    format, is_positional = "zarr", True

    def __init__(self, arrays: dict[Any, da.Array], entries: list[str]) -> None:
        listed = (
            f"{name} {each.dtype} {each.shape} in {each.chunksize}" for name, each in arrays.items()
        )
        super().__init__(f"Zarr of {', '.join(listed)}", ["zarr.json", *entries])
        self._layouts = [(name, each.numblocks, each.chunksize) for name, each in arrays.items()]
        #: It stays in the client.
        self.arrays = list(arrays.values())
        # Arrays with as many blocks take turns. They may come from one task, such as a step's,
        # whose result would otherwise be held until the last array is written.
        by_count = collections.defaultdict(list)
        for at, each in enumerate(self.arrays):
            by_count[each.npartitions].append(at)
        self._groups = list(by_count.values())
        self._starts = [0, *itertools.accumulate(n * len(own) for n, own in by_count.items())]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "arrays": [], "_dataset": None}

    def _locate(self, number: int) -> tuple[int, int]:
        """Which array this partition belongs to, and which of its blocks it is."""
        group = bisect.bisect_right(self._starts, number) - 1
        block, turn = divmod(number - self._starts[group], len(self._groups[group]))
        return self._groups[group][turn], block

    def in_order(self, keys: Sequence[Any]) -> Sequence[Any]:
        firsts = [0, *itertools.accumulate(each.npartitions for each in self.arrays)]
        return [keys[firsts[at] + block] for at, block in map(self._locate, range(len(keys)))]

    def write(self, folder: Folder, part: range, partitions: Iterable[Any]) -> int:
        blocks = zip(part, partitions, strict=True)
        rows = sum(self._write_block(folder, number, block) for number, block in blocks)
        folder.write(f"{MARKERS}/{part.start}-{part.stop}-0-{rows}", b"")
        return rows

    def _write_block(self, folder: Folder, number: int, partition: Any) -> int:
        at, own = self._locate(number)
        name, blocks, sizes = self._layouts[at]
        position = [int(each) for each in np.unravel_index(own, blocks)]
        block = as_numpy(partition)
        block = block.toarray() if hasattr(block, "toarray") else np.asanyarray(block)
        starts = [int(each * size) for each, size in zip(position, sizes, strict=True)]
        folder.check_permit()
        self._store_block(folder, name, starts, block)
        # Each row is counted once: in the first block across, of the first array.
        return 0 if at or any(position[1:]) else len(np.atleast_1d(block))

    def _store_block(self, folder: Folder, name: Any, starts: list[int], block: Any) -> None:
        array = zarr.open_array(_store_of(folder), path=name, mode="r+")
        wanted = (
            min(c, n - at) for c, n, at in zip(array.chunks, array.shape, starts, strict=True)
        )
        if block.shape != (shape := tuple(wanted)):
            raise WriteError(
                f"a block has shape {block.shape}, where the array's chunks say {shape}; correct "
                "the chunks of the operation that made it"
            )
        region = tuple(slice(at, at + size) for at, size in zip(starts, shape, strict=True))
        self._assign(folder, array, name, region, block)

    def _assign(self, folder: Folder, array: Any, name: Any, region: Any, block: Any) -> None:
        raise NotImplementedError


class ArraySink(_ZarrSink):
    def __init__(self, array: da.Array) -> None:
        super().__init__({"": _regular(array)}, ["c"])

    def create(self, folder: Folder) -> None:
        array: Any = self.arrays[0]
        dtype = str if array.dtype.kind == "O" else array.dtype
        zarr.create_array(
            _store_of(folder), shape=array.shape, chunks=array.chunksize, dtype=dtype, zarr_format=3
        )

    def _assign(self, folder: Folder, array: Any, name: Any, region: Any, block: Any) -> None:
        if np.ma.is_masked(block):
            raise WriteError("Zarr has no masks; fill them first, with dask.array.ma.filled")
        is_text = block.dtype.kind == "O" and all(isinstance(each, str) for each in block.flat)
        if (
            cast := block
            if is_text and array.dtype.kind == "T"
            else cast_exactly(block, array.dtype)
        ) is None:
            raise _unlike_dtype(block, array.dtype)
        array[region] = cast


class XarraySink(_ZarrSink):
    def __init__(self, labelled: Any) -> None:
        dataset = labelled
        if not hasattr(labelled, "data_vars"):
            dataset = labelled.to_dataset(name=_UNNAMED if labelled.name is None else labelled.name)
        self._dataset = dataset = dataset.copy()
        lazy = {n: v for n, v in dataset.variables.items() if isinstance(v.data, da.Array)}
        lazy = dict(sorted(lazy.items(), key=lambda item: item[0] not in dataset.data_vars))
        for name, variable in lazy.items():
            if variable.dtype.kind == "O":
                raise OptionError(f"the variable {name!r} holds objects; convert it with astype")
            variable.data = _regular(variable.data)
        for variable in dataset.variables.values():
            for stale in "chunks", "preferred_chunks", "shards", "compressor", "filters":
                variable.encoding.pop(stale, None)  # Of the file that it was read from.
        self._variables = {name: (each.dims, each.dtype) for name, each in lazy.items()}
        super().__init__(
            {n: each.data for n, each in lazy.items()}, list(map(str, dataset.variables))
        )
        #: What is written with the metadata, and so is no part of the graph.
        self.constants = {n: v.values for n, v in dataset.variables.items() if n not in lazy}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "constants": {}}

    def create(self, folder: Folder) -> None:
        with _quiet_about_the_records():
            self._dataset.to_zarr(_store_of(folder), mode="a", compute=False, zarr_format=3)

    def _assign(self, folder: Folder, array: Any, name: Any, region: Any, block: Any) -> None:
        """Through xarray, which encodes times and scales as it did in the metadata."""
        import xarray as xr

        dims, dtype = self._variables[name]
        if (cast := cast_exactly(block, dtype)) is None:
            raise _unlike_dtype(block, dtype)
        with _quiet_about_the_records():
            xr.Dataset({name: (dims, cast)}).to_zarr(
                _store_of(folder), mode="r+", region=dict(zip(dims, region, strict=True))
            )


def _unlike_dtype(block: Any, dtype: Any) -> WriteError:
    return WriteError(
        f"a block holds {block.dtype} values that do not fit the array's {dtype}; correct the "
        "dtype of the operation that made it"
    )


@contextlib.contextmanager
def _quiet_about_the_records() -> Iterator[None]:
    """Zarr warns of the folder that has our records, and that it consolidates metadata."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Object at _dask_rig|Consolidated metadata is currently")
        yield
