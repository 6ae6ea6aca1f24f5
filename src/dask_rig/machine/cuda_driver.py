"""The one binding to the CUDA driver. Importing it neither loads nor initialises the driver.

It uses ctypes, since every GPU worker needs it at once, and importing cuda.bindings would add
a tenth to the time that a cluster takes to start.
"""

import contextlib
import ctypes
import functools
import uuid
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_size_t, c_uint
from ctypes import c_void_p as pointer
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask_rig.errors import DriverError

NOT_SUPPORTED = 801
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
NON_BLOCKING = 1
_RELAXED_CAPTURE = 2


class IpcHandle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 64),)


class _Function(NamedTuple):
    #: What it writes through its first arguments, which `call` returns.
    results: tuple[Any, ...]
    arguments: tuple[Any, ...]
    #: The library exports each revision under a name of its own.
    suffix: str = ""


_FUNCTIONS = {
    "cuInit": _Function((), (c_uint,)),
    "cuDriverGetVersion": _Function((c_int,), ()),
    "cuDeviceGetCount": _Function((c_int,), ()),
    "cuDeviceGetAttribute": _Function((c_int,), (c_int, c_int)),
    "cuDeviceGetName": _Function((), (c_char_p, c_int, c_int)),
    "cuDeviceGetPCIBusId": _Function((), (c_char_p, c_int, c_int)),
    "cuDeviceGetUuid": _Function((), (c_char_p, c_int), "_v2"),
    "cuDeviceTotalMem": _Function((c_size_t,), (c_int,), "_v2"),
    "cuDevicePrimaryCtxRetain": _Function((pointer,), (c_int,)),
    "cuDevicePrimaryCtxGetState": _Function((), (c_int, pointer, pointer)),
    "cuCtxGetCurrent": _Function((pointer,), ()),
    "cuCtxSetCurrent": _Function((), (pointer,)),
    "cuCtxPushCurrent": _Function((), (pointer,), "_v2"),
    "cuCtxPopCurrent": _Function((pointer,), (), "_v2"),
    "cuCtxSynchronize": _Function((), ()),
    "cuCtxRecordEvent": _Function((), (pointer, pointer)),
    "cuEventCreate": _Function((pointer,), (c_uint,)),
    "cuEventDestroy": _Function((), (pointer,), "_v2"),
    "cuEventRecord": _Function((), (pointer, pointer)),
    "cuEventSynchronize": _Function((), (pointer,)),
    "cuStreamCreate": _Function((pointer,), (c_uint,)),
    "cuStreamQuery": _Function((), (pointer,)),
    "cuStreamSynchronize": _Function((), (pointer,)),
    "cuStreamIsCapturing": _Function((), (pointer, pointer)),
    "cuThreadExchangeStreamCaptureMode": _Function((), (pointer,)),
    "cuMemAlloc": _Function((pointer,), (c_size_t,), "_v2"),
    "cuMemFree": _Function((), (pointer,), "_v2"),
    "cuMemHostAlloc": _Function((pointer,), (c_size_t, c_uint)),
    "cuMemFreeHost": _Function((), (pointer,)),
    "cuMemGetInfo": _Function((c_size_t, c_size_t), (), "_v2"),
    "cuMemcpyAsync": _Function((), (pointer, pointer, c_size_t, pointer)),
    "cuIpcGetMemHandle": _Function((), (pointer, pointer)),
    "cuIpcOpenMemHandle": _Function((pointer,), (IpcHandle, c_uint), "_v2"),
    "cuIpcCloseMemHandle": _Function((), (pointer,)),
    "cuGetErrorName": _Function((), (c_int, pointer)),
}


@dataclass
class _Device:
    #: A rank's is not the first that it sees.
    ordinal: int = 0
    #: Only GPU workers and their ranks know it.
    vendor: str | None = None


#: The device that this process works on.
own_device = _Device()


@functools.cache
def _library() -> "ctypes.CDLL | None":
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def is_installed() -> bool:
    return _library() is not None


@functools.cache
def _function(name: str) -> Any:
    results, arguments, suffix = _FUNCTIONS[name]
    library = _library()
    if function := getattr(library, name + suffix, None) or getattr(library, name, None):
        function.argtypes = [*map(ctypes.POINTER, results), *arguments]
    return function


def status_of(name: str, *args: Any) -> int:
    """The call's error code. A function that this driver lacks is not supported."""
    function = None if own_device.vendor == "amd" else _function(name)
    return int(function(*args)) if function else NOT_SUPPORTED


def call(name: str, *args: Any) -> Any:
    """Its result, or a list if it has several. Pointers and handles are integers."""
    results = [kind() for kind in _FUNCTIONS[name].results]
    if status := status_of(name, *results, *args):
        raise DriverError(f"{name} failed with {error_name(status)}")
    values = [result.value or 0 for result in results]
    return values[0] if len(values) == 1 else values


def error_name(status: int) -> str:
    name = c_char_p()
    status_of("cuGetErrorName", status, ctypes.byref(name))
    return name.value.decode() if name.value else f"CUDA error {status}"


def uuid_of(ordinal: int) -> str:
    """A MIG slice's own, not its parent's."""
    call("cuDeviceGetUuid", raw := ctypes.create_string_buffer(16), ordinal)
    return str(uuid.UUID(bytes=raw.raw))


def has_gpu() -> bool:
    if own_device.vendor == "amd":
        return True
    return not status_of("cuInit", 0) and bool(call("cuDeviceGetCount"))


def is_in_use() -> bool:
    """If not, device values are left to their own library's copies."""
    return has_gpu() if own_device.vendor is None else own_device.vendor == "nvidia"


def has_context(ordinal: int) -> bool:
    """Asking makes none, and does not initialise CUDA."""
    flags, is_active = c_uint(), c_int()
    status_of("cuDevicePrimaryCtxGetState", ordinal, ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)


@functools.cache
def primary_context(ordinal: int) -> int:
    call("cuInit", 0)
    return int(call("cuDevicePrimaryCtxRetain", ordinal))


def ensure_context() -> None:
    """Give this thread a context if it has none, for libraries to allocate and free in."""
    if own_device.vendor != "amd":
        context = primary_context(own_device.ordinal)
        if not call("cuCtxGetCurrent"):
            call("cuCtxSetCurrent", context)


def relax_capture_mode() -> None:
    """For a thread of our own. In CUDA's default mode, each of its allocations, frees and waits
    would invalidate a graph that another thread is capturing.
    """
    status_of("cuThreadExchangeStreamCaptureMode", ctypes.byref(c_int(_RELAXED_CAPTURE)))


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """The same, for a thread that may be the user's."""
    mode = ctypes.byref(c_int(_RELAXED_CAPTURE))
    is_changed = not status_of("cuThreadExchangeStreamCaptureMode", mode)
    try:
        yield
    finally:
        if is_changed:
            status_of("cuThreadExchangeStreamCaptureMode", mode)


@contextlib.contextmanager
def on_device(ordinal: int | None = None) -> Iterator[None]:
    """Make a device's primary context current, by default the process's own, in relaxed mode."""
    call("cuCtxPushCurrent", primary_context(own_device.ordinal if ordinal is None else ordinal))
    try:
        with relaxed_capture_mode():
            yield
    finally:
        status_of("cuCtxPopCurrent", pointer())


@functools.cache
def stream_for(purpose: str, ordinal: int) -> int:
    """Non-blocking, so that it is independent of the legacy stream and of any capture."""
    with on_device(ordinal):
        return int(call("cuStreamCreate", NON_BLOCKING))


def device_memory() -> tuple[int, int]:
    """The bytes that are free, and in all. Both are 0 if the driver will not say."""
    with contextlib.suppress(DriverError), on_device():
        free, total = call("cuMemGetInfo")
        return free, total
    return 0, 0


def free_device_memory() -> int:
    return device_memory()[0]
