"""Device values as Dask's frames, for a spill file or a connection, in any process."""

import contextlib
import contextvars
import copy
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
from dask.sizeof import sizeof
from distributed.protocol.serialize import (
    dask_deserialize,
    dask_dumps,
    dask_loads,
    dask_serialize,
    register_serialization_family,
)
from distributed.utils import ensure_memoryview

from dask_rig._upstream import patches
from dask_rig.errors import NoGpuError, RigError
from dask_rig.machine import cuda_driver
from dask_rig.store.adapters.base import Adapter, Span
from dask_rig.store.adapters.registry import active_adapters
from dask_rig.store.adapters.torch import teach_dask_sizes
from dask_rig.store.copying import Copier, Piece
from dask_rig.store.packing import Allocate, HostPart, Packed, pack, unpack, unpack_on_host
from dask_rig.store.placeholder import Placeholder
from dask_rig.store.synchronization import activity
from dask_rig.store.traversal import search

_kept_packed: contextvars.ContextVar[list[bool] | None] = contextvars.ContextVar(
    "kept_packed", default=None
)


@contextlib.contextmanager
def staying_packed() -> Iterator[list[bool]]:
    """Device values arrive as they were sent, without the GPU. Gives a list, empty if none did."""
    arrivals: list[bool] = []
    reset = _kept_packed.set(arrivals)
    try:
        yield arrivals
    finally:
        _kept_packed.reset(reset)


@contextlib.contextmanager
def unpacking_again() -> Iterator[bool]:
    """For what may start tasks, which would inherit that. Gives whether any value did stay."""
    has_any, reset = bool(_kept_packed.get()), _kept_packed.set(None)
    try:
        yield has_any
    finally:
        _kept_packed.reset(reset)


def _allocate_on_first_gpu(adapter: Adapter, size: int, device: int) -> Span:
    return adapter.allocate(size, 0)


@dataclass
class _Process:
    """How device values come and go in this process. A worker's store fills this in."""

    copier: Copier = field(default_factory=Copier)
    allocate: Allocate = _allocate_on_first_gpu
    is_worker: bool = False


process = _Process()


def set_up_worker(vendor: str | None) -> None:
    cuda_driver.own_device.vendor, process.is_worker = vendor, True


def set_up_rank(vendor: str | None, ordinal: int) -> None:
    """Device values arrive on that device, whichever they left."""
    cuda_driver.own_device.vendor, cuda_driver.own_device.ordinal = vendor, ordinal
    process.allocate = lambda adapter, size, _: adapter.allocate(size, ordinal)


@dataclass(frozen=True, eq=False)
class Bundle:
    """A container whose device values were packed one by one, and how to reassemble it."""

    assemble: Callable[[Sequence[Any]], Any]
    parts: list[Any]

    def __sizeof__(self) -> int:
        return sum(map(sys.getsizeof, [self.assemble, *self.parts]))


class Unusable(Placeholder):
    """A placeholder for a value that a worker cannot have. Using it raises; passing it on works.

    Raising on arrival instead would leave the task that needs it waiting for ever.
    """

    def __init__(self, error: RigError, packed: Packed | None = None) -> None:
        self.error, self.packed = error, packed

    def __sizeof__(self) -> int:
        return sys.getsizeof(self.packed)

    def packed_form(self) -> Packed | None:
        return self.packed

    def __reduce__(self) -> Any:
        return _arrive_unusable, (self.error,)

    def _refuse(self, *_: Any) -> Any:
        raise copy.copy(self.error)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse()

    __getitem__ = __len__ = __iter__ = __add__ = __mul__ = __call__ = _refuse


def _arrive_unusable(error: RigError, packed: Packed | None = None) -> Unusable:
    if not process.is_worker:
        raise error
    return Unusable(error, packed)


def _unpack_here(packed: Packed) -> Any:
    """The value on this process's GPU, or its host equivalent if it has none."""
    if cuda_driver.has_gpu():
        with contextlib.suppress(ImportError):
            return unpack(packed, process.copier, process.allocate)
    return host_equivalent(packed)


def host_equivalent(
    packed: Packed, memory: list[bytearray] | None = None, made: dict[int, HostPart] | None = None
) -> Any:
    try:
        return unpack_on_host(packed, memory, made)
    except NoGpuError as error:
        return _arrive_unusable(error, packed)
    except ImportError as error:
        missing = NoGpuError(f"a device value arrived that needs {error.name}; install it")
        missing.__cause__ = error
        return _arrive_unusable(missing, packed)


def in_one_piece(arrived: Any) -> Any:
    """Dask sends some containers item by item, which leaves packed values inside them."""
    if type(arrived) in (list, tuple, set, dict) and search(arrived).placeholders:
        return pack(arrived, process.copier, keep_pinned=False)
    return arrived


def unpack_arrival(arrived: Any) -> Any:
    """The value itself, given what came while `staying_packed`."""
    if type(arrived) is Bundle:
        return arrived.assemble(list(map(unpack_arrival, arrived.parts)))
    form = in_one_piece(arrived)
    return _unpack_here(form) if type(form) is Packed else form


def _packed_frames(packed: Packed) -> tuple[dict[str, Any], list[Any]]:
    header = {
        "writeable": [not buffer.readonly for buffer in packed.buffers],
        "pieces": [len(pieces) for pieces in packed.copies],
    }
    views = [piece.view for pieces in packed.copies for piece in pieces]
    return header, [cloudpickle.dumps(packed.structure), *packed.buffers, *views]


def _packed_from(header: dict[str, Any], frames: Sequence[Any]) -> Packed:
    views = map(ensure_memoryview, frames[1:])
    buffers = [
        memoryview(bytearray(view)) if writeable and view.readonly else view
        for writeable, view in zip(header["writeable"], views, strict=False)
    ]
    copies = [[Piece(next(views)) for _ in range(count)] for count in header["pieces"]]
    return Packed(pickle.loads(frames[0]), buffers, copies)


def _load_packed(header: dict[str, Any], frames: Sequence[Any]) -> Any:
    packed = _packed_from(header, frames)
    if (arrivals := _kept_packed.get()) is None:
        return _unpack_here(packed)
    arrivals.append(True)
    return packed


def _bundle_frames(bundle: Bundle) -> tuple[dict[str, Any], list[Any]]:
    parts = list(map(_packed_frames, bundle.parts))
    header = {"parts": [(own, len(frames)) for own, frames in parts]}
    return header, [cloudpickle.dumps(bundle.assemble), *(f for _, frames in parts for f in frames)]


def _load_bundle(header: dict[str, Any], frames: Sequence[Any]) -> Any:
    parts, start = [], 1
    for own, count in header["parts"]:
        parts.append(_load_packed(own, frames[start : start + count]))
        start += count
    assemble = pickle.loads(frames[0])
    return assemble(parts) if _kept_packed.get() is None else Bundle(assemble, parts)


def _needs_packing(value: Any) -> bool:
    if type(value) is Unusable:
        return value.packed is not None
    if type(value) in (Packed, Bundle) or not active_adapters():
        return False
    found = search(value)
    return bool(found.on_device or found.placeholders)


def pack_device_values(value: Any) -> Any:
    """A form on the host that Dask can send, if it holds device memory. Else the value itself."""
    if not _needs_packing(value):
        return value
    activity.note_new_work()  # It may be a running task's own.
    return pack(value, process.copier, keep_pinned=False)


def _dumps(value: Any, context: Any = None) -> Any:
    value = pack_device_values(value)
    try:
        return dask_dumps(value, context)
    except (TypeError, RuntimeError):
        if any(cls.__module__.partition(".")[0] == "torch" for cls in type(value).__mro__):
            # Dask goes through NumPy, which has no bfloat16. This makes it try pickle.
            raise NotImplementedError from None
        raise


def _load_dask_cupy_support() -> None:
    """It fails to import without Numba or RMM, which would fail any list of CuPy arrays."""
    with contextlib.suppress(ImportError):
        import distributed.protocol.cupy  # noqa: F401


def install() -> None:
    patches.apply(patches.DEVICE_SERIALIZATION)
    register_serialization_family("dask", _dumps, dask_loads)
    for cls, dumps, loads in [
        (Packed, _packed_frames, _load_packed),
        (Bundle, _bundle_frames, _load_bundle),
    ]:
        dask_serialize.register(cls, dumps)
        dask_deserialize.register(cls, loads)
    sizeof.register_lazy("torch", teach_dask_sizes)
    for package in ("cupy", "cupyx"):
        dask_serialize.register_lazy(package, _load_dask_cupy_support)
