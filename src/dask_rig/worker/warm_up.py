"""Work that every worker would repeat on starting, done once in the template."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator

import yaml

from dask_rig._upstream import patches


def warm_up() -> None:
    with _quick_yaml():
        import dask.config
        from distributed.versions import get_versions

    import tornado.platform.asyncio  # noqa: F401
    from tornado.routing import PathMatches

    from dask_rig.machine.description import gpu_from
    from dask_rig.options import Options
    from dask_rig.worker import entry, runner  # noqa: F401

    # The rest fills caches: of package metadata, of compiled patterns, and of checks.
    get_versions()
    gpu_from({"index": 0, "memory": 2**30, "cpus": [0]})
    Options()
    routes = dask.config.get("distributed.worker.http.routes")
    # Routes of the user's own are not known to survive a fork.
    for module in (route for route in routes if route.startswith("distributed.")):
        with contextlib.suppress(ImportError):
            for path, *_ in importlib.import_module(module).routes:
                PathMatches(path)
    for patch in patches.table().values():
        is_loaded = all(check.path.partition(":")[0] in sys.modules for check in patch.checks)
        if is_loaded and patch.where != "scheduler":
            patches.failure_of(patch)


@contextlib.contextmanager
def _quick_yaml() -> Iterator[None]:
    """Dask parses its defaults with PyYAML's slow loader: a twelfth of the whole import."""
    slow = yaml.safe_load
    if loader := getattr(yaml, "CSafeLoader", None):
        quick = functools.partial(yaml.load, Loader=loader)
        patches.apply(patches.QUICK_YAML, yaml, safe_load=lambda _: quick)
    try:
        yield
    finally:
        yaml.safe_load = slow
