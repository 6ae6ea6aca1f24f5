"""A P2P shuffle of pandas frames that sorts each row once. Dask's sorts it three times.

The sender orders its rows by output partition, so the receiver only slices them, and an output is
its slices in the order of their inputs. The rows come out in Dask's order, and the messages are
Dask's, so other workers can take part.
"""

import itertools
import mmap
from pathlib import Path
from typing import Any

import distributed.shuffle._shuffle
import numpy
import pandas
import pyarrow
from dask.dataframe.dispatch import from_pyarrow_table_dispatch
from dask.typing import Key
from distributed.shuffle._arrow import concat_tables, deserialize_table
from distributed.shuffle._exceptions import DataUnavailable
from distributed.shuffle._pickle import unpickle_bytestream
from distributed.shuffle._shuffle import DataFrameShuffleRun
from pandas.core.dtypes.cast import find_common_type

from dask_rig._upstream import patches


class Shard:
    """The rows of one input for one output. It becomes bytes only if it goes to disk."""

    __slots__ = "size", "source", "table"

    def __init__(self, source: int, table: pyarrow.Table, size: int) -> None:
        self.source, self.table, self.size = source, table, size

    def __sizeof__(self) -> int:
        return self.size

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_shard, (self.source, _serialize(self.table))


def _load_shard(source: int, stream: Any) -> Shard:
    return Shard(source, deserialize_table(stream), len(stream))


def _serialize(table: pyarrow.Table) -> Any:
    """Into an array of the exact size, which unlike bytes is then sent and loaded with no copy."""

    def write_to(sink: Any) -> Any:
        with pyarrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return sink

    stream = numpy.empty(write_to(pyarrow.MockOutputStream()).size(), numpy.uint8)
    write_to(pyarrow.FixedSizeBufferWriter(pyarrow.py_buffer(stream)))
    return stream


class PandasShuffleRun(DataFrameShuffleRun):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._outputs = {address: sorted(own) for address, own in self.partitions_of.items()}
        in_order = list(itertools.chain(*self._outputs.values()))
        # Each output's place in that order. Those that nobody wants come last.
        kind = numpy.min_scalar_type(unwanted := len(in_order))
        self._places = numpy.full(max(in_order, default=0) + 2, unwanted, kind)
        self._places[in_order] = numpy.arange(unwanted)

    def _shard_partition(self, data: Any, partition_id: int, **_: Any) -> dict[str, Any]:
        outputs = data[self.column].to_numpy()
        if outputs.dtype.kind not in "iu" or not len(data) or outputs.min() < 0:
            return super()._shard_partition(data, partition_id)
        places = self._places.take(outputs.astype(numpy.intp), mode="clip")
        order = places.argsort(kind="stable")
        firsts = numpy.cumsum([0, *map(len, self._outputs.values())], dtype=places.dtype)
        bounds = itertools.pairwise(places.searchsorted(firsts, sorter=order))
        table = pyarrow.Table.from_pandas(data, preserve_index=True)
        return {
            address: (partition_id, _serialize(table.take(order[start:end])))
            for address, (start, end) in zip(self._outputs, bounds, strict=True)
            if start < end
        }

    def _repartition_buffers(self, data: list[tuple[int, Any]]) -> dict[Any, Any]:
        shards: dict[tuple[int], list[Shard]] = {}
        for source, stream in data:
            table = deserialize_table(stream)
            outputs = table[self.column].to_numpy()
            if (outputs[1:] < outputs[:-1]).any():  # It is from one of Dask's own workers.
                table, outputs = table.sort_by(self.column), numpy.sort(outputs)
            if self.drop_column:
                table = table.drop_columns(self.column)
            starts = numpy.flatnonzero(outputs[1:] != outputs[:-1]) + 1
            for start, end in itertools.pairwise([0, *starts.tolist(), len(outputs)]):
                size = len(stream) * (end - start) // len(outputs)
                shard = Shard(source, table.slice(start, end - start), size)
                shards.setdefault((outputs[start],), []).append(shard)
        return shards

    def _get_output_partition(self, partition_id: int, key: Key, **_: Any) -> Any:
        meta = self.meta.drop(columns=self.column) if self.drop_column else self.meta
        try:
            shards = list(itertools.chain(*self._read_from_disk((partition_id,))))
        except DataUnavailable:
            return meta.copy()
        shards.sort(key=lambda shard: shard.source)
        table = concat_tables(shard.table for shard in shards)
        types = map(meta.dtypes.to_dict().get, table.column_names)
        table = pyarrow.table(list(map(_detached, table.columns, types)), schema=table.schema)
        return _with_types_of(meta, from_pyarrow_table_dispatch(meta, table, self_destruct=True))

    def deserialize(self, buffer: Any) -> Any:
        return buffer

    def read(self, path: Path) -> tuple[Any, int]:
        with path.open("rb") as file:
            mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return list(unpickle_bytestream(mapped)), mapped.nbytes


def _detached(column: pyarrow.ChunkedArray, dtype: object) -> Any:
    """pandas may keep Arrow's buffers, and so whole messages, unless it joins them in NumPy."""
    is_joined = isinstance(dtype, numpy.dtype) and dtype.kind != "O" and column.num_chunks > 1
    return column if is_joined else pyarrow.concat_arrays(column.chunks)


def _with_types_of(meta: pandas.DataFrame, frame: pandas.DataFrame) -> pandas.DataFrame:
    """As Dask does, it undoes what the trip through Arrow has changed."""
    changes = {}
    for name, wanted in meta.dtypes.items():
        found = frame[name].dtype
        kinds = type(wanted), type(found)
        if wanted == found or kinds == (pandas.CategoricalDtype,) * 2:
            continue
        are_text = all(issubclass(kind, pandas.StringDtype) for kind in kinds)
        changes[name] = wanted if are_text else find_common_type([found, wanted])
    return frame.astype(changes) if changes else frame


def sort_rows_once() -> None:
    def make_run(**arguments: Any) -> Any:
        # A subclass, or cuDF, has its own conversions to Arrow.
        is_plain = type(arguments["meta"]) is pandas.DataFrame
        return (PandasShuffleRun if is_plain else DataFrameShuffleRun)(**arguments)

    module = distributed.shuffle._shuffle
    patches.apply(patches.SHUFFLE_ONE_SORT, module, DataFrameShuffleRun=lambda _: make_run)
