"""Simulated machines, and what their driver says through the real bindings."""

import json
import os
import subprocess
import sys
from pathlib import Path

GPUSIM = [sys.executable, str(Path(__file__).resolve().parent.parent / "gpusim" / "gpusim")]
GiB, MiB = 2**30, 2**20


def simulated(scratch, machine, *flags, **variables):
    """The environment of a fresh machine: a preset's name, or a description."""
    if isinstance(machine, dict):
        (scratch / "simulated.json").write_text(json.dumps(machine))
        machine = scratch / "simulated.json"
    command = [*GPUSIM, "env", machine, *flags, "--json", "--state-dir", scratch]
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("CUDA_")}
    return {**inherited, **json.loads(subprocess.check_output(command)), **variables}


def lose_gpu(index):
    subprocess.run([*GPUSIM, "lose", str(index)], check=True)


def checked(reply):
    if reply[0]:
        raise RuntimeError(reply[0].name)
    return reply[-1]


def current_uuid():
    """The device of the calling thread's context, without its GPU- or MIG- prefix."""
    import uuid

    from cuda.bindings import driver

    raw = checked(driver.cuDeviceGetUuid(checked(driver.cuCtxGetDevice())))
    return str(uuid.UUID(bytes=bytes(raw.bytes)))


def use_first_gpu():
    from cuda.bindings import driver

    checked(driver.cuInit(0))
    checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(0))))
    return current_uuid()


def allocate(size):
    from cuda.bindings import driver

    return int(checked(driver.cuMemAlloc(size)))


def _handles():
    import pynvml

    pynvml.nvmlInit()
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            yield index, pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError_GpuIsLost:
            continue


def pids_by_gpu():
    import pynvml

    listing = pynvml.nvmlDeviceGetComputeRunningProcesses
    return {index: {p.pid for p in listing(handle)} for index, handle in _handles()}


def used_memory(gpu=None):
    """Of the GPU with that index, or of them all."""
    import pynvml

    chosen = (handle for index, handle in _handles() if gpu in (None, index))
    return sum(pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in chosen)
