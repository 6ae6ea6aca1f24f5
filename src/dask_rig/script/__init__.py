"""The user's script: running it, and getting its functions and classes to other processes."""

# Importing this imports `pickling` (see dask_rig/__init__.py), which must not be half imported.
import cloudpickle  # noqa: F401
