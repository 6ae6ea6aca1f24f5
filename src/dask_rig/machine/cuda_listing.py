"""A script that prints the CUDA driver's devices as JSON.

It runs in a child, because a process that has initialised CUDA can neither change
its mask nor fork usefully.
"""

import contextlib
import ctypes
import json
from typing import Any

from dask_rig.errors import DriverError
from dask_rig.machine.cuda_driver import call, has_gpu, status_of, uuid_of

_INTEGRATED, _COMPUTE_MODE = 18, 20


def _number(name: str, *args: int) -> int | None:
    with contextlib.suppress(DriverError):
        return int(call(name, *args))
    return None


def _text(name: str, ordinal: int) -> str:
    status_of(name, text := ctypes.create_string_buffer(128), len(text), ordinal)
    return text.value.decode(errors="replace").strip()


def _describe(ordinal: int) -> dict[str, Any]:
    return {
        "uuid": uuid_of(ordinal),
        "name": _text("cuDeviceGetName", ordinal),
        "bus": _text("cuDeviceGetPCIBusId", ordinal).lower(),
        "memory": _number("cuDeviceTotalMem", ordinal),
        "unified": bool(_number("cuDeviceGetAttribute", _INTEGRATED, ordinal)),
        "compute_mode": _number("cuDeviceGetAttribute", _COMPUTE_MODE, ordinal),
    }


if __name__ == "__main__":
    count = call("cuDeviceGetCount") if has_gpu() else 0
    print(json.dumps([_describe(ordinal) for ordinal in range(count)]))
