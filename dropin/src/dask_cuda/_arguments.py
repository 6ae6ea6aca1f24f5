"""Where dask-cuda reads the two classes' arguments differently from dask-rig."""

import importlib.util
import warnings
from typing import Any

import dask.config

from dask_cuda.device_host_file import StoreViews
from dask_rig.errors import OptionError, RigWarning

_RENAMED = {"ip": "host", "bokeh_prefix": "dashboard_prefix"}


class MissingCudfError(OptionError, ModuleNotFoundError):
    """Also what dask-cuda raises."""


def adjusted(given: dict[str, Any], counts: tuple[str, ...]) -> dict[str, Any]:
    """`counts` name what must be 1 or more, where dask-rig gives 0 and below a meaning."""
    for name in counts:
        # Not text, since `dask ssh` sends --nthreads 0 to mean automatic.
        if isinstance(count := given.get(name), int | float) and count < 1:
            raise OptionError(f"{name} must be 1 or more, not {count}")
    if given.get("enable_cudf_spill") and importlib.util.find_spec("cudf") is None:
        raise MissingCudfError(
            "enable_cudf_spill needs cudf, which is not installed; install cudf-cu13 (or -cu12), "
            "or drop the option"
        )
    given = dict(given)
    for old, new in _RENAMED.items():
        if (value := given.pop(old, None)) is not None:
            given[new] = value
    given.pop("start", None)  # LocalCluster ignores it too.
    if given.pop("reconnect", False):
        text = "reconnect has no effect: Dask dropped it, and workers stop with their scheduler"
        warnings.warn(text, RigWarning, stacklevel=4)
    if dask.config.get("jit-unspill-compatibility-mode", False):
        given["jit_unspill"] = False  # Tasks get real values, which is all that the mode means.
    plugins = given.get("plugins") or (given.get("worker_kwargs") or {}).get("plugins") or ()
    given["plugins"] = (StoreViews(), *plugins)
    return given
