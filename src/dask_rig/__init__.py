"""Turn any machine into the right set of Dask workers, and look after them.

Names load on first use, so that importing this package costs nothing.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from dask_rig.import_hooks import when_imported

if TYPE_CHECKING:
    from dask_rig import gang
    from dask_rig.deploy.cuda import CUDAWorker, LocalCUDACluster
    from dask_rig.deploy.host import RigWorker
    from dask_rig.deploy.local import LocalRigCluster
    from dask_rig.detached.connection import connect
    from dask_rig.errors import (
        DeviceMemoryError,
        LaunchError,
        NoGpuError,
        OptionError,
        RigError,
        RigWarning,
        RunError,
        StepCrashError,
        StepTimeoutError,
        TooManyBadRowsError,
        WriteError,
    )
    from dask_rig.machine import Gpu, Machine, probe
    from dask_rig.options import Options
    from dask_rig.pipeline.bad_rows import BadRow
    from dask_rig.pipeline.mapping import map_batches
    from dask_rig.pipeline.tiles.api import map_tiles
    from dask_rig.planning import Plan, Slot, plan
    from dask_rig.worker.current import here
    from dask_rig.writing.api import write
    from dask_rig.writing.report import WriteReport, bad_rows, read_report

__version__ = "0.2.0"

__all__ = [
    "BadRow",
    "CUDAWorker",
    "DeviceMemoryError",
    "Gpu",
    "LaunchError",
    "LocalCUDACluster",
    "LocalRigCluster",
    "Machine",
    "NoGpuError",
    "OptionError",
    "Options",
    "Plan",
    "RigError",
    "RigWarning",
    "RigWorker",
    "RunError",
    "Slot",
    "StepCrashError",
    "StepTimeoutError",
    "TooManyBadRowsError",
    "WriteError",
    "WriteReport",
    "bad_rows",
    "connect",
    "gang",
    "here",
    "map_batches",
    "map_tiles",
    "plan",
    "probe",
    "read_report",
    "write",
]

_NAMES_BY_MODULE = {
    "deploy.cuda": ("CUDAWorker", "LocalCUDACluster"),
    "deploy.host": ("RigWorker",),
    "deploy.local": ("LocalRigCluster",),
    "detached.connection": ("connect",),
    "errors": (
        "DeviceMemoryError",
        "LaunchError",
        "NoGpuError",
        "OptionError",
        "RigError",
        "RigWarning",
        "RunError",
        "StepCrashError",
        "StepTimeoutError",
        "TooManyBadRowsError",
        "WriteError",
    ),
    "machine": ("Gpu", "Machine", "probe"),
    "options": ("Options",),
    "pipeline.bad_rows": ("BadRow",),
    "pipeline.mapping": ("map_batches",),
    "pipeline.tiles.api": ("map_tiles",),
    "planning": ("Plan", "Slot", "plan"),
    "worker.current": ("here",),
    "writing.api": ("write",),
    "writing.report": ("WriteReport", "bad_rows", "read_report"),
}


def __getattr__(name: str) -> Any:
    if name == "gang":
        return importlib.import_module("dask_rig.gang")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            if module.startswith("deploy.") and sys.platform != "linux":
                raise ImportError(importlib.import_module("dask_rig.errors").needs_linux(name))
            if module.startswith("deploy.") and "distributed" not in sys.modules:
                # Let the template import distributed while this process does.
                importlib.import_module("dask_rig.launch.prestart").start_spare()
            return getattr(importlib.import_module(f"dask_rig.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _when_imported(library: str, module: str, function: str) -> None:
    when_imported(library, lambda: getattr(importlib.import_module(module), function)())


# Whichever cluster this program connects to, its tasks must take the script's definitions along.
_when_imported("cloudpickle", "dask_rig.script.pickling", "patch_cloudpickle")
_when_imported("distributed", "dask_rig.script.client", "patch_distributed")
