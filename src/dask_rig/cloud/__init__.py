"""Clusters of cloud VMs, with many workers on each. See docs/cloud.md.

Each class loads on first use, since each provider needs packages of its own.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dask_rig.errors import missing_extra

if TYPE_CHECKING:
    from dask_rig.cloud.aws import EC2Cluster
    from dask_rig.cloud.azure import AzureVMCluster
    from dask_rig.cloud.gcp import GCPCluster

__all__ = ["AzureVMCluster", "EC2Cluster", "GCPCluster"]

_PROVIDERS = {"EC2Cluster": "aws", "GCPCluster": "gcp", "AzureVMCluster": "azure"}


def __getattr__(name: str) -> Any:
    if (provider := _PROVIDERS.get(name)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{provider}"), name)
    except ImportError as error:
        raise missing_extra(name, f"dask-cloudprovider[{provider}]", provider) from error
