"""Finding NVIDIA GPUs: through NVML, and through the driver for what NVML cannot say."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dask_rig.machine import cuda_driver
from dask_rig.machine.records import ComputeMode, Findings, Gpu, Reading
from dask_rig.options.values import cpu_list

DRIVER_QUERY_SECONDS = 60
_COMPUTE_MODES: dict[int | None, ComputeMode] = {2: "prohibited", 3: "exclusive_process"}


def optional(query: str, *args: Any) -> Any:
    """An NVML answer, or None: drivers, containers and WSL each refuse different queries."""
    import pynvml

    try:
        return getattr(pynvml, query)(*args)
    except pynvml.NVMLError:
        return None


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        optional("nvmlShutdown")


def find_gpus() -> Findings:
    import pynvml

    try:
        found = _list_through_nvml()
    except pynvml.NVMLError as error:
        absent = isinstance(error, pynvml.NVMLError_LibraryNotFound)
        gpus = tuple(_list_through_driver())
        return Findings(gpus, problem=None if gpus or absent else f"NVML says: {error}")
    unlike = len({(gpu.name, gpu.memory) for gpu in found.gpus}) > 1
    if unlike or any(gpu.memory is None and gpu.slices is None for gpu in found.gpus):
        return replace(found, gpus=_completed_by_driver(found.gpus))
    return found


def read(gpu: Gpu) -> Reading:
    handle = optional("nvmlDeviceGetHandleByUUID", gpu.uuid)
    rates = handle and optional("nvmlDeviceGetUtilizationRates", handle)
    memory = handle and optional("nvmlDeviceGetMemoryInfo", handle)
    return Reading(getattr(rates, "gpu", None), getattr(memory, "used", None))


def processes_using(uuid: str) -> set[int]:
    """The pids that hold memory on a device, as far as NVML will say."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError), _nvml():
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        return {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
    return set()


def is_lost(gpu: Gpu) -> bool:
    """Whether the GPU has fallen off the bus."""
    import pynvml

    try:
        with _nvml():
            pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(gpu.index))
    except pynvml.NVMLError as error:
        return isinstance(error, pynvml.NVMLError_GpuIsLost)
    return False


def mps_is_running() -> bool:
    pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps"
    return os.path.exists(os.path.join(pipes, "control"))


def _list_through_nvml() -> Findings:
    gpus, lost = [], {}
    with _nvml() as nvml:
        for index in range(nvml.nvmlDeviceGetCount()):
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                gpus.append(_describe_gpu(handle, index, nvml.nvmlDeviceGetUUID(handle)))
            except nvml.NVMLError as error:
                lost[index] = str(error)
    return Findings(tuple(gpus), lost, None if gpus else "the NVIDIA driver reports no usable GPU")


def _describe_gpu(handle: Any, index: int, uuid: str) -> Gpu:
    words = optional(
        "nvmlDeviceGetCpuAffinity", handle, os.sysconf("SC_NPROCESSORS_CONF") // 64 + 1
    )
    gpu = Gpu(
        index=index,
        uuid=uuid,
        name=optional("nvmlDeviceGetName", handle) or "NVIDIA GPU",
        memory=_total_memory(handle),
        cpus=tuple(64 * i + n for i, w in enumerate(words or ()) for n in range(64) if w >> n & 1),
        compute_mode=_COMPUTE_MODES.get(optional("nvmlDeviceGetComputeMode", handle), "default"),
    )
    mig_mode = optional("nvmlDeviceGetMigMode", handle)
    return replace(gpu, slices=tuple(_slices(handle, gpu))) if mig_mode and mig_mode[0] else gpu


def _slices(parent_handle: Any, parent: Gpu) -> Iterator[Gpu]:
    for position in range(optional("nvmlDeviceGetMaxMigDeviceCount", parent_handle) or 0):
        handle = optional("nvmlDeviceGetMigDeviceHandleByIndex", parent_handle, position)
        if handle is None or not (uuid := optional("nvmlDeviceGetUUID", handle)):
            continue
        ids = [optional(f"nvmlDeviceGet{kind}InstanceId", handle) for kind in ("Gpu", "Compute")]
        yield replace(
            parent,
            uuid=uuid,
            name=optional("nvmlDeviceGetName", handle) or f"{parent.name} MIG",
            memory=_total_memory(handle),
            slice_index=position,
            instance_ids=None if None in ids else f"{ids[0]}/{ids[1]}",
        )


def _total_memory(handle: Any) -> int | None:
    info = optional("nvmlDeviceGetMemoryInfo", handle)
    return int(info.total) if info is not None and info.total else None


def _ask_driver(mask: str | None = None) -> list[dict[str, Any]]:
    """The devices that CUDA offers, fastest first, as a child process sees them."""
    env = {**os.environ, "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}
    env["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
    env.pop("CUDA_VISIBLE_DEVICES", None)
    if mask is not None:
        env["CUDA_VISIBLE_DEVICES"] = mask
    try:
        child = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("cuda_listing.py"))],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=DRIVER_QUERY_SECONDS,
            check=True,
        )
        return list(json.loads(child.stdout.splitlines()[-1]))
    except (subprocess.SubprocessError, OSError, ValueError, IndexError):
        return []


def _completed_by_driver(gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    if any(gpu.slices for gpu in gpus):
        # A process that sees a slice sees nothing else, so ask for one index at a time.
        answers = [next(iter(_ask_driver(str(n))), None) for n in range(len(gpus))]
    else:
        answers = list(_ask_driver())
    by_uuid = {answer["uuid"]: (rank, answer) for rank, answer in enumerate(answers) if answer}
    unclaimed = (n for n in range(2 * len(gpus)) if n >= len(answers) or not answers[n])
    completed = []
    for gpu in gpus:
        names = [device.bare_uuid for device in (gpu, *gpu.devices)]
        rank, answer = next((by_uuid[n] for n in names if n in by_uuid), (None, {}))
        completed.append(
            replace(
                gpu,
                speed_rank=next(unclaimed) if rank is None else rank,
                memory=gpu.memory or (answer.get("memory") if gpu.slices is None else None),
                unified=answer.get("unified", False),
            )
        )
    return tuple(completed)


def _list_through_driver() -> Iterator[Gpu]:
    if not cuda_driver.is_installed():  # Asking saves CPU hosts a child.
        return
    by_bus = sorted(enumerate(_ask_driver()), key=lambda ranked: ranked[1]["bus"])
    for index, (rank, answer) in enumerate(by_bus):
        try:
            near = Path("/sys/bus/pci/devices", answer["bus"], "local_cpulist").read_text()
        except OSError:
            near = ""
        yield Gpu(
            index=index,
            uuid=f"{'MIG' if ' MIG ' in answer['name'] else 'GPU'}-{answer['uuid']}",
            name=answer["name"],
            memory=answer["memory"],
            cpus=cpu_list(near),
            compute_mode=_COMPUTE_MODES.get(answer["compute_mode"], "default"),
            unified=answer["unified"],
            speed_rank=rank,
        )
