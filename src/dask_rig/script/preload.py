"""What `dask-rig run` loads into its script's clients.

With dask_rig imported the script's definitions travel, and with its store, device arrays.
"""

import dask_rig.store  # noqa: F401
