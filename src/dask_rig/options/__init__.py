"""Every option, declared once. Keywords, flags, config keys and docs derive from that."""

from dask_rig.options.declarations import DECLARATIONS, Declaration, Options
from dask_rig.options.resolve import resolve

__all__ = ["DECLARATIONS", "Declaration", "Options", "resolve"]
