"""What `dask-rig run` loads into its script's clients.

With dask_rig imported the script's definitions travel, and with its store, device arrays.
"""

import logging

import dask_rig.store  # noqa: F401

# It would say three lines about each preload, in the script's output.
logging.getLogger("distributed.preloading").setLevel(logging.WARNING)
