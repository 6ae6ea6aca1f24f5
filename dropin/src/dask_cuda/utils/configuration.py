"""A running cluster's settings, under the keys that dask-cuda reports them by."""

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any

import dask.config
from dask.utils import format_bytes
from distributed import Client, Worker

from dask_cuda.device_host_file import StoreViews
from dask_rig import Options, here
from dask_rig.errors import printable
from dask_rig.store import Store
from dask_rig.worker import current

_MEMORY_SETTINGS = ("limit", "pause_fraction", "spill_fraction", "target_fraction")
_SIZES = ("memory_limit", "device-memory-limit", "initial_pool_size", "maximum_pool_size")
# A shorter value, such as "1", would be found in any text.
_SHORTEST_TOKEN = 6


def get_worker_config(dask_worker: Worker) -> dict[str, Any]:
    config: dict[str, Any] = {}
    if options := current.options:
        config.update(_as_plugins(options))
    secrets = [str(value) for value in ((options and options.env) or {}).values()]
    for plugin in dask_worker.plugins.values():
        if not isinstance(plugin, StoreViews):
            config[f"[plugin] {type(plugin).__name__}"] = _hiding(secrets, _settings_of(plugin))
    for name in _MEMORY_SETTINGS:
        config[f"memory_{name}"] = getattr(dask_worker.memory_manager, f"memory_{name}")
    if isinstance(store := dask_worker.data, Store) and store.tiers.limits.device < math.inf:
        config["device-memory-limit"] = store.tiers.limits.device
    config["protocol"] = dask_worker.scheduler.address.partition("://")[0]
    if config["protocol"].startswith("ucx"):
        config["ucx-transports"] = __import__("ucxx").get_active_transports()
    config["distributed.comm.timeouts"] = dask.config.get("distributed.comm.timeouts")
    return config


def _as_plugins(options: Options) -> dict[str, Any]:
    """dask-rig sets these up before the worker exists, where dask-cuda has plugins."""
    slot, libraries = here(), options.rmm_allocator_external_lib_list
    return {
        "[plugin] CPUAffinity": {"cores": list(slot.cpus)},
        "[plugin] PreImport": {"libraries": list(options.pre_import or ())},
        "[plugin] CUDFSetup": {
            "spill": options.enable_cudf_spill,
            "spill_stats": options.cudf_spill_stats,
        },
        "[plugin] RMMSetup": {
            "initial_pool_size": slot.rmm_pool_size,
            "maximum_pool_size": slot.rmm_maximum_pool_size,
            "managed_memory": options.rmm_managed_memory,
            "async_alloc": options.rmm_async,
            "release_threshold": slot.rmm_release_threshold,
            "logging": options.rmm_log_directory is not None,
            "log_directory": options.rmm_log_directory,
            "rmm_track_allocations": options.rmm_track_allocations,
            "external_lib_list": libraries and list(libraries),
        },
    }


def _settings_of(plugin: object) -> dict[str, Any]:
    """Its public attributes that are plain values."""
    settings = {}
    for name, value in getattr(plugin, "__dict__", {}).items():
        with contextlib.suppress(TypeError, ValueError):
            if not name.startswith("_") and json.dumps(value):
                settings[name] = value
    return settings


def _hiding(secrets: list[str], value: Any) -> Any:
    """A plugin may have kept a token that was given in `env=`, perhaps inside a URL or header."""
    if isinstance(value, dict):
        return {key: _hiding(secrets, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        items = [_hiding(secrets, each) for each in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str):
        for secret in filter(None, secrets):
            if value == secret or len(secret) >= _SHORTEST_TOKEN:
                value = value.replace(secret, "<hidden>")
    return value


async def get_scheduler_configuration(client: Client) -> dict[str, Any]:
    # Nested, so that it travels by value to a scheduler that has only Dask.
    def read(dask_scheduler: Any) -> dict[str, Any]:
        return {
            "distributed.scheduler.worker-ttl": dask_scheduler.worker_ttl,
            "active-extensions": list(dask_scheduler.extensions),
        }

    return dict(await client.run_on_scheduler(read))


async def settings_of_cluster(client: Client) -> dict[str, Any]:
    config = await get_scheduler_configuration(client)
    assert client.scheduler is not None
    if workers := (await client.scheduler.identity(n_workers=-1))["workers"]:
        # A GPU worker's, if there is one.
        asked = max(workers, key=lambda address: "GPU" in workers[address]["resources"])
        config.update((await client.run(get_worker_config, workers=[asked]))[asked])
        config["nworkers"] = len(workers)
        config["nthreads"] = sum(worker["nthreads"] for worker in workers.values())
    return config


def get_cluster_configuration(client: Client) -> Any:
    """The scheduler's settings, one worker's, and the numbers of workers and threads."""
    return client.sync(settings_of_cluster, client)


def print_cluster_config(client: Client) -> None:
    if client.asynchronous:
        raise TypeError("this needs a blocking client; await get_cluster_configuration instead")
    print_settings(get_cluster_configuration(client))


def print_settings(settings: Mapping[str, Any]) -> None:
    from rich.console import Console

    table = _table(settings)
    table.title, table.show_header, table.show_edge = "Dask Cluster Configuration", True, True
    Console().print(table)


def _table(settings: Mapping[str, Any]) -> Any:
    from rich.table import Table
    from rich.text import Text

    def text(value: object) -> Text:
        """So that "[plugin]" is not read as markup, nor a worker's words as escape codes."""
        return Text(printable(str(value)))

    table = Table(show_header=False, show_edge=False)
    for heading in ("Parameter", "Value"):
        table.add_column(heading, overflow="fold")
    for name, value in sorted(settings.items(), key=lambda item: str(item[0])):
        if name in _SIZES and isinstance(value, int):
            value = format_bytes(value)
        shown = _table(value) if isinstance(value, Mapping) and value else text(value)
        table.add_row(text(name), shown)
    return table
