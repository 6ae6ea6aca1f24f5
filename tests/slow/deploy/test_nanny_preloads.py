"""A nanny preload may put the scheduler's address in Dask's config, as with Dask's own nanny."""

import dask.config
import pytest
from support.clusters import workers

from dask_rig import LaunchError, RigWorker


@pytest.mark.parametrize("in_config", [False, True], ids=["keyword", "config, over an old address"])
def test_the_preload_names_the_scheduler_and_runs_once_for_each_nanny(
    scheduler, tmp_path, in_config
):
    log = tmp_path / "log"
    preload = f"""
import dask.config
dask.config.set(scheduler_address={scheduler.scheduler.address!r})
with open({str(log)!r}, "a") as file:
    print(__name__, file=file)
def dask_setup(nanny):
    with open({str(log)!r}, "a") as file:
        print(nanny.name, file=file)
"""
    config = {"scheduler-address": "tcp://127.0.0.1:1" if in_config else None}
    config["distributed.nanny.preload"] = [preload] * in_config
    options = {} if in_config else {"preload_nanny": [preload]}
    with dask.config.set(config), RigWorker(n_workers=2, name="vm", host="127.0.0.1", **options):
        assert set(workers(scheduler)) == {"vm-0", "vm-1"}
    words = set(log.read_text().split())
    assert {"vm-0", "vm-1"} < words and len(words) == 4, "each load is a module of its own"


def test_a_preload_that_raises_is_named():
    with pytest.raises(LaunchError, match="a nanny preload failed: KeyError: 'scheduler'"):
        RigWorker(preload_nanny=["raise KeyError('scheduler')"], host="127.0.0.1")
