"""An xarray object: a batch is a slice of it along its first dimension."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import xarray as xr
from dask.core import flatten

from dask_rig._upstream.graphs import Task, TaskRef, meta_of
from dask_rig.errors import OptionError, RigError
from dask_rig.pipeline.contract import BatchFormat, needs_meta, unlike_meta
from dask_rig.pipeline.copying import as_numpy, is_on_device
from dask_rig.pipeline.formats.arrays import ArrayFormat
from dask_rig.pipeline.layer import StepLayer, StepRequest

# A DataArray is handled as a Dataset with this one variable.
_ONLY = "dask-rig-values"
_EXAMPLE = "xr.DataArray(np.empty((0, 10), 'float32'), dims=[{!r}, 'score'])"


def map_over(data: Any, request: StepRequest, meta: Any) -> Any:
    whole = _as_dataset(data)
    chunked = [each for each in whole.data_vars.values() if each.chunks]
    if not chunked:
        raise OptionError("the xarray object has no chunks; give it some with data.chunk(...)")
    dim = chunked[0].dims[0]
    if meta is None:
        raise needs_meta(_EXAMPLE.format(dim))
    rows = chunked[0].chunks[0]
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
    batches = XarrayFormat(dim, data.name if _ONLY in whole else None, outputs, labels)

    lazy = {
        name: each.chunk(
            {**dict.fromkeys(each.dims, -1), **({dim: rows} if dim in each.dims else {})}
        )
        for name, each in whole.variables.items()
        if each.chunks is not None
    }
    arrays = [each.data for each in lazy.values()]
    has_device_data = any(is_on_device(meta_of(array)) for array in arrays)
    rest = whole.drop_vars(lazy)
    layout = {name: (each.dims, each.attrs, name in whole.coords) for name, each in lazy.items()}
    keys = [list(flatten(array.__dask_keys__())) for array in arrays]
    inputs = []
    for number, ends in enumerate(itertools.pairwise([0, *itertools.accumulate(rows)])):
        part = rest.isel({dim: slice(*ends)}, missing_dims="ignore")
        blocks = [TaskRef(own[number if len(own) > 1 else 0]) for own in keys]
        inputs.append(Task(None, _assemble, part, layout, *blocks))
    source, graph = StepLayer(request, batches, has_device_data).over(arrays, inputs, rest, layout)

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
class XarrayFormat(BatchFormat):
    dim: Any
    #: Of the input, if it is a DataArray.
    name: Any
    #: Each variable's dimensions, with `dim` first, and its rows.
    outputs: dict[Any, tuple[tuple[Any, ...], ArrayFormat]]
    #: The result's index on each dimension but `dim`, where it has one.
    labels: dict[Any, Any]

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

    def fill(self, row: Any) -> dict[Any, Any]:
        return {name: output.fill(row) for name, (_, output) in self.outputs.items()}

    def conform(self, result: Any, rows: Any) -> dict[Any, Any]:
        parts = result if isinstance(result, Mapping) else {_ONLY: result}
        if set(parts) != set(self.outputs):
            raise unlike_meta(_listed(parts), _listed(self.outputs), "change the one or the other")
        blocks = {}
        for name, (dims, output) in self.outputs.items():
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

    def concat(self, results: list[Any], partition: Any) -> dict[Any, Any]:
        return {
            name: output.concat([result[name] for result in results], partition)
            for name, (_, output) in self.outputs.items()
        }


def _listed(variables: Mapping[Any, Any]) -> str:
    return "one array" if _ONLY in variables else f"the variables {list(variables)}"
