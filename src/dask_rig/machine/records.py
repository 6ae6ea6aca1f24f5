"""Frozen descriptions of a host and its devices."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

ComputeMode = Literal["default", "exclusive_process", "prohibited"]


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A whole GPU, or a MIG slice of one."""

    #: As nvidia-smi shows it. A slice has its parent's.
    index: int
    uuid: str
    name: str = "GPU"
    #: Bytes, or None if unknown.
    memory: int | None = None
    #: The nearby CPUs, granted or not. Empty if unknown.
    cpus: tuple[int, ...] = ()
    compute_mode: ComputeMode = "default"
    #: Whether its memory is the host's.
    unified: bool = False
    #: Its place in CUDA's default, fastest-first order. None if that is the PCI order.
    speed_rank: int | None = None
    #: The slices of a GPU in MIG mode; None when that mode is off.
    slices: "tuple[Gpu, ...] | None" = None
    #: For a slice: its place on the parent, and its GPU and compute instance ids as "1/0".
    slice_index: int | None = None
    instance_ids: str | None = None

    @property
    def is_slice(self) -> bool:
        return self.slice_index is not None

    @property
    def devices(self) -> "tuple[Gpu, ...]":
        """What workers can be put on: the slices in MIG mode, else the GPU itself."""
        return (self,) if self.slices is None else self.slices

    @property
    def label(self) -> str:
        return f"{self.index}-mig{self.slice_index}" if self.is_slice else str(self.index)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A host as one process finds it."""

    hostname: str = "host"
    #: The CPUs we may run on.
    cpus: tuple[int, ...]
    #: How many cores' worth we may use, by who says so.
    cpu_limits: Mapping[str, float] = field(default_factory=dict)
    #: Bytes of RAM.
    memory: int
    #: How many of them we may use, by who says so.
    memory_limits: Mapping[str, int] = field(default_factory=dict)
    #: Working GPUs in PCI order, whether the mask hides them or not.
    gpus: tuple[Gpu, ...] = ()
    #: Why a GPU that the driver counts cannot be used, by index.
    lost_gpus: Mapping[int, str] = field(default_factory=dict)
    #: Why an installed NVIDIA driver offers no GPU.
    driver_problem: str | None = None
    #: The inherited CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER.
    mask: str | None = None
    device_order: str | None = None
    #: The network interface of each InfiniBand adapter that has one.
    infiniband: Mapping[str, str] = field(default_factory=dict)
    #: Whether an MPS daemon stands between processes and GPUs.
    mps: bool = False

    @property
    def cores(self) -> int:
        return max(1, math.ceil(min([len(self.cpus), *self.cpu_limits.values()])))

    @property
    def usable_memory(self) -> int:
        return min([self.memory, *self.memory_limits.values()])
