"""The helpers that dask-cuda keeps under this name."""

from dask_cuda.utils.clients import all_to_all, wait_workers
from dask_cuda.utils.configuration import (
    get_cluster_configuration,
    get_scheduler_configuration,
    get_worker_config,
    print_cluster_config,
)
from dask_cuda.utils.devices import (
    get_cpu_affinity,
    get_cpu_count,
    get_device_total_memory,
    get_gpu_count,
    get_gpu_count_mig,
    get_gpu_handle,
    get_gpu_uuid,
    get_n_gpus,
    has_device_memory_resource,
    unpack_bitmask,
)
from dask_cuda.utils.masks import (
    cuda_visible_devices,
    nvml_device_index,
    parse_cuda_visible_device,
)
from dask_cuda.utils.memory import (
    get_rmm_device_memory_usage,
    get_rmm_log_file_name,
    parse_device_bytes,
    parse_device_memory_limit,
)
from dask_cuda.utils.ucx import get_preload_options, get_ucx_config

__all__ = [
    "all_to_all",
    "cuda_visible_devices",
    "get_cluster_configuration",
    "get_cpu_affinity",
    "get_cpu_count",
    "get_device_total_memory",
    "get_gpu_count",
    "get_gpu_count_mig",
    "get_gpu_handle",
    "get_gpu_uuid",
    "get_n_gpus",
    "get_preload_options",
    "get_rmm_device_memory_usage",
    "get_rmm_log_file_name",
    "get_scheduler_configuration",
    "get_ucx_config",
    "get_worker_config",
    "has_device_memory_resource",
    "nvml_device_index",
    "parse_cuda_visible_device",
    "parse_device_bytes",
    "parse_device_memory_limit",
    "print_cluster_config",
    "unpack_bitmask",
    "wait_workers",
]
