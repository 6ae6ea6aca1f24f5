"""Numba's device arrays."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from dask_rig.store.adapters.base import Adapter, Layout, Placed, Span, is_named


class NumbaAdapter(Adapter):
    package = "numba.cuda"
    frees_lazily = True
    has_cuda_serializer = True

    def handles(self, cls: type) -> bool:
        return is_named(cls, "numba", "DeviceNDArray")

    def allocations(self, value: Any) -> Iterable[Span]:
        whole = value.gpu_data.owner
        if getattr(whole, "device_pointer_value", None) and hasattr(whole, "size"):
            return [Span(whole.device_pointer_value, whole.size)]
        return super().allocations(value)  # Borrowed from another library.

    def take_apart(self, value: Any) -> tuple[Layout, Sequence[Span]]:
        layout = Layout(value.shape, value.strides, value.dtype.itemsize, value.dtype)
        pointer = value.gpu_data.device_pointer_value or 0
        return layout, [layout.span(pointer, value, int(value.gpu_data.context.device.id))]

    def allocate(self, size: int, device: int) -> Span:
        from numba import cuda

        with cuda.gpus[device]:
            memory = cuda.device_array(size, "u1").gpu_data
        return Span(memory.device_pointer_value or 0, size, memory, device)

    def put_together(self, description: Layout, parts: Sequence[Placed]) -> Any:
        from numba.cuda.cudadrv.devicearray import DeviceNDArray

        (part,) = parts
        start, end = part.offset + description.lead, part.offset + part.size
        memory = part.buffer.view(start, end) if part.size else None
        shape, strides, _, dtype = description
        return DeviceNDArray(shape, strides, dtype, gpu_data=memory)

    def on_host(self, description: Layout, parts: Sequence[Placed]) -> Any:
        return description.as_numpy(parts[0])

    def release_cache(self) -> None:
        from numba import cuda

        pending = getattr(cuda.current_context().memory_manager, "deallocations", None)
        # Numba's queue has no lock, and another thread may be emptying it too.
        with contextlib.suppress(IndexError):
            if pending is not None:
                pending.clear()
