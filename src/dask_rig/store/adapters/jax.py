"""JAX's arrays. They are immutable and JAX decides their layout, so JAX makes the copies."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dask_rig.store.adapters.base import Adapter, Holdings, Placed, Span, is_named


class _Description(NamedTuple):
    #: Its bytes as a NumPy array, since pickle would copy one of bfloat16.
    data: Any
    shape: tuple[int, ...]
    dtype: Any
    is_weak: bool
    #: The ordinal, if it was placed there on purpose.
    committed_to: int | None

    def as_numpy(self) -> Any:
        return self.data.view(self.dtype).reshape(self.shape)


class JaxAdapter(Adapter):
    package = "jax"
    platform = "gpu"

    def __init__(self) -> None:
        # Asking JAX for its devices would make it take three quarters of the GPU.
        self._seen_device: Any = None

    def __reduce__(self) -> Any:
        return type(self), ()

    def handles(self, cls: type) -> bool:
        return any(is_named(cls, package, "ArrayImpl") for package in ("jaxlib", "jax"))

    def is_on_device(self, value: Any) -> bool:
        if value.is_deleted() or str(value.sharding.memory_kind).endswith("_host"):
            return False
        device, *others = value.devices()
        if others or device.platform != self.platform:
            return False
        self._seen_device = self._seen_device or device
        return True

    def allocations(self, value: Any) -> Iterable[Span]:
        # By identity, since asking for its address would wait for the kernel that makes it.
        return [Span(id(value), value.on_device_size_in_bytes())]

    def take_apart(self, value: Any) -> tuple[_Description, Sequence[Span]]:
        import jax
        import numpy

        # An array keeps any host copy that is made of it, so make that of a twin.
        twin = jax.make_array_from_single_device_arrays(value.shape, value.sharding, [value])
        data = numpy.ascontiguousarray(twin).reshape(-1).view("u1")
        ordinal = jax.local_devices(backend=self.platform).index(*value.devices())
        committed_to = ordinal if value.committed else None
        return _Description(data, value.shape, value.dtype, value.weak_type, committed_to), []

    def allocate(self, size: int, device: int) -> Span:
        raise NotImplementedError("JAX's values have no spans")

    def put_together(self, description: _Description, parts: Sequence[Placed]) -> Any:
        import jax

        devices = jax.local_devices(backend=self.platform)
        ordinal = description.committed_to
        device = None if ordinal is None else devices[ordinal if ordinal < len(devices) else 0]
        # Or a process that has not asked for 64 bits would halve them in silence.
        with jax.enable_x64(True):
            array = jax.device_put(description.as_numpy(), device, may_alias=False)
        array.aval = array.aval.update(weak_type=description.is_weak)
        return array.block_until_ready()

    def on_host(self, description: _Description, parts: Sequence[Placed]) -> Any:
        return description.as_numpy()

    def holdings(self) -> Holdings:
        figures = (self._seen_device and self._seen_device.memory_stats()) or {}
        if not figures.get("bytes_limit"):
            return Holdings()
        return Holdings(pool=figures.get("pool_bytes", 0), ceiling=figures["bytes_limit"])
