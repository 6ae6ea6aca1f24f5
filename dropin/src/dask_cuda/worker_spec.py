"""`worker_spec`: dask-rig's plan, as Dask's own nannies for a `SpecCluster`."""

import warnings
from typing import Any

from distributed import Nanny

from dask_cuda.device_host_file import DeviceHostFile
from dask_cuda.initialize import initialize
from dask_cuda.plugins import CPUAffinity
from dask_rig import Options, RigWarning, plan, probe
from dask_rig.deploy.cuda import mask_entry
from dask_rig.errors import TransportError
from dask_rig.planning.devices import Devices


def worker_spec(
    interface: str | None = None,
    protocol: str | None = None,
    dashboard_address: str | None = ":8787",
    threads_per_worker: int = 1,
    silence_logs: bool | int = True,
    CUDA_VISIBLE_DEVICES: Any = None,
    enable_tcp_over_ucx: bool = False,
    enable_infiniband: bool = False,
    enable_nvlink: bool = False,
    **kwargs: Any,
) -> dict[str | int, dict[str, Any]]:
    """One entry for each visible GPU, under its index or UUID."""
    transports = (enable_tcp_over_ucx, enable_infiniband, enable_nvlink)
    if any(transports) and protocol != "ucx":
        raise TransportError(f"UCX's transports need protocol='ucx', not {protocol!r}")
    if kwargs:
        warnings.warn(f"worker_spec ignores {', '.join(kwargs)}", RigWarning, stacklevel=2)
    options = Options(
        gpus="all",
        visibility="all",
        nthreads=threads_per_worker,
        CUDA_VISIBLE_DEVICES=CUDA_VISIBLE_DEVICES,
    )
    machine = probe()
    planned, devices = plan(machine, options), Devices(machine, options)
    for warning in planned.warnings:
        warnings.warn(warning, RigWarning, stacklevel=2)
    if any(transports):
        initialize(False, *transports)  # Nannies pass this process's config on to their workers.
    spec = {}
    for slot in planned:
        limits = {"device_memory_limit": slot.device_memory_limit}
        nanny_options = {
            "env": dict(slot.env),
            "interface": interface,
            "protocol": protocol,
            "nthreads": slot.nthreads,
            "memory_limit": slot.memory_limit,
            "resources": dict(slot.resources),
            "data": (DeviceHostFile, {**limits, "memory_limit": slot.memory_limit}),
            "dashboard_address": dashboard_address,
            "silence_logs": silence_logs,
            "plugins": [CPUAffinity(list(slot.cpus))],
            "preload": ["dask_cuda.initialize"],
            "preload_argv": ["--create-cuda-context"],
        }
        spec[mask_entry(devices, slot.gpus[0])] = {"cls": Nanny, "options": nanny_options}
    return spec
