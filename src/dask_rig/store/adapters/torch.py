"""torch's dense CUDA and ROCm tensors, and the modules and optimisers that hold them."""

import contextlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dask.sizeof import sizeof

from dask_rig.store.adapters.base import Adapter, Layout, Placed, Span, is_named


class _Description(NamedTuple):
    #: The tensor's, then its gradient's if it has one.
    layouts: list[Layout]
    requires_grad: bool
    is_parameter: bool
    attributes: dict[str, Any]


def _layout(tensor: Any) -> Layout:
    size = tensor.element_size()
    return Layout(tuple(tensor.shape), tuple(s * size for s in tensor.stride()), size, tensor.dtype)


def _with_gradient(tensor: Any) -> list[Any]:
    import torch

    gradient = tensor.grad if tensor.is_leaf else None
    return (
        [tensor, gradient]
        if gradient is not None and gradient.layout == torch.strided
        else [tensor]
    )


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

        return (
            type(value) in (torch.Tensor, torch.nn.Parameter)
            and value.device.type == self.device_type
            and value.layout == torch.strided
            and not (value.is_quantized or value.is_nested)
        )

    def contents(self, value: Any) -> Iterable[Any]:
        return list(vars(value).values())

    def allocations(self, value: Any) -> Iterable[Span]:
        storages = (tensor.untyped_storage() for tensor in _with_gradient(value))
        return [Span(storage.data_ptr(), storage.nbytes()) for storage in storages]

    def take_apart(self, value: Any) -> tuple[_Description, Sequence[Span]]:
        import torch

        tensors = [self._plain(tensor) for tensor in _with_gradient(value)]
        layouts = list(map(_layout, tensors))
        is_parameter = isinstance(value, torch.nn.Parameter)
        return _Description(layouts, value.requires_grad, is_parameter, dict(vars(value))), [
            layout.span(tensor.data_ptr(), tensor, tensor.device.index or 0)
            for layout, tensor in zip(layouts, tensors, strict=True)
        ]

    def _plain(self, tensor: Any) -> Any:
        """One whose bytes are its values, and not far apart."""
        import torch

        tensor = tensor.detach()
        if tensor.is_conj() or tensor.is_neg() or _layout(tensor).is_scattered:
            if tensor.is_cuda:
                torch.cuda.synchronize(tensor.device)
            tensor = tensor.resolve_conj().resolve_neg()
            with contextlib.suppress(torch.OutOfMemoryError):
                tensor = tensor.contiguous()
        return tensor

    def allocate(self, size: int, device: int) -> Span:
        import torch

        buffer = torch.empty(size, dtype=torch.uint8, device=torch.device(self.device_type, device))
        return Span(buffer.data_ptr(), size, buffer, device)

    def put_together(self, description: _Description, parts: Sequence[Placed]) -> Any:
        import torch

        tensor, *gradient = (
            torch.empty(0, dtype=layout.dtype, device=part.buffer.device).set_(
                part.buffer.untyped_storage(),
                part.offset // layout.itemsize,
                layout.shape,
                [stride // layout.itemsize for stride in layout.strides],
            )
            for layout, part in zip(description.layouts, parts, strict=True)
        )
        if description.is_parameter:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        tensor.requires_grad_(description.requires_grad)
        tensor.grad = gradient[0] if gradient else None
        vars(tensor).update(description.attributes)
        return tensor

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

    def release_cache(self) -> None:
        import torch

        torch.cuda.empty_cache()
