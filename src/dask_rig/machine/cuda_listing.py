"""A script that prints the CUDA driver's devices as JSON.

It runs in a child, because a process that has initialised CUDA can neither change
its mask nor fork usefully.
"""

import json
import uuid
from typing import Any

from cuda.bindings import driver


def _answer(reply: tuple[Any, ...]) -> Any:
    return None if reply[0] else reply[1]


def _text(reply: tuple[Any, ...]) -> str:
    return bytes(_answer(reply) or b"").partition(b"\0")[0].decode(errors="replace").strip()


def _describe(ordinal: int) -> dict[str, Any]:
    device = _answer(driver.cuDeviceGet(ordinal))

    def attribute(name: str) -> Any:
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _answer(driver.cuDeviceGetAttribute(key, device))

    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)
    return {
        "uuid": str(uuid.UUID(bytes=bytes(_answer(get_uuid(device)).bytes))),
        "name": _text(driver.cuDeviceGetName(128, device)),
        "bus": _text(driver.cuDeviceGetPCIBusId(32, device)).lower(),
        "memory": _answer(driver.cuDeviceTotalMem(device)),
        "unified": bool(attribute("INTEGRATED")),
        "compute_mode": attribute("COMPUTE_MODE"),
    }


if __name__ == "__main__":
    count = 0 if driver.cuInit(0)[0] else _answer(driver.cuDeviceGetCount())
    print(json.dumps([_describe(ordinal) for ordinal in range(count)]))
