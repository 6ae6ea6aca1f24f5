"""What the store needs to know about an array library."""

import abc
import contextvars
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from dask_rig.errors import NoGpuError

#: While a value is packed: a test of whether any of its arrays are views of one buffer.
has_views: contextvars.ContextVar[Callable[[], bool]] = contextvars.ContextVar(
    "has_views", default=lambda: False
)


class Span(NamedTuple):
    """A run of device memory."""

    pointer: int
    size: int
    #: Whatever keeps that memory alive.
    owner: Any = None
    #: The CUDA or HIP ordinal.
    device: int = 0


class Placed(NamedTuple):
    """Where a span's bytes are now: `size` of them, `offset` bytes into `buffer`."""

    buffer: Any
    offset: int
    size: int


class Holdings(NamedTuple):
    """What a library's allocator has taken of the worker's first GPU, in bytes."""

    #: Taken from the driver, and what live arrays asked for. The rest is cache and rounding.
    reserved: int = 0
    used: int = 0
    #: Instead of those two: the size of a pool that keeps what it takes, and its maximum.
    pool: float = 0
    ceiling: float = math.inf


class Adapter(abc.ABC):
    """Takes one library's values apart into device memory and a description, and back.

    On NVIDIA GPUs the store does all the copying. An adapter is pickled along with the
    values that it describes, so it should hold no state.
    """

    #: The library's module. The adapter is ignored until that is imported.
    package: str | None = None
    #: Whether freed memory stays taken until `release_cache`, even for the library itself.
    frees_lazily = False
    #: Whether distributed can send these values over UCX without leaving the device.
    has_cuda_serializer = False

    @abc.abstractmethod
    def handles(self, cls: type) -> bool:
        """Whether values of this class may hold device memory."""

    @abc.abstractmethod
    def take_apart(self, value: Any) -> tuple[Any, Sequence[Span]]:
        """A picklable description, and the memory to save. Spans may overlap."""

    @abc.abstractmethod
    def allocate(self, size: int, device: int) -> Span:
        """New device memory, whose `owner` becomes a `Placed.buffer`."""

    @abc.abstractmethod
    def put_together(self, description: Any, parts: Sequence[Placed]) -> Any:
        """The value again, with one part for each of its spans."""

    def on_host(self, description: Any, parts: Sequence[Placed]) -> Any:
        """A host equivalent, for a process with no GPU. The buffers are bytearrays."""
        raise NoGpuError(
            f"a {self.package or type(self).__name__} value arrived in a process that has no "
            "GPU; convert it to a host value on the worker first, or keep its tasks on GPU "
            "workers with resources={'GPU': 1}"
        )

    def state_of(self, value: Any) -> Any:
        """What else belongs to it, such as attributes, or None. It may hold device values."""
        return None

    def set_state(self, value: Any, state: Any) -> None:
        """Give that back to the value from `put_together`."""
        raise NotImplementedError(f"{type(self).__name__} has state_of, so it needs set_state")

    def is_on_device(self, value: Any) -> bool:
        """False for a value of a handled class that is not itself to be taken apart."""
        return True

    def spills_itself(self, value: Any) -> bool:
        """Whether such a value is on the device, but its library moves it when needed."""
        return False

    def contents(self, value: Any) -> Iterable[Any]:
        """For such a value, what to search for device values."""
        return ()

    def allocations(self, value: Any) -> Iterable[Span]:
        """The memory that it keeps alive, which for a view is its whole buffer."""
        return self.take_apart(value)[1]

    def count_views(self, value: Any) -> int:
        """A number that rises with each view of its memory that does not refer to it."""
        owners = (span.owner for span in self.allocations(value))
        return sum(sys.getrefcount(owner) for owner in owners if owner is not None)

    def holdings(self) -> Holdings:
        return Holdings()

    def release_cache(self) -> None:
        """Give memory that the library holds, but does not use, back to the driver."""
        return

    def hook_allocator(self, make_room: Callable[[int], bool]) -> None:
        """Have a failed allocation call `make_room(size)`, and try again while it is true."""
        return

    @property
    def can_hook_allocator(self) -> bool:
        return type(self).hook_allocator is not Adapter.hook_allocator

    def capture_methods(self) -> tuple[type, str, str] | None:
        """A class, and the names of its methods that begin and end the capture of a CUDA graph."""
        return None

    def is_out_of_memory(self, error: BaseException) -> bool:
        """For errors whose names and texts do not already say so."""
        return False

    # The library's own copies, which are used on AMD GPUs.

    def copy_to_host(self, span: Span, target: memoryview) -> None:
        """Fill `target` before returning. The span lies in its owner's allocation."""
        raise self._cannot_copy()

    def copy_to_device(self, source: memoryview, span: Span) -> None:
        """The span lies in memory from `allocate`. `source` may be read-only."""
        raise self._cannot_copy()

    def synchronize(self, device: int) -> None:
        """Wait for the work on all of that device's streams."""
        return

    def _cannot_copy(self) -> NoGpuError:
        return NoGpuError(
            f"without the CUDA driver, {type(self).__name__} needs copy_to_host and "
            "copy_to_device, and has neither; convert such values to host values in the task"
        )

    @property
    def is_active(self) -> bool:
        """Not while another thread is importing the library, which may then deadlock."""
        module = sys.modules.get(self.package or "sys")
        return bool(module) and not getattr(getattr(module, "__spec__", None), "_initializing", 0)


def is_named(cls: type, package: str, *names: str) -> bool:
    """Whether it is, or derives from, one of a package's classes. Imports nothing."""
    return any(
        base.__name__ in names and str(base.__module__).partition(".")[0] == package
        for base in cls.__mro__
    )


def restore_attributes(value: Any, state: Any, library_class: type) -> None:
    """The reverse of `value.__getstate__()`, for the library's class or a subclass."""
    own = getattr(type(value), "__setstate__", None)
    if own and own is not getattr(library_class, "__setstate__", None):
        own(value, state)
        return
    in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
    if in_dict:
        vars(value).update(in_dict)
    for name, item in in_slots.items():
        object.__setattr__(value, name, item)


def address_of(view: memoryview) -> int:
    import numpy

    return int(numpy.frombuffer(view, "u1").ctypes.data)


class Layout(NamedTuple):
    """A strided array. Its span is saved as it lies, which needs no kernel and no memory."""

    shape: tuple[int, ...]
    #: In bytes.
    strides: tuple[int, ...]
    itemsize: int
    dtype: Any

    @property
    def lead(self) -> int:
        """How far into its span the first element is; negative strides reach backwards."""
        reaches = ((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else -sum(reach for reach in reaches if reach < 0)

    @property
    def extent(self) -> int:
        reaches = ((n - 1) * abs(s) for n, s in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else sum(reaches) + self.itemsize

    def is_worth_gathering(self) -> bool:
        """Before it is saved, like one column of a matrix. Not if the matrix is saved with it."""
        has_gaps = self.lead > 0 or self.extent > 2 * math.prod(self.shape) * self.itemsize
        return has_gaps and not has_views.get()()

    def span(self, first_element: int, owner: object, device: int = 0) -> Span:
        return Span(first_element - self.lead, self.extent, owner, device)

    def as_numpy(self, part: Placed) -> Any:
        import numpy

        offset = part.offset + self.lead
        return numpy.ndarray(self.shape, self.dtype, part.buffer, offset, self.strides)
