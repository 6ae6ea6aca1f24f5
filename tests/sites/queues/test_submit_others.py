"""`dask-rig submit` on a real Grid Engine and a real HTCondor."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet
import pytest
from submitted import Login
from test_grid_engine import grid_engine  # noqa: F401
from test_htcondor import AS_NOBODY, pool  # noqa: F401

pytestmark = pytest.mark.timeout(600)

# In each attempt but the last, only a further quarter of the rows gets through.
PIPELINE = """
    import dask.dataframe as dd, pandas as pd
    from dask_rig import map_batches, write
    from distributed import Client
    from myproj.steps import double

    with open("attempts", "a") as attempts:
        attempts.write("x")
    with Client():
        table = dd.from_pandas(pd.DataFrame({"n": range(400)}), npartitions=8)
        write(map_batches(table, double, on="cpu", meta={"twice": "int64"}), "out")
"""
STEPS = """
    import os, time

    def double(batch):
        if batch.n.max() >= 100 * len(open("attempts").read()):
            time.sleep(600)
        return {"twice": 2 * batch.n}
"""


def test_a_pipeline_outlives_three_walltimes_on_grid_engine(grid_engine, tmp_path):  # noqa: F811
    environ = os.environ | grid_engine
    login = Login(tmp_path, sys.executable, environ, ["qstat"], scheduler="sge", nthreads=8)
    login.write("project/pipeline.py", PIPELINE)
    login.write("project/myproj/steps.py", STEPS)
    assert "no queue 'night.q'" in login.submit("night", "--queue", "night.q", status=2)
    flags = ["--resubmit", 12, "--driver", "walltime=00:00:25"]
    login.submit("night", *flags, script=["project/pipeline.py"])
    assert login.wait_ended("night")["state"] == "finished", login.output("night")
    twice = pyarrow.parquet.read_table(tmp_path / "out")["twice"].to_pylist()
    assert sorted(twice) == list(range(0, 800, 2))
    status = json.loads(login.rig("status", "night", "--json"))
    assert [each["cause"] for each in status["attempts"][:3]] == ["out of time"] * 3
    assert status["writes"][0]["resumed"] > 0
    assert "400 rows in " in login.rig("status", "night")


def test_an_evicted_driver_is_replaced_only_as_often_as_asked_on_htcondor(pool):  # noqa: F811
    folder, python, variables, _ = pool
    home = Path(tempfile.mkdtemp(dir=folder))
    shutil.chown(home, "nobody")
    environ = os.environ | variables | {"PYTHONPATH": "", "HOME": str(home)}
    listing = ["condor_q", "-af", "ClusterId"]
    login = Login(home, python, environ, listing, AS_NOBODY, scheduler="htcondor", disk="100MB")
    login.submit("night", "--resubmit", 1, "--driver", "disk=100MB")
    first = login.wait_started("night")
    assert login.rig("status", first["job_id"].partition(".")[0]).startswith("night: running")
    assert "$c" not in login.shell("condor_q", "-long")
    # HTCondor starts an evicted job again by itself, which must not run the script.
    login.shell("condor_vacate_job", first["job_id"])
    login.shell("condor_vacate_job", "-fast", login.wait_started("night", times=2)["job_id"])
    outcome = login.wait_ended("night")
    assert outcome["state"] == "pre-empted" and "no resubmission is left" in outcome["reason"]
    assert login.output("night").count("found as-submitted") == 2
