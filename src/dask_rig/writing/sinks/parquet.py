"""A dataframe as Parquet, with one schema for all of its files."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from dask.dataframe.dispatch import meta_nonempty
from dask.dataframe.utils import has_known_categories

from dask_rig._upstream.graphs import meta_of
from dask_rig.errors import OptionError, WriteError
from dask_rig.pipeline.formats.columns import arrow_type_for, cast_column, is_nested
from dask_rig.pipeline.formats.results import as_pandas
from dask_rig.writing.sinks.base import FileSink

_UNNAMED_INDEX = "__index_level_0__"


class ParquetSink(FileSink):
    format = suffix = "parquet"

    def __init__(
        self,
        frame: Any,
        schema: Any = None,
        write_index: bool | None = None,
        compression: str = "snappy",
    ) -> None:
        empty = _as_frame(meta_of(frame))
        if not all(isinstance(name, str) for name in empty) or not empty.columns.is_unique:
            raise OptionError(
                f"Parquet needs a different text name for each column, and these are "
                f"{list(empty)}; rename them"
            )
        index = empty.index
        if write_index is None:
            # An unnamed integer index is row numbers, which start again in every input file.
            write_index = any(index.names) or index.dtype.kind not in "iu"
        self._write_index, self._compression = write_index, compression
        self._schema = _schema_of(empty, write_index, schema or {})
        try:
            self.encode([empty])
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise OptionError(f"Parquet cannot be written ({error}); change that") from error
        fields = ", ".join(f"{field.name}: {field.type}" for field in self._schema)
        super().__init__(f"Parquet of {fields}", [])

    def encode(self, partitions: Iterable[Any]) -> tuple[bytes, int]:
        tables = [self._as_table(frame) for frame in map(_as_frame, partitions) if len(frame)]
        table = pa.concat_tables(tables) if tables else self._schema.empty_table()
        pq.write_table(table, file := pa.BufferOutputStream(), compression=self._compression)
        return file.getvalue().to_pybytes(), len(table)

    def _as_table(self, frame: Any) -> Any:
        columns = list(frame.items())
        if self._write_index:
            levels = map(frame.index.get_level_values, range(frame.index.nlevels))
            names = self._schema.names[len(self._schema) - frame.index.nlevels :]
            columns += zip(names, map(pd.Series, levels), strict=True)
        by_name = dict(columns)
        if (len(columns), set(by_name)) != (len(self._schema), set(self._schema.names)):
            raise WriteError(
                f"a partition has the columns {list(by_name)}, where the collection's meta has "
                f"{self._schema.names}; correct the meta of the operation that made it"
            )
        arrays = [_as_array(by_name[field.name], field) for field in self._schema]
        return pa.Table.from_arrays(arrays, schema=self._schema)


def _as_frame(table: Any) -> Any:
    table = as_pandas(table)
    return (
        table if table.ndim == 2 else table.to_frame("value" if table.name is None else table.name)
    )


def _schema_of(empty: Any, write_index: bool, given: Any) -> Any:
    """As in Dask, a column of objects is text unless `given` says otherwise."""
    types = (
        dict(zip(given.names, given.types, strict=True)) if isinstance(given, pa.Schema) else given
    )
    if not isinstance(types, Mapping) or not all(
        isinstance(t, pa.DataType) for t in types.values()
    ):
        raise OptionError(f"bad schema {given!r:.80}; give PyArrow types, as in {{'a': pa.int8()}}")
    sample = meta_nonempty(empty.iloc[:, :0])
    assumed = {}
    for name, column in empty.items():
        is_unknown = column.dtype == "category" and not has_known_categories(column)
        if name in types or column.dtype == object or is_nested(column.dtype) or is_unknown:
            # pandas cannot read a file whose metadata names a nested dtype.
            sample[name] = None
            text = pa.dictionary(pa.int32(), pa.string()) if is_unknown else pa.string()
            assumed[name] = getattr(column.dtype, "pyarrow_dtype", text)
        else:
            sample[name] = meta_nonempty(column).array
    if sample.index.dtype == object and sample.index.nlevels == 1:
        assumed[sample.index.name or _UNNAMED_INDEX] = pa.string()
    schema = pa.Schema.from_pandas(sample, preserve_index=write_index)
    if unknown := types.keys() - set(schema.names):
        raise OptionError(f"schema names {sorted(unknown)}; give some of {schema.names}")
    fields = [field.with_type({**assumed, **types}.get(field.name, field.type)) for field in schema]
    return pa.schema(fields, schema.metadata)


def _as_array(column: Any, field: Any) -> Any:
    """Under the same rule as a step's result: no value is cut or wrapped."""
    wanted = field.type
    if column.dtype != object and (array := pa.array(column)).type == wanted:
        return array
    plain = wanted.value_type if pa.types.is_dictionary(wanted) else wanted
    values = column.astype(object) if column.dtype == "category" else column
    cast = cast_column(values, pd.Series([], dtype=pd.ArrowDtype(plain)), keep_arrow=True)
    if cast is None:
        found = arrow_type_for(values)
        fix = f"give schema={{{field.name!r}: {found}}}" if found else "convert it first"
        raise WriteError(f"the column {field.name!r} does not fit its Parquet type {plain}; {fix}")
    array = pa.array(cast)
    return array if plain is wanted else array.dictionary_encode().cast(wanted)
