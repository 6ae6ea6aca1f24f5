"""The classes that take dask-cuda's arguments and defaults. Both need a GPU."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar

from dask_rig.deploy.host import RigWorker
from dask_rig.deploy.local import LocalRigCluster
from dask_rig.errors import OptionError
from dask_rig.machine import Gpu, Machine
from dask_rig.machine.mask import cuda_order
from dask_rig.options import Options
from dask_rig.planning import Plan, Slot
from dask_rig.planning.devices import Devices
from dask_rig.planning.records import Name, counted

_DEFAULTS = {"visibility": "all"}


class _Default(str):
    """A default that the signature shows, but that Dask's config may replace."""


_AUTO, _DEFAULT = _Default("auto"), _Default("default")


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if not isinstance(value, _Default)}


def _require_a_gpu_each(machine: Machine, options: Options) -> None:
    chosen = Devices(machine, options).choose(options.gpus or "all")
    if not chosen:
        raise OptionError("the CUDA classes need a GPU; use LocalRigCluster or RigWorker")
    if (options.n_workers or 0) > len(chosen) and not options.workers_per_gpu:
        raise OptionError(
            f"n_workers={options.n_workers} is more than the {counted(len(chosen), 'GPU')} "
            "available; to share them, give workers_per_gpu"
        )


class LocalCUDACluster(LocalRigCluster):
    """LocalRigCluster with dask-cuda's signature.

    Each worker sees every GPU with its own first, and is named after its device.
    """

    _defaults: ClassVar[Mapping[str, Any]] = _DEFAULTS

    def __init__(
        self,
        CUDA_VISIBLE_DEVICES: Any = None,
        n_workers: int | None = None,
        threads_per_worker: int | None = None,
        memory_limit: Any = _AUTO,
        device_memory_limit: Any = _DEFAULT,
        **options: Any,
    ) -> None:
        given = _given(
            CUDA_VISIBLE_DEVICES=CUDA_VISIBLE_DEVICES,
            threads_per_worker=threads_per_worker,
            memory_limit=memory_limit,
            device_memory_limit=device_memory_limit,
        )
        super().__init__(n_workers, **given, **options)

    def _check(self, machine: Machine, options: Options) -> None:
        super()._check(machine, options)
        _require_a_gpu_each(machine, options)
        self._devices = Devices(machine, options)

    def _name_slots(self, plan: Plan) -> list[Slot]:
        slots = super()._name_slots(plan)
        uses = Counter(gpu for slot in slots for gpu in slot.gpus)
        return [
            dataclasses.replace(slot, name=self._mask_entry(slot.gpus[0]))
            if [uses[gpu] for gpu in slot.gpus] == [1] and slot.options.name is None
            else slot
            for slot in slots
        ]

    def _mask_entry(self, gpu: Gpu) -> Name:
        """How the caller's own CUDA_VISIBLE_DEVICES would name it."""
        if self._devices.by_uuid or gpu.is_slice:
            return gpu.uuid
        return cuda_order(self.machine).index(gpu)

    @property
    def cuda_visible_devices(self) -> list[Name]:
        """The GPUs that this cluster may use, as indices or UUIDs."""
        return [self._mask_entry(gpu) for gpu in self._devices.choose(self.options.gpus)]

    @property
    def host_memory_limit(self) -> int | None:
        """Each worker's, in bytes."""
        return self._slots[0].memory_limit

    memory_limit = host_memory_limit

    @property
    def device_memory_limit(self) -> int | None:
        """The first worker's, in bytes. On unlike cards, `slots` has each one's."""
        return self._slots[0].device_memory_limit


class CUDAWorker(RigWorker):
    """RigWorker with dask-cuda's signature. Each worker sees every GPU with its own first."""

    _defaults: ClassVar[Mapping[str, Any]] = _DEFAULTS

    def __init__(
        self,
        scheduler: Any = None,
        host: str | None = None,
        listen_address: str | None = None,
        contact_address: str | None = None,
        nthreads: int | None = None,
        name: str | None = None,
        memory_limit: Any = _AUTO,
        device_memory_limit: Any = _DEFAULT,
        **options: Any,
    ) -> None:
        given = _given(
            host=host,
            listen_address=listen_address,
            contact_address=contact_address,
            nthreads=nthreads,
            name=name,
            memory_limit=memory_limit,
            device_memory_limit=device_memory_limit,
        )
        super().__init__(scheduler, **given, **options)

    def _check(self, machine: Machine, options: Options) -> None:
        super()._check(machine, options)
        _require_a_gpu_each(machine, options)
