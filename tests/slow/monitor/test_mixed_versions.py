"""A launcher whose scheduler has another version of dask-rig."""

import pytest

from dask_rig import __version__, extension


@pytest.mark.filterwarnings("ignore:the workers of .* did not start")
def test_the_worker_command_stops_and_status_still_works(scheduler, commands):
    scheduler.set_metadata(extension.NAME, {"version": "9.0", "parts": ["dask-rig-status"]})
    address = scheduler.scheduler.address
    flags = ["--gpus", "none", "--n-workers", "1", "--host", "127.0.0.1", "--no-dashboard"]
    done = commands.rig("worker", address, *flags)
    assert done.returncode == 1 and not scheduler.nthreads()
    assert f"has dask-rig {__version__}, and the scheduler has 9.0; install" in done.stderr
    assert "no workers" in commands.rig("status", address).stdout
