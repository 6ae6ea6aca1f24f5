"""Every undocumented name of dask-cloudprovider, and of distributed, that the clouds rely on."""

import importlib
from typing import Any

import dask.config
from distributed import Scheduler


def load_config() -> None:
    """Importing it adds its defaults to Dask's config."""
    importlib.import_module("dask_cloudprovider")


def read_config(key: str) -> tuple[Any, bool]:
    """A value under `cloudprovider`, and whether that is still dask-cloudprovider's default."""
    key = f"cloudprovider.{key}"
    value = dask.config.get(key, None)
    defaults = (dask.config.get(key, None, dict(each)) for each in dask.config.defaults)
    return value, value in defaults


def default_azure_subscription() -> str:
    from dask_cloudprovider.azure.utils import _get_default_subscription

    return str(_get_default_subscription())


def has_outside_client(scheduler: Scheduler) -> bool:
    """One that a task opened stays for as long as its worker does."""
    return any(not name.startswith("Client-worker-") for name in scheduler.client_comms)


def task_progress(scheduler: Scheduler) -> int:
    """It changes whenever any task does."""
    return scheduler.transition_counter
