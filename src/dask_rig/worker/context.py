"""The worker's CUDA context: made on the right GPU, and checked for fatal errors."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Sequence

from dask_rig.errors import DriverError, LaunchError
from dask_rig.machine import Gpu
from dask_rig.machine.cuda_driver import (
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    error_name,
    primary_context,
    relaxed_capture_mode,
    status_of,
    uuid_of,
)

# Errors after which a context can never be used again: a kernel's illegal access,
# assertion or timeout, an uncorrectable memory or link error, an MPS server that has
# ended its client, a fault in an external device, and a lost device.
_FATAL = frozenset(
    {46, 214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911, 999}
)
_HINTS = {
    2: "the GPU's memory is full",
    46: "another process holds it in exclusive mode",
}


class WrongDeviceError(LaunchError):
    """CUDA numbers the devices differently from how they were probed."""


class CudaContext:
    """The primary context of the first of `gpus`, which every CUDA library shares."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self.gpu = gpus[0]
        self._entered = threading.local()
        status = status_of("cuInit", 0)
        for ordinal, gpu in enumerate(gpus):
            if status or _uuid_or_none(ordinal) != gpu.bare_uuid:
                raise WrongDeviceError(
                    f"CUDA does not offer GPU {gpu.label} ({gpu.uuid}) under "
                    f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')}"
                    f"{f' ({error_name(status)})' if status else ''}; check it with nvidia-smi"
                )
        if status := status_of("cuDevicePrimaryCtxRetain", ctypes.c_void_p(), 0):
            raise LaunchError(
                f"cannot create a CUDA context on GPU {self.gpu.label}: {error_name(status)}; "
                f"{_HINTS.get(status, 'the driver refused')}, so check it with nvidia-smi"
            )
        self._handle = primary_context(0)
        self.enter()

    def enter(self) -> None:
        """Make it current in this thread, once: tasks may then choose another."""
        if not hasattr(self._entered, "done"):
            status_of("cuCtxSetCurrent", self._handle)
            self._entered.done = True

    def fatal_error(self) -> str | None:
        """The name of the error that has broken this thread's context for good, if any."""
        status = self._query(PER_THREAD_STREAM)
        return error_name(status) if status in _FATAL else None

    def is_idle(self) -> bool:
        """Whether the streams that libraries use by default have finished. It does not wait."""
        return not self._query(LEGACY_STREAM) and not self._query(PER_THREAD_STREAM)

    def synchronize(self) -> None:
        self.enter()
        status_of("cuCtxSynchronize")

    def _query(self, stream: int) -> int:
        self.enter()
        with relaxed_capture_mode():
            return status_of("cuStreamQuery", stream)


def _uuid_or_none(ordinal: int) -> str | None:
    with contextlib.suppress(DriverError):
        return uuid_of(ordinal)
    return None
