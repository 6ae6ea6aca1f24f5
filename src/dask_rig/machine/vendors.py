"""Finding GPUs, and asking about one, whoever made them."""

from pathlib import Path

from dask_rig.machine import amd, nvidia
from dask_rig.machine.records import Findings, Gpu, Reading


def find_gpus(root: Path) -> Findings:
    """A host counts as one vendor's, since CUDA_VISIBLE_DEVICES would address both."""
    found = nvidia.find_gpus()
    if found.gpus or found.lost:
        return found
    others = amd.find_gpus(root)
    # A laptop's integrated graphics must not hide why its NVIDIA GPU is missing.
    return found if found.problem and all(gpu.integrated for gpu in others.gpus) else others


def read(gpu: Gpu) -> Reading:
    """For an NVIDIA GPU, NVML must have been started."""
    return amd.read(gpu) if gpu.vendor == "amd" else nvidia.read(gpu)


def is_lost(gpu: Gpu) -> bool:
    return amd.is_lost(gpu) if gpu.vendor == "amd" else nvidia.is_lost(gpu)


def processes_using(gpu: Gpu) -> set[int]:
    return amd.processes_using(gpu) if gpu.vendor == "amd" else nvidia.processes_using(gpu.uuid)
