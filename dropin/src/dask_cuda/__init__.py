"""dask-cuda's names, on dask-rig.

Names load on first use, because `dask` imports this package on every call.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from dask_cuda._installation import check_installation

if TYPE_CHECKING:
    from dask_cuda.cuda_worker import CUDAWorker
    from dask_cuda.local_cuda_cluster import LocalCUDACluster

#: The release of dask-cuda whose interface this is, for programs that compare versions.
__version__ = "26.10.00+dask.rig"
__git_commit__ = ""

__all__ = ["CUDAWorker", "LocalCUDACluster"]

_MODULES = {"CUDAWorker": "cuda_worker", "LocalCUDACluster": "local_cuda_cluster"}

check_installation()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"dask_cuda.{_MODULES[name]}"), name)
    if name.isidentifier() and importlib.util.find_spec(f"dask_cuda.{name}"):
        return importlib.import_module(f"dask_cuda.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
