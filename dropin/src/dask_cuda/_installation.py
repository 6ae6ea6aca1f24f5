"""What pip cannot check for this distribution: that dask-rig is there, and dask-cuda is not."""

import importlib.util
import warnings
from pathlib import Path


def check_installation() -> None:
    if importlib.util.find_spec("dask_rig") is None:
        raise ModuleNotFoundError(
            "this dask_cuda is dask-rig-dropin, and dask-rig is not installed; run "
            "`pip install .` in the clone that it came from (not by name: it is on no index)",
            name="dask_rig",
        )
    if any(Path(__file__).parent.parent.glob("dask_cuda-*.dist-info")):
        warnings.warn(
            "dask-rig-dropin was installed over dask-cuda, and their files are mixed; run "
            "`pip uninstall dask-cuda dask-rig-dropin`, then install the one that you want",
            stacklevel=3,
        )
