"""`dask rig`. Every `dask` command imports this, so it stands outside the package.

Importing `dask_rig` patches cloudpickle and Dask's client, which a plain `dask worker` must not
get just because dask-rig is installed.
"""

from typing import Any

import click


class _Deferred(click.Command):
    def make_context(self, *arguments: Any, **keywords: Any) -> click.Context:
        from dask_rig import cli

        return cli.main.make_context(*arguments, **keywords)


main = _Deferred("rig", help="Turn this machine into the right Dask workers.")
