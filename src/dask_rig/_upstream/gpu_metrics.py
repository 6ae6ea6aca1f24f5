"""Which GPU Dask's system monitor reads, if any."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace

import distributed.system_monitor
import pynvml
from distributed.diagnostics import nvml

from dask_rig._upstream import patches

Figures = Callable[[], Mapping[str, object]]


def _start_nvml_if_possible() -> None:
    """distributed expects three of NVML's errors, and not, say, a driver version mismatch."""
    try:
        nvml.init_once()
    except pynvml.NVMLError:
        nvml.NVML_STATE = nvml.NVMLState.DISABLED_LIBRARY_NOT_FOUND


@contextlib.contextmanager
def servers_without_gpu_metrics() -> Iterator[None]:
    """Schedulers and nannies made inside watch no GPU.

    Dask's own switch would disable NVML for good, and the dashboard's GPU page with it.
    """
    no_gpus = SimpleNamespace(device_get_count=lambda: 0)
    patches.apply(patches.NO_GPU_METRICS, distributed.system_monitor, nvml=lambda _: no_gpus)
    try:
        _start_nvml_if_possible()
        yield
    finally:
        patches.apply(patches.NO_GPU_METRICS, distributed.system_monitor, nvml=lambda own: own)


def report_no_gpu() -> None:
    """For a CPU worker: distributed reads an empty mask as GPU 0."""
    patches.apply(patches.GPU_METRICS, nvml, NVML_STATE=lambda _: nvml.NVMLState.DISABLED_CONFIG)


def report_gpu(identity: Figures, readings: Figures) -> None:
    """Make this process's GPU metrics come from these two functions."""
    patches.apply(
        patches.GPU_METRICS, nvml, one_time=lambda _: identity, real_time=lambda _: readings
    )
    _start_nvml_if_possible()
