"""Work that every worker would repeat on starting, done once in the template."""

import contextlib
import importlib

import dask.config
from distributed.versions import get_versions


def warm_up() -> None:
    get_versions()
    routes = dask.config.get("distributed.worker.http.routes")
    # Routes of the user's own are not known to survive a fork.
    for module in (route for route in routes if route.startswith("distributed.")):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
