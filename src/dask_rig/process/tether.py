"""The old name of `ssh_session`."""

from dask_rig.process.ssh_session import ANSWER as ANSWER
