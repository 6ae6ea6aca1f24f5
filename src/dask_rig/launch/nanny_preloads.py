"""Nanny preloads that are loaded before there is a nanny, since they may name the scheduler."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from dask_rig.errors import LaunchError
from dask_rig.options import Options
from dask_rig.options.resolve import canonical, merged

if TYPE_CHECKING:
    from distributed.preloading import PreloadManager

_NEEDED = {"nanny", "preload_nanny", "preload_nanny_argv", "scheduler_file"}


class EarlyPreloads(NamedTuple):
    """The first nanny with the same preloads takes these, so that none runs once too often."""

    options: Options
    loaded: "PreloadManager"

    def suit(self, options: Options) -> bool:
        return all(getattr(options, name) == getattr(self.options, name) for name in _NEEDED)


def load_early(given: Mapping[str, Any]) -> EarlyPreloads | None:
    """For workers that were given no address. Dask's nanny reads its config after its preloads."""
    import dask.config

    written = merged({key: given[key] for key in given if canonical(key)})
    options = Options(**{name: written[name] for name in written.keys() & _NEEDED})
    names, argv = options.preload_nanny, options.preload_nanny_argv
    if names is None:
        names = dask.config.get("distributed.nanny.preload", None)
    if not names or not options.nanny or options.scheduler_file:
        return None
    from distributed.preloading import process_preloads

    if argv is None:
        argv = dask.config.get("distributed.nanny.preload-argv")
    nobody: Any = None
    try:
        return EarlyPreloads(options, process_preloads(nobody, names, argv))
    except Exception as error:
        raise LaunchError(f"a nanny preload failed: {type(error).__name__}: {error}") from error
