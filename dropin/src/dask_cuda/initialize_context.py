"""The old name of `dask_cuda.initialize`. As a preload it makes a context without being asked."""

from dask_cuda.initialize import initialize, preload_command

__all__ = ["dask_setup", "initialize", "initialize_context"]

initialize_context = initialize
dask_setup = preload_command(creates_context=True)
