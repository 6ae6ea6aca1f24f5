"""A cluster over hosts that you can reach by SSH. See docs/ssh.md."""

from dask_rig.errors import missing_extra

try:
    import asyncssh  # noqa: F401
except ImportError as error:
    raise missing_extra("starting workers over SSH", "asyncssh", "ssh") from error

from dask_rig.ssh.cluster import SSHCluster
from dask_rig.ssh.hosts import read_hostfile

__all__ = ["SSHCluster", "read_hostfile"]
