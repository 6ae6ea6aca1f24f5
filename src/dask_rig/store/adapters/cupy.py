"""CuPy arrays, and the sparse matrices that are made of them."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dask_rig.store.adapters.base import Adapter, Layout, Placed, Span, address_of, is_named


def _layout(array: Any) -> Layout:
    return Layout(array.shape, array.strides, array.itemsize, array.dtype)


class CupyAdapter(Adapter):
    package = "cupy"
    has_cuda_serializer = True

    def handles(self, cls: type) -> bool:
        return is_named(cls, "cupy", "ndarray") or is_named(cls, "cupyx", "spmatrix", "_spbase")

    def is_on_device(self, value: Any) -> bool:
        import cupy

        return type(value) is cupy.ndarray

    def contents(self, value: Any) -> Iterable[Any]:
        return list(getattr(value, "__dict__", {}).values())

    def allocations(self, value: Any) -> Iterable[Span]:
        memory = value.data.mem
        # Memory borrowed from another library may not know its size.
        whole = Span(memory.ptr, memory.size)
        return [whole if whole.size else _layout(value).span(value.data.ptr, value)]

    def take_apart(self, value: Any) -> tuple[Layout, Sequence[Span]]:
        if _layout(value).is_scattered:
            with contextlib.suppress(MemoryError), value.device:
                value.device.synchronize()
                value = value.copy()
        layout = _layout(value)
        return layout, [layout.span(value.data.ptr, value, value.device.id)]

    def allocate(self, size: int, device: int) -> Span:
        import cupy

        with cupy.cuda.Device(device):
            memory = cupy.cuda.alloc(size)
        return Span(memory.ptr, size, memory, device)

    def put_together(self, description: Layout, parts: Sequence[Placed]) -> Any:
        import cupy

        (part,) = parts
        if not part.size:
            return cupy.empty(description.shape, description.dtype)
        start = part.buffer + (part.offset + description.lead)
        return cupy.ndarray(description.shape, description.dtype, start, description.strides)

    def on_host(self, description: Layout, parts: Sequence[Placed]) -> Any:
        return description.as_numpy(parts[0])

    def copy_to_host(self, span: Span, target: memoryview) -> None:
        import cupy

        runtime = cupy.cuda.runtime
        with cupy.cuda.Device(span.device):
            runtime.memcpy(address_of(target), span.pointer, span.size, runtime.memcpyDeviceToHost)

    def copy_to_device(self, source: memoryview, span: Span) -> None:
        import cupy

        runtime = cupy.cuda.runtime
        with cupy.cuda.Device(span.device):
            runtime.memcpy(span.pointer, address_of(source), span.size, runtime.memcpyHostToDevice)

    def synchronize(self, device: int) -> None:
        import cupy

        cupy.cuda.Device(device).synchronize()

    def release_cache(self) -> None:
        import cupy

        cupy.get_default_memory_pool().free_all_blocks()

    def hook_allocator(self, make_room: Callable[[int], bool]) -> None:
        import cupy

        allocate = cupy.cuda.get_allocator()

        def allocate_or_spill(size: int) -> Any:
            while True:
                try:
                    return allocate(size)
                except MemoryError:
                    if not make_room(size):
                        raise

        cupy.cuda.set_allocator(allocate_or_spill)
