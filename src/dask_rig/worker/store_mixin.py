"""The one class that joins the store to a worker, for what a `data=` mapping cannot do.

distributed reads its mapping on the event loop, where a slow load stalls heartbeats, and a
load that fails in a transfer hangs the task that waits for it. So each of its methods that
reads or writes values is handed to `Execution` or to the worker's transfers.
"""

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed import Worker
from distributed.comm.core import Comm

from dask_rig._upstream.distributed import Event
from dask_rig.machine import cuda_driver
from dask_rig.options import Options
from dask_rig.store import Store, serialization
from dask_rig.store.synchronization import activity
from dask_rig.transfer.cpu_transfers import CpuTransfers, Unwrapping
from dask_rig.transfer.endpoint import Endpoint
from dask_rig.transfer.gpu_transfers import GpuTransfers
from dask_rig.worker.execution import Execute, Execution
from dask_rig.worker.store_setup import connect_store
from dask_rig.worker.tasks import TaskGuard


class StoreMixin(Worker if TYPE_CHECKING else object):  # type: ignore[misc]
    """Goes in front of the user's worker class. `attach_store` finishes its construction.

    A CPU worker keeps Dask's own mapping, and only holds device values for its peers.
    """

    _rig_transfers: GpuTransfers | CpuTransfers
    _rig_execution: Execution | None = None
    _rig_on_cpu: CpuTransfers | None = None

    def attach_store(self, options: Options, guard: TaskGuard) -> None:
        if not isinstance(store := self.data, Store):
            self._rig_transfers = self._rig_on_cpu = CpuTransfers(self)
            return
        endpoint = Endpoint(self, store, guard.is_broken)
        self._rig_execution = Execution(endpoint, options)
        self._rig_transfers = GpuTransfers(endpoint, options)
        store.is_under_pressure = self._is_above_memory_target
        self.metrics["rig"] = lambda _: store.usage()
        connect_store(store)

    @property
    def data(self) -> Any:
        has_views = self._rig_on_cpu and self._rig_on_cpu.has_device_values
        return Unwrapping(super().data) if has_views else super().data

    def stop(self) -> None:
        if self._rig_execution:
            self.data.close()
        super().stop()

    def handle_comm(self, comm: Comm) -> Any:
        if self._rig_on_cpu:
            self._rig_on_cpu.watch_for_scatters(comm)
        return super().handle_comm(comm)

    def _is_above_memory_target(self) -> bool:
        manager = self.memory_manager
        fraction = manager.memory_target_fraction or manager.memory_spill_fraction
        return bool(self.monitor.get_process_memory() > (manager.memory_limit or 0) * fraction)

    async def execute(self, key: Key, *, stimulus_id: str) -> Event:
        execute: Execute = partial(super().execute, key, stimulus_id=stimulus_id)
        if self._rig_execution is None:
            return await execute()
        cuda_driver.relax_capture_mode()  # The event loop frees the values that are released.
        return await self._rig_execution.run(key, execute)

    async def run(
        self, comm: Comm, function: Any, args: Any = (), wait: bool = True, kwargs: Any = None
    ) -> Any:
        with activity.user_code(is_task=False):
            return await super().run(comm, function, args, wait, kwargs)

    async def plugin_add(self, *args: Any, **kwargs: Any) -> Any:
        with activity.user_code(is_task=False):
            return await super().plugin_add(*args, **kwargs)

    async def get_data(
        self, comm: Comm, keys: Collection[Key], who: str | None = None, serializers: Any = None
    ) -> Any:
        reply = partial(super().get_data, comm, who=who, serializers=serializers)
        return await self._rig_transfers.answer(keys, who, reply)

    async def gather_dep(
        self, worker: str, to_gather: Collection[Key], total_nbytes: int, *, stimulus_id: str
    ) -> Event:
        ask = partial(
            super().gather_dep, worker, total_nbytes=total_nbytes, stimulus_id=stimulus_id
        )
        return await self._rig_transfers.fetch(worker, to_gather, total_nbytes, ask)

    async def gather(self, who_has: dict[Key, list[str]]) -> Any:
        """For a rebalance, which ends in `update_data`."""
        with serialization.staying_packed():
            return await super().gather(who_has)

    def update_data(self, data: dict[Key, Any], stimulus_id: str | None = None) -> Any:
        return self._rig_transfers.accept(
            data, partial(super().update_data, stimulus_id=stimulus_id)
        )
