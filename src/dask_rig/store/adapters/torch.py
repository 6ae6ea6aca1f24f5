"""torch's CUDA and ROCm tensors, dense and sparse."""

import contextlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dask.sizeof import sizeof

from dask_rig.machine import cuda_driver
from dask_rig.store.adapters.base import (
    Adapter,
    Holdings,
    Layout,
    Placed,
    Span,
    is_named,
    restore_attributes,
)
from dask_rig.store.synchronization import side_stream

_BY_ROW, _BY_COLUMN = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
#: The methods that give a sparse tensor's dense parts.
_SPARSE_PARTS = {
    "sparse_coo": ("_indices", "_values"),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), (*_BY_ROW, "values")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), (*_BY_COLUMN, "values")),
}


class _Dense(NamedTuple):
    layout: Layout
    #: torch applies these lazily, to the bytes as they lie.
    is_conj: bool
    is_neg: bool


class _Description(NamedTuple):
    parts: list[_Dense]
    format: str
    shape: tuple[int, ...]
    is_coalesced: bool
    cls: type
    requires_grad: bool


def _layout(tensor: Any) -> Layout:
    size = tensor.element_size()
    return Layout(tuple(tensor.shape), tuple(s * size for s in tensor.stride()), size, tensor.dtype)


def _format(tensor: Any) -> str:
    return str(tensor.layout).removeprefix("torch.")


def _dense_parts(tensor: Any) -> list[Any]:
    if (methods := _SPARSE_PARTS.get(_format(tensor))) is None:
        return [tensor]
    return [getattr(tensor.detach(), method)() for method in methods]


def _as_plain_tensors() -> Any:
    """A context in which a subclass's overrides do not run."""
    import torch

    return torch._C.DisableTorchFunctionSubclass()


def _bytes_of(span: Span) -> Any:
    """A span of a tensor's storage, as a tensor."""
    import torch

    storage = span.owner.untyped_storage()
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.narrow(0, span.pointer - storage.data_ptr(), span.size)


def teach_dask_sizes() -> None:
    """Dask would weigh a tensor, on any device, by its Python header."""
    import torch

    def tensor_size(tensor: Any) -> int:
        return int(tensor.nbytes) if tensor.layout == torch.strided else sys.getsizeof(tensor)

    def module_size(module: Any) -> int:
        return sum(map(tensor_size, [*module.parameters(), *module.buffers()]))

    sizeof.register(torch.Tensor, tensor_size)
    sizeof.register(torch.nn.Module, module_size)


class TorchAdapter(Adapter):
    package = "torch"
    device_type = "cuda"

    def handles(self, cls: type) -> bool:
        return is_named(cls, "torch", "Tensor", "Module", "Optimizer")

    def is_on_device(self, value: Any) -> bool:
        import torch

        # A subclass that dispatches for itself is a wrapper, with its tensors in its attributes.
        if getattr(type(value), "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__:
            return False
        with _as_plain_tensors():
            return (
                value.device.type == self.device_type
                and _format(value) in ("strided", *_SPARSE_PARTS)
                and not (value.is_quantized or value.is_nested)
            )

    def contents(self, value: Any) -> Iterable[Any]:
        """Of a module too, since some that hold tensors refuse to be pickled."""
        return list(vars(value).values())

    def state_of(self, value: Any) -> Any:
        with _as_plain_tensors():
            changed = {}
            if value.is_leaf and getattr(value, "grad_dtype", value.dtype) != value.dtype:
                changed["grad_dtype"] = value.grad_dtype
            if (value.is_leaf or value.retains_grad) and value.grad is not None:
                changed["grad"] = value.grad
            attributes = value.__getstate__()
        return (changed, attributes) if changed or attributes is not None else None

    def set_state(self, value: Any, state: Any) -> None:
        import torch

        changed, attributes = state
        with _as_plain_tensors():
            for name, item in changed.items():
                setattr(value, name, item)
        if attributes is not None:
            restore_attributes(value, attributes, torch.Tensor)

    def allocations(self, value: Any) -> Iterable[Span]:
        with _as_plain_tensors():
            storages = [tensor.untyped_storage() for tensor in _dense_parts(value)]
        return [Span(storage.data_ptr(), storage.nbytes()) for storage in storages]

    def count_views(self, value: Any) -> int:
        import torch

        with _as_plain_tensors():
            storages = [tensor.untyped_storage() for tensor in _dense_parts(value)]
        return sum(torch._C._storage_Use_Count(storage._cdata) for storage in storages)

    def take_apart(self, value: Any) -> tuple[_Description, Sequence[Span]]:
        with _as_plain_tensors():
            tensors = [self._gathered(tensor.detach()) for tensor in _dense_parts(value)]
            description = _Description(
                [_Dense(_layout(tensor), tensor.is_conj(), tensor.is_neg()) for tensor in tensors],
                _format(value),
                tuple(value.shape),
                value.is_sparse and value.is_coalesced(),
                type(value),
                value.requires_grad,
            )
        return description, [
            dense.layout.span(tensor.data_ptr(), tensor, tensor.device.index or 0)
            for dense, tensor in zip(description.parts, tensors, strict=True)
        ]

    def _gathered(self, tensor: Any) -> Any:
        import torch

        if _layout(tensor).is_worth_gathering():
            # It takes memory and a kernel. Without them, the gaps are saved too.
            with contextlib.suppress(RuntimeError):
                if tensor.is_cuda and cuda_driver.is_in_use():
                    with (
                        side_stream(tensor.device.index) as handle,
                        torch.cuda.stream(torch.cuda.ExternalStream(handle, tensor.device)),
                    ):
                        return tensor.contiguous()
                if tensor.is_cuda:
                    torch.cuda.synchronize(tensor.device)
                return tensor.contiguous()
        return tensor

    def allocate(self, size: int, device: int) -> Span:
        import torch

        place = torch.device(self.device_type, device)
        with torch.inference_mode(False):
            buffer = torch.empty(size, dtype=torch.uint8, device=place)
        return Span(buffer.data_ptr(), size, buffer, device)

    def put_together(self, description: _Description, parts: Sequence[Placed]) -> Any:
        import torch

        # A task's inference mode would stick to a value that it loads, and others share.
        with torch.inference_mode(False):
            tensors = [self._view(*pair) for pair in zip(description.parts, parts, strict=True)]
            shape, unchecked = description.shape, {"check_invariants": False}
            if description.format == "strided":
                (tensor,) = tensors
            elif description.format == "sparse_coo":
                order = {"is_coalesced": description.is_coalesced}
                tensor = torch.sparse_coo_tensor(*tensors, shape, **order, **unchecked)
            else:
                place = {"layout": getattr(torch, description.format), "device": tensors[0].device}
                tensor = torch.sparse_compressed_tensor(*tensors, shape, **place, **unchecked)
            return torch.Tensor._make_subclass(description.cls, tensor, description.requires_grad)

    def _view(self, dense: _Dense, part: Placed) -> Any:
        import torch

        layout = dense.layout
        tensor = torch.empty(0, dtype=layout.dtype, device=part.buffer.device).set_(
            part.buffer.untyped_storage(),
            part.offset // layout.itemsize,
            layout.shape,
            [stride // layout.itemsize for stride in layout.strides],
        )
        tensor = tensor.conj() if dense.is_conj else tensor
        return tensor._neg_view() if dense.is_neg else tensor

    def on_host(self, description: _Description, parts: Sequence[Placed]) -> Any:
        import torch

        def as_tensor(buffer: bytearray) -> Any:
            empty = torch.empty(0, dtype=torch.uint8)
            return torch.frombuffer(buffer, dtype=torch.uint8) if buffer else empty

        return self.put_together(
            description, [p._replace(buffer=as_tensor(p.buffer)) for p in parts]
        )

    def copy_to_host(self, span: Span, target: memoryview) -> None:
        import torch

        torch.frombuffer(target, dtype=torch.uint8).copy_(_bytes_of(span))

    def copy_to_device(self, source: memoryview, span: Span) -> None:
        import torch

        # torch has no read-only tensors, and warns of such a buffer.
        writable = bytearray(source) if source.readonly else source
        _bytes_of(span).copy_(torch.frombuffer(writable, dtype=torch.uint8))

    def synchronize(self, device: int) -> None:
        import torch

        getattr(torch, self.device_type).synchronize(device)

    def capture_methods(self) -> tuple[type, str, str]:
        import torch

        return torch.cuda.CUDAGraph, "capture_begin", "capture_end"

    def holdings(self) -> Holdings:
        import torch

        if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
            return Holdings()
        figures = torch.cuda.memory_stats_as_nested_dict(0)
        return Holdings(
            *(figures[f"{n}_bytes"]["all"]["current"] for n in ("reserved", "requested"))
        )

    def release_cache(self) -> None:
        import torch

        torch.cuda.empty_cache()
