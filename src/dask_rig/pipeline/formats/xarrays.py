"""An xarray object: a batch is a slice of it along its first dimension."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import xarray as xr
from dask.core import flatten

from dask_rig._upstream.graphs import Task, TaskRef, meta_of
from dask_rig.errors import OptionError, RigError
from dask_rig.pipeline.contract import BatchFormat, unlike_meta
from dask_rig.pipeline.copying import as_numpy, is_on_device
from dask_rig.pipeline.formats import foreign
from dask_rig.pipeline.formats.arrays import ArrayFormat, ArraySampler, empty_like
from dask_rig.pipeline.layer import StepLayer
from dask_rig.pipeline.request import StepRequest
from dask_rig.pipeline.sampling import samples_of

# A DataArray is handled as a Dataset with this one variable.
_ONLY = "dask-rig-values"
_EXAMPLE = "xr.DataArray(np.empty((0, 10), 'float32'), dims=[{!r}, 'score'])"


def map_over(data: Any, request: StepRequest, meta: Any) -> Any:
    whole = _as_dataset(data)
    chunked = [each for each in whole.data_vars.values() if each.chunks]
    if not chunked:
        raise OptionError("the xarray object has no chunks; give it some with data.chunk(...)")
    dim = chunked[0].dims[0]
    rows, own_name = chunked[0].chunks[0], data.name if _ONLY in whole else None
    arrays, inputs, described = _inputs(whole, dim, rows)
    has_device_data = any(is_on_device(meta_of(array)) for array in arrays)
    if meta is None:
        sampler, example = XarraySampler(dim, own_name), _EXAMPLE.format(dim)
        meta = samples_of(request, sampler, arrays, inputs, has_device_data, example)[0]
    template = _template(meta, data, dim)
    outputs = _outputs(template, whole, dim)
    sizes = {dim: whole.sizes[dim]}
    for dims, output in outputs.values():
        output.set_fill_value(request.fill_value)
        sizes.update(zip(dims[1:], output.row_shape, strict=True))
    own = [name for name, each in template.coords.items() if dim not in each.dims]
    inherited = [
        name
        for name, each in whole.coords.items()
        if name not in own and each.sizes.items() <= sizes.items()
    ]
    coords = xr.Dataset(coords=_only(template, own)).assign_coords(_only(whole, inherited))
    labels = {name: index for name, index in coords.indexes.items() if name in sizes.keys() - {dim}}
    batches = XarrayFormat(dim, own_name, outputs, labels)
    source, graph = StepLayer(request, batches, has_device_data).over(arrays, inputs, described)

    result = xr.Dataset(attrs=template.attrs)
    tiles = {other: own for each in chunked for other, own in each.chunksizes.items()}
    for name, (dims, output) in outputs.items():
        others = [
            tiles[other] if sum(tiles.get(other, ())) == size > 0 else (size,)
            for other, size in zip(dims[1:], output.row_shape, strict=True)
        ]
        array = output.array_from(graph, source, (rows, *others), name)
        variable = xr.Variable(dims, array, template[name].attrs)
        result[name] = variable.transpose(*template[name].dims)
    result = result.assign_coords(coords.coords)
    if _ONLY not in result:
        return result
    return result[_ONLY].rename((meta if isinstance(meta, xr.DataArray) else data).name)


def _inputs(whole: Any, dim: Any, rows: tuple[int, ...]) -> tuple[list[Any], list[Any], Any]:
    """The Dask arrays in it, a task for each partition, and what else those tasks depend on."""
    lazy = {
        name: each.chunk(
            {**dict.fromkeys(each.dims, -1), **({dim: rows} if dim in each.dims else {})}
        )
        for name, each in whole.variables.items()
        if each.chunks is not None
    }
    arrays = [each.data for each in lazy.values()]
    rest = whole.drop_vars(lazy)
    layout = {name: (each.dims, each.attrs, name in whole.coords) for name, each in lazy.items()}
    keys = [list(flatten(array.__dask_keys__())) for array in arrays]
    inputs = []
    for number, ends in enumerate(itertools.pairwise([0, *itertools.accumulate(rows)])):
        part = rest.isel({dim: slice(*ends)}, missing_dims="ignore")
        blocks = [TaskRef(own[number if len(own) > 1 else 0]) for own in keys]
        inputs.append(Task(None, _assemble, part, layout, *blocks))
    return arrays, inputs, (rest, layout)


def _as_dataset(labelled: Any) -> Any:
    return labelled.to_dataset(name=_ONLY) if isinstance(labelled, xr.DataArray) else labelled


def _only(dataset: Any, names: list[Any]) -> Any:
    return dataset.coords.to_dataset().drop_vars(dataset.coords.keys() - names).coords


def _template(meta: Any, data: Any, dim: Any) -> Any:
    if isinstance(meta, xr.DataArray | xr.Dataset):
        return _as_dataset(meta)
    if isinstance(data, xr.DataArray):
        output = ArrayFormat.from_meta(meta, data.shape[1:])
        if len(output.row_shape) in (0, data.ndim - 1):
            dims = data.dims[: 1 + len(output.row_shape)]
            return _as_dataset(xr.DataArray(output.empty(), dims=dims))
    raise OptionError(
        f"meta does not name the result's dimensions; give a Dataset, or {_EXAMPLE.format(dim)}"
    )


def _outputs(template: Any, whole: Any, dim: Any) -> dict[Any, tuple[tuple[Any, ...], ArrayFormat]]:
    outputs = {}
    for name, each in template.data_vars.items():
        if dim not in each.dims:
            what = "meta" if name == _ONLY else f"meta's variable {name!r}"
            raise OptionError(
                f"{what} lacks {dim!r}, along which batches are cut; add it, or leave that out"
            )
        variable = each.variable.transpose(dim, ...)
        like = tuple(whole.sizes.get(other, 0) for other in variable.dims[1:])
        outputs[name] = variable.dims, ArrayFormat.from_meta(variable.data, like)
    return outputs


def _assemble(rest: Any, layout: Mapping[Any, Any], *blocks: Any) -> Any:
    variables = {
        name: xr.Variable(dims, block, attrs)
        for (name, (dims, attrs, _)), block in zip(layout.items(), blocks, strict=True)
    }
    return rest.assign(variables).set_coords([name for name in layout if layout[name][2]])


@dataclass
class _XarrayBatches(BatchFormat):
    dim: Any
    #: Of the input, if it is a DataArray.
    name: Any

    def count(self, partition: Any) -> int:
        return int(partition.sizes[self.dim])

    def slice(self, partition: Any, start: int, stop: int) -> Any:
        batch = partition.isel({self.dim: slice(start, stop)})
        return batch[_ONLY].rename(self.name) if _ONLY in batch else batch

    def copy(self, rows: Any) -> Any:
        return rows.copy(deep=True)

    def describe(self, row: Any) -> tuple[Any, Any]:
        label = row.indexes[self.dim][0] if self.dim in row.indexes else None
        variables = _as_dataset(row.isel({self.dim: 0})).data_vars
        values = {name: as_numpy(each.data) for name, each in variables.items()}
        return label, values.get(_ONLY, values)

    def join(self, partitions: list[Any]) -> Any:
        return _along(partitions, self.dim)

    def assemble(self, parts: list[Any], rows: Any) -> Any:
        if parts and all(isinstance(each, xr.DataArray | xr.Dataset) for each in parts):
            return _along(parts, self.dim)
        if parts and all(isinstance(each, Mapping) for each in parts):
            return {name: self.assemble([p[name] for p in parts], rows) for name in parts[0]}
        return ArraySampler().assemble(parts, rows)


def _along(parts: list[Any], dim: Any) -> Any:
    """What does not lie along it is the same in every part."""
    once: Any = {"coords": "minimal", "compat": "override", "join": "exact"}
    once.update({"data_vars": "minimal"} if isinstance(parts[0], xr.Dataset) else {})
    return parts[0] if len(parts) == 1 else xr.concat(parts, dim, **once)


class XarraySampler(_XarrayBatches):
    is_sample = True

    def conform(self, result: Any, rows: Any) -> Any:
        if foreign.is_model_output(result):
            result = foreign.fields_of(result)
        if isinstance(result, Mapping):
            variables = {name: self._empty(each, name, rows) for name, each in result.items()}
            return xr.Dataset(variables, attrs=getattr(result, "attrs", None))
        return self._empty(result, self.name or "value", rows)

    def _empty(self, part: Any, name: Any, rows: Any) -> Any:
        if isinstance(part, xr.DataArray):
            empty = part.isel({self.dim: slice(0)}, missing_dims="ignore").copy(deep=True)
            return empty.astype(object) if empty.dtype.kind in "SU" else empty
        if (empty := empty_like(part)) is None:
            raise RigError("the step returned no rows; return one for each that it is given")
        if isinstance(rows, xr.DataArray) and empty.shape[1:] == rows.shape[1:]:
            return xr.DataArray(empty, dims=rows.dims, name=self.name)
        others = (f"{name}_dim_{axis}" for axis in range(1, empty.ndim))
        return xr.DataArray(empty, dims=(self.dim, *others), name=self.name)


@dataclass
class XarrayFormat(_XarrayBatches):
    #: Each variable's dimensions, with `dim` first, and its rows.
    variables: dict[Any, tuple[tuple[Any, ...], ArrayFormat]]
    #: The result's index on each dimension but `dim`, where it has one.
    labels: dict[Any, Any]

    @property
    def keeps_rows(self) -> bool:
        return True

    def fill(self, row: Any) -> dict[Any, Any]:
        return {name: output.fill(row) for name, (_, output) in self.variables.items()}

    def conform(self, result: Any, rows: Any) -> dict[Any, Any]:
        if foreign.is_model_output(result) and _ONLY not in self.variables:
            result = foreign.fields_of(result, self.variables)
        is_many = isinstance(result, Mapping) and not foreign.is_model_output(result)
        parts = result if is_many else {_ONLY: result}
        if set(parts) != set(self.variables):
            raise unlike_meta(
                _listed(parts), _listed(self.variables), "change the one or the other"
            )
        blocks = {}
        for name, (dims, output) in self.variables.items():
            part = parts[name]
            if isinstance(part, xr.DataArray):
                if set(part.dims) != set(dims):
                    raise unlike_meta(f"the dimensions {part.dims}", str(dims), "name them alike")
                part = self._in_order(part, rows).transpose(*dims).data
            blocks[name] = output.conform(part, range(rows.sizes[self.dim]))
        return blocks

    def _in_order(self, part: Any, rows: Any) -> Any:
        """The result's coordinates were fixed before the step ran, and it may have sorted."""
        for dim in part.dims:
            wanted = rows.indexes.get(dim) if dim == self.dim else self.labels.get(dim)
            found = part.indexes.get(dim)
            if wanted is None or found is None or len(found) != len(wanted) or found.equals(wanted):
                continue
            if not (found.is_unique and wanted.is_unique and wanted.isin(found).all()):
                fix = "keep the batch's" if dim == self.dim else "give a meta that has the new ones"
                raise RigError(
                    f"the step changed the labels in the index {dim!r}, which were fixed before it "
                    f"ran; {fix}, or return plain arrays"
                )
            part = part.isel({dim: found.get_indexer(wanted)})
        return part

    def concat(self, results: list[Any], rows: Any) -> dict[Any, Any]:
        return {
            name: output.concat([result[name] for result in results], rows)
            for name, (_, output) in self.variables.items()
        }


def _listed(variables: Mapping[Any, Any]) -> str:
    return "one array" if _ONLY in variables else f"the variables {list(variables)}"
