"""CuPy arrays."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dask_rig.machine import cuda_driver
from dask_rig.store.adapters.base import (
    Adapter,
    Holdings,
    Layout,
    Placed,
    Span,
    address_of,
    is_named,
    restore_attributes,
)
from dask_rig.store.synchronization import side_stream

# Of CUDA's runtime, and of HIP's.
_NO_MEMORY = 2
# Those that have been set, in any thread, until they are empty.
_users_pools: set[Any] = set()


def _layout(array: Any) -> Layout:
    return Layout(array.shape, array.strides, array.itemsize, array.dtype)


def _gathered(array: Any) -> Any:
    import cupy

    if not cuda_driver.is_in_use():
        array.device.synchronize()
        return cupy.ndarray.copy(array)
    with side_stream(array.device.id) as handle:
        if hasattr(cupy.cuda.Stream, "from_external"):  # From CuPy 14.
            ours = types.SimpleNamespace(__cuda_stream__=lambda: (0, handle))
            stream = cupy.cuda.Stream.from_external(ours)
        else:
            stream = cupy.cuda.ExternalStream(handle)
        with stream:
            return cupy.ndarray.copy(array)


class _Hooked:
    """An allocator that makes room when the one behind it fails."""

    def __init__(self, allocate: Any, make_room: Callable[[int], bool]) -> None:
        self.allocate: Any = allocate.allocate if isinstance(allocate, _Hooked) else allocate
        self._make_room = make_room
        pool = getattr(self.allocate, "__self__", None)
        self._pools = [pool] if hasattr(pool, "free_all_blocks") else []
        _users_pools.update(self._pools)

    def __call__(self, size: int) -> Any:
        while True:
            try:
                memory = self.allocate(size)
            except MemoryError:
                if not self._make_room(size):
                    raise
            else:
                _users_pools.update(self._pools)  # It was forgotten if it was ever empty.
                return memory

    def __getattr__(self, name: str) -> Any:
        return getattr(self.allocate, name)  # get_allocator().__self__ is how one finds the pool.


def _pools() -> set[Any]:
    import cupy

    current = getattr(cupy.cuda.get_allocator(), "__self__", None)
    pools = (cupy.get_default_memory_pool(), current, *_users_pools.copy())
    return {pool for pool in pools if hasattr(pool, "free_all_blocks")}


class CupyAdapter(Adapter):
    package = "cupy"
    has_cuda_serializer = True

    def handles(self, cls: type) -> bool:
        return is_named(cls, "cupy", "ndarray")

    def state_of(self, value: Any) -> Any:
        import cupy

        state = value.__getstate__()
        return None if state is None and type(value) is cupy.ndarray else [state]

    def set_state(self, value: Any, state: Any) -> None:
        import cupy

        if state[0] is not None:
            restore_attributes(value, state[0], cupy.ndarray)

    def count_views(self, value: Any) -> int:
        return sys.getrefcount(value.data) + sys.getrefcount(value.data.mem)

    def allocations(self, value: Any) -> Iterable[Span]:
        memory = value.data.mem
        # Memory borrowed from another library may not know its size.
        whole = Span(memory.ptr, memory.size)
        return [whole if whole.size else _layout(value).span(value.data.ptr, value)]

    def take_apart(self, value: Any) -> tuple[tuple[Layout, type | None], Sequence[Span]]:
        import cupy

        subclass = None if type(value) is cupy.ndarray else type(value)
        if _layout(value).is_worth_gathering():
            # It takes memory and a kernel. Without them, the gaps are saved too.
            with contextlib.suppress(Exception), value.device:
                value = _gathered(value)
        layout = _layout(value)
        return (layout, subclass), [layout.span(value.data.ptr, value, value.device.id)]

    def allocate(self, size: int, device: int) -> Span:
        import cupy

        with cupy.cuda.Device(device):
            memory = cupy.cuda.alloc(size)
        return Span(memory.ptr, size, memory, device)

    def put_together(self, description: tuple[Layout, type | None], parts: Sequence[Placed]) -> Any:
        import cupy

        (layout, subclass), (part,) = description, parts
        if part.size:
            start = part.buffer + (part.offset + layout.lead)
            array = cupy.ndarray(layout.shape, layout.dtype, start, layout.strides)
        else:
            array = cupy.empty(layout.shape, layout.dtype)
        return array.view(type=subclass) if subclass else array

    def on_host(self, description: tuple[Layout, type | None], parts: Sequence[Placed]) -> Any:
        return description[0].as_numpy(parts[0])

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

    def capture_methods(self) -> tuple[type, str, str]:
        import cupy

        return cupy.cuda.stream._BaseStream, "begin_capture", "end_capture"

    def holdings(self) -> Holdings:
        pools = _pools()
        return Holdings(sum(p.total_bytes() for p in pools), sum(p.used_bytes() for p in pools))

    def release_cache(self) -> None:
        for pool in _pools():
            pool.free_all_blocks()
            if not pool.total_bytes():
                _users_pools.discard(pool)

    def hook_allocator(self, make_room: Callable[[int], bool]) -> None:
        """Of any allocator that is set later, too: by the user, or by importing cuDF."""
        import cupy

        def hooking(setter: Any) -> Any:
            setter = getattr(setter, "without_hook", setter)

            @functools.wraps(setter)
            def set_hooked(allocator: Any = None) -> Any:
                return setter(_Hooked(allocator or _without_pool, make_room))

            vars(set_hooked)["without_hook"] = setter
            return set_hooked

        cupy.cuda.using_allocator = hooking(cupy.cuda.using_allocator)
        cupy.cuda.set_allocator = cupy.cuda.memory.set_allocator = hooking(cupy.cuda.set_allocator)
        cupy.cuda.set_allocator(cupy.cuda.get_allocator())


def _without_pool(size: int) -> Any:
    import cupy

    try:
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status == _NO_MEMORY:
            raise cupy.cuda.memory.OutOfMemoryError(size, 0) from error
        raise
