"""`python -m dask_cuda.cli` is the worker command, for launchers that take a module."""

from dask_cuda.cli.dask_cuda_worker import main

main()
