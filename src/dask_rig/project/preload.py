"""For a script's clients under `dask-rig run`, since the script may have added to `sys.path`."""

from distributed import Client

from dask_rig.project.sharing import share


async def dask_setup(client: Client) -> None:
    assert client.scheduler is not None
    await share(client.scheduler)
