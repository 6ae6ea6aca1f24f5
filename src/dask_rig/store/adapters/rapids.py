"""RMM's buffers, and cuDF's frames, series and indexes."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dask.sizeof import sizeof

from dask_rig.store.adapters.base import Adapter, Placed, Span, is_named


def cudf_spills_itself() -> bool:
    # cuDF imports RMM, and so gets here, before it has defined its options.
    if get_option := getattr(sys.modules.get("cudf"), "get_option", None):
        return bool(get_option("spill"))
    return os.environ.get("CUDF_SPILL", "").lower() in ("1", "on", "true")


def _new_buffer(size: int, device: int) -> Span:
    import rmm

    buffer = rmm.DeviceBuffer(size=size)
    return Span(buffer.ptr, size, buffer, device)


class RmmAdapter(Adapter):
    package = "rmm"
    has_cuda_serializer = True

    def handles(self, cls: type) -> bool:
        return is_named(cls, "rmm", "DeviceBuffer")

    def take_apart(self, value: Any) -> tuple[None, Sequence[Span]]:
        return None, [Span(value.ptr, value.size, value)]

    def allocate(self, size: int, device: int) -> Span:
        return _new_buffer(size, device)

    def put_together(self, description: None, parts: Sequence[Placed]) -> Any:
        return parts[0].buffer  # These have no views, so a span is a whole buffer.

    def on_host(self, description: None, parts: Sequence[Placed]) -> Any:
        return bytes(parts[0].buffer)

    def hook_allocator(self, make_room: Callable[[int], bool]) -> None:
        import rmm.mr

        # cuDF's spilling adds a callback of its own, and refuses a stack that has one.
        if not cudf_spills_itself():
            current = rmm.mr.get_current_device_resource()
            hooked = rmm.mr.FailureCallbackResourceAdaptor(current, make_room)
            rmm.mr.set_current_device_resource(hooked)


class CudfAdapter(Adapter):
    package = "cudf"
    has_cuda_serializer = True

    def handles(self, cls: type) -> bool:
        return is_named(cls, "cudf", "Serializable")

    def is_on_device(self, value: Any) -> bool:
        # Taking a pointer from a buffer that cuDF manages would stop it from ever spilling.
        return not cudf_spills_itself()

    def spills_itself(self, value: Any) -> bool:
        return cudf_spills_itself()

    def allocations(self, value: Any) -> Iterable[Span]:
        """From its columns, since serialising would copy those that are sliced or shared."""
        try:
            frames = [value, getattr(value, "index", value)]
            # A RangeIndex has no memory until it is asked for its column.
            stored = (frame for frame in frames if type(frame).__name__ != "RangeIndex")
            columns = [column.plc_column for frame in stored for column in frame._columns]
            for column in columns:
                columns += column.children()
            buffers = (part for c in columns for part in (c.data(), c.null_mask()))
            return [Span(b.owner.ptr, b.owner.size) for b in buffers if b is not None]
        except AttributeError:  # Not a frame, or a cuDF that keeps its columns otherwise.
            return [Span(id(value), sizeof(value))]

    def take_apart(self, value: Any) -> tuple[Any, Sequence[Span]]:
        header, frames = value.device_serialize()
        marked = list(zip(header["is-cuda"], frames, strict=True))
        on_host = [None if is_cuda else bytes(frame) for is_cuda, frame in marked]
        return (header, on_host), [
            Span(frame.__cuda_array_interface__["data"][0] or 0, frame.nbytes, frame)
            for is_cuda, frame in marked
            if is_cuda
        ]

    def allocate(self, size: int, device: int) -> Span:
        return _new_buffer(size, device)

    def put_together(self, description: Any, parts: Sequence[Placed]) -> Any:
        from cudf.core.abc import Serializable
        from cudf.core.buffer import as_buffer

        header, on_host = description
        on_device = (as_buffer(p.buffer)[p.offset : p.offset + p.size] for p in parts)
        frames = [next(on_device) if frame is None else frame for frame in on_host]
        return Serializable.device_deserialize(header, frames)
