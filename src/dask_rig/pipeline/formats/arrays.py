"""An array: a batch is a block of whole rows."""

import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.array import Array
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_rig._upstream.graphs import Task, TaskRef, meta_of
from dask_rig.errors import OptionError, RigError
from dask_rig.pipeline.contract import BatchFormat, unlike_meta
from dask_rig.pipeline.copying import as_numpy, host_copy, is_on_device, numpy_copy
from dask_rig.pipeline.formats import foreign
from dask_rig.pipeline.formats.casting import cast_exactly
from dask_rig.pipeline.layer import StepLayer
from dask_rig.pipeline.request import StepRequest
from dask_rig.pipeline.sampling import samples_of
from dask_rig.rows import concat_rows, count_rows, library_of, slice_rows

EXAMPLE = "np.empty((0, 10), 'float32') for rows of 10 numbers"

Chunks = tuple[tuple[int, ...], ...]


def map_over(data: Array, request: StepRequest, meta: Any) -> Array:
    if not data.ndim:
        raise OptionError("an array with no dimensions has no rows; give it one with data[None]")
    rows = data.rechunk(dict.fromkeys(range(1, data.ndim), -1))
    inputs = [TaskRef(key) for key in flatten(rows.__dask_keys__())]
    if meta is None:
        is_device = is_on_device(meta_of(data))
        meta = samples_of(request, ArraySampler(), [rows], inputs, is_device, EXAMPLE)[0]
    output = ArrayFormat.from_meta(meta, data.shape[1:], not math.isnan(data.shape[0]))
    output.set_fill_value(request.fill_value)
    layer = StepLayer(request, output, is_on_device(meta_of(data)) or output.is_on_device)
    name, graph = layer.over([rows], inputs)
    chunks = (data.chunks[0], *_tiled_like(output.row_shape, data.chunks[1:]))
    return output.array_from(graph, name, chunks)


def _tiled_like(shape: tuple[int, ...], given: Chunks) -> Chunks:
    """An axis that the step kept or scaled up is chunked as before: `trim_internal` needs that."""
    unused, chunks = dict(enumerate(given)), []
    for axis, size in enumerate(shape):
        same = [at for at in (axis, *unused) if at in unused and sum(unused[at]) == size]
        before = sum(unused.get(axis, ())) if len(shape) == len(given) else 0
        if same:
            chunks.append(unused.pop(same[0]))
        elif before > 0 and size % before == 0:
            chunks.append(tuple(each * size // before for each in unused.pop(axis)))
        else:
            chunks.append((size,))
    return tuple(chunks)


def _from_arrow(kind: Any) -> Any:
    """Lists of a fixed size give the shape of a row."""
    shape = []
    while hasattr(kind, "list_size"):
        shape.append(kind.list_size)
        kind = kind.value_type
    return np.empty((0, *shape), kind.to_pandas_dtype()) if shape else kind.to_pandas_dtype()


def _is_sparse(value: object) -> bool:
    return library_of(value) in ("scipy", "sparse") and hasattr(value, "nnz")


def tensor_in(result: Any, row_shape: tuple[int, ...] | None = None) -> Any:
    """Of a Hugging Face output, the only one, or the only one whose rows are like `meta`'s."""
    if not foreign.is_model_output(result):
        return result
    fields = foreign.fields_of(result)
    alike = [each for each in fields.values() if tuple(each.shape[1:]) == row_shape]
    if len(found := alike or list(fields.values())) != 1:
        raise RigError(f"the step returned the tensors {list(fields)}; return one of them")
    return found[0]


def empty_like(result: Any) -> Any:
    """A `meta` for this result, or None if it has no rows."""
    block = tensor_in(result)
    if not _is_sparse(block):
        is_list = isinstance(block, list | tuple)
        block = _stacked(numpy_copy(list(block))) if is_list else np.asanyarray(as_numpy(block))
    if not block.ndim:
        raise RigError(
            f"the step returned a {type(result).__name__}; return an array with a row for each"
        )
    if not block.shape[0]:
        return None
    # The next batch may have longer strings.
    return slice_rows(block, 0, 0).astype(object if block.dtype.kind in "SU" else block.dtype)


def _stacked(items: list[Any], dtype: Any = None) -> Any:
    try:
        return np.array(items, dtype)
    except ValueError:  # Its rows have unlike shapes.
        return np.fromiter(items, object, len(items))


class ArrayBatches(BatchFormat):
    def describe(self, row: Any) -> tuple[Any, Any]:
        return None, row if _is_sparse(row) else as_numpy(row)[0]

    def assemble(self, parts: list[Any], rows: Any) -> Any:
        blocks = list(map(tensor_in, parts))
        if all(getattr(each, "shape", ()) for each in blocks) and blocks:
            return concat_rows(blocks)
        return [row for each in blocks for row in (each if np.ndim(as_numpy(each)) else [each])]


class ArraySampler(ArrayBatches):
    is_sample = True

    def conform(self, result: Any, rows: Any) -> Any:
        return empty_like(result)


@dataclass
class ArrayFormat(ArrayBatches):
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_on_device: bool = False
    #: Whether Dask has been told how many rows each block has.
    keeps_count: bool = True
    #: A sparse `meta`, which blocks with no rows are made like.
    sparse: Any = None
    fill_value: Any = None

    @classmethod
    def from_meta(cls, meta: Any, like: tuple[int, ...], keeps_count: bool = True) -> "ArrayFormat":
        """A dtype alone, or a length of 0, stands for the shape of the input's rows, `like`."""
        if library_of(meta) == "pyarrow" and hasattr(meta, "to_pandas_dtype"):
            meta = _from_arrow(meta)
        if isinstance(meta, np.generic | type) or not hasattr(meta, "shape") or not meta.shape:
            try:
                dtype = np.dtype(meta)
            except (TypeError, ValueError):
                raise OptionError(f"bad meta {meta!r:.80}; give a dtype, or {EXAMPLE}") from None
            # `str` names no width, and only objects can have any.
            return cls(like, dtype if dtype.itemsize else np.dtype(object), False, keeps_count)
        shape = tuple(meta.shape[1:])
        if len(shape) == len(like):
            shape = tuple(own or theirs for own, theirs in zip(shape, like, strict=True))
        if 0 in shape and 0 not in like:
            raise OptionError(f"meta's shape {meta.shape} gives no size to a row; give {EXAMPLE}")
        sample = meta_of(meta) if isinstance(meta, Array) else meta
        dtype = sample.dtype if is_on_device(sample) else as_numpy(sample).dtype
        sparse = type(sample) if _is_sparse(sample) else None
        return cls(shape, dtype, is_on_device(sample), keeps_count, sparse)

    @property
    def keeps_rows(self) -> bool:
        return self.keeps_count

    def set_fill_value(self, value: Any) -> None:
        if value is not None and (
            np.ndim(value) or cast_exactly(np.array([value]), self.dtype) is None
        ):
            raise OptionError(
                f"fill_value={value!r:.80} does not fit the result's {self.dtype}; "
                "give one value that does"
            )
        self.fill_value = value

    def fill(self, row: Any) -> Any:
        return self._like_meta(
            self._library.full((1, *self.row_shape), self.fill_value, self.dtype)
        )

    @property
    def _library(self) -> Any:
        if not self.is_on_device:
            return np
        import cupy

        return cupy

    def empty(self) -> Any:
        return self._like_meta(self._library.empty((0, *self.row_shape), self.dtype))

    def _like_meta(self, block: Any) -> Any:
        return (
            block if self.sparse is None else getattr(self.sparse, "from_numpy", self.sparse)(block)
        )

    def array_from(self, graph: Any, source: str, chunks: Chunks, variable: Any = None) -> Array:
        """Of the step's results, or of one variable in each."""
        name = f"rows-{tokenize(source, chunks, variable)}"
        edges = [list(itertools.pairwise([0, *itertools.accumulate(each)])) for each in chunks[1:]]
        tasks = {}
        for number, *tile in itertools.product(*(range(len(each)) for each in chunks)):
            key: Any = (name, number, *tile)
            block: Any = TaskRef((source, number))
            if variable is not None:
                block = Task(None, operator.getitem, block, variable)
            where = (slice(None), *(slice(*own[at]) for own, at in zip(edges, tile, strict=True)))
            tasks[key] = Task(key, _tile_of, block, where)
        graph = HighLevelGraph(
            {**graph.layers, name: MaterializedLayer(tasks)},
            {**graph.dependencies, name: {source}},
        )
        return Array(graph, name, chunks, meta=self.empty())

    def conform(self, result: Any, rows: Any) -> Any:
        if result is None:
            raise RigError("the step returned None; return an array with a row for each given")
        block, count = self.as_block(tensor_in(result, self.row_shape)), count_rows(rows)
        if not block.ndim or (self.keeps_count and block.shape[0] != count):
            raise RigError(
                f"the step returned shape {block.shape} for {count} rows; an array keeps its "
                "rows, so return one for each, or use a bag or a dataframe"
            )
        cast = self.cast(block) if block.shape[1:] == self.row_shape else None
        if cast is None:
            # The next batch may have longer strings.
            dtype = "object" if block.dtype.kind in "SU" else block.dtype
            written = dtype if block.dtype.names else repr(str(dtype))
            raise unlike_meta(
                f"{block.dtype} rows of shape {block.shape[1:]}",
                f"{self.dtype} rows of shape {self.row_shape}",
                f"give meta=np.empty({(0, *block.shape[1:])}, {written})",
            )
        return cast

    def as_block(self, result: Any) -> Any:
        if _is_sparse(result):
            return result.tocsr() if library_of(result) == "scipy" else result
        if self.is_on_device:
            return self._library.asanyarray(result)
        if not isinstance(result, list | tuple):
            return np.asanyarray(as_numpy(result))
        if self.dtype.kind == "O" and not self.row_shape:
            return np.fromiter(result, object, len(result))
        return _stacked(numpy_copy(list(result)), object if self.dtype.kind == "O" else None)

    def cast(self, block: Any) -> Any:
        if _is_sparse(block):
            fits = cast_exactly(block.data, self.dtype) is not None
            return block.astype(self.dtype, copy=True) if fits else None
        if block.dtype.hasobject:
            block = host_copy(block) if self.dtype.hasobject else numpy_copy(block)
        return cast_exactly(block, self.dtype)

    def concat(self, results: list[Any], rows: Any) -> Any:
        return concat_rows(results) if results else self.empty()


def _tile_of(block: Any, where: tuple[slice, ...]) -> Any:
    is_whole = all(each.stop == size for each, size in zip(where[1:], block.shape[1:], strict=True))
    return block if is_whole and not any(each.start for each in where) else block[where]
