"""A run's folder, as an earlier release may have left it, and what is concluded from one."""

import dataclasses
import json
import shutil

import pytest
from click.testing import CliRunner
from support import ROOT

import dask_rig
from dask_rig.cli import main
from dask_rig.detached import endings
from dask_rig.runs import folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_RIG_RUNS", str(tmp_path))
    return folder.Run(shutil.copytree(ROOT / "tests/data/run-v1", tmp_path / "night"))


def rig(command, status=0):
    done = CliRunner().invoke(main, command, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def test_a_stored_version_1_run_opens_whole(run):
    records = {"run": run.description, "outcome": run.outcome()}
    for attempt in run.attempts():
        records[f"attempt-{attempt.number}"] = attempt
        records[f"job-{attempt.number}"] = run.submission(attempt.number)
    assert len(records) == 6
    for name, record in records.items():
        assert dataclasses.asdict(record).items() >= run.read(name).items()

    status = rig("status night")
    assert status.startswith("night: finished at ") and "job 78 reached its walltime" in status
    assert "Wrote:      /home/user/work/out: 1,350 rows in 135 of 135" in status
    assert "workers with 1 GPU on 1 host" in status
    assert rig(f"status {run.attempts()[0].worker_jobs[0]}") == rig("status 78.server") == status
    assert [(r["name"], r["state"]) for r in json.loads(rig("list --json"))] == [
        ("night", "finished")
    ]
    assert rig("logs night --follow") == run.output.read_text()
    assert rig("cancel nihgt", 1).endswith("did you mean 'night'?\n")
    with pytest.raises(dask_rig.RunError, match=r"has ended \(finished\)"):
        dask_rig.connect(78)
    assert run.conclude("cancelled").state == "finished"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2}', "has version 2, and"),
        ('{"version": 1}', "incomplete"),
        ("", "cannot read"),
    ],
)
def test_a_run_that_cannot_be_read_says_so_and_hides_no_other(run, text, message):
    other = shutil.copytree(run.path, run.path.with_name("other"))
    (other / "run.json").write_text(text)
    assert message in rig("status other", 1)
    assert "night" in rig("list")


@pytest.mark.parametrize(
    ("fields", "is_requeued", "ending", "goes_on"),
    [
        ({"seen": 990}, False, "out of time", True),
        ({"signal": "SIGUSR1"}, False, "pre-empted", True),
        ({}, True, "pre-empted", True),
        ({"cause": "node failure"}, False, "failed", True),
        ({"signal": "SIGTERM"}, False, "cancelled", False),
        ({}, False, "failed", False),
        ({"seen": 990, "number": 9}, False, "out of time", False),
    ],
)
def test_only_what_is_no_fault_of_the_script_is_resubmitted(
    run, fields, is_requeued, ending, goes_on
):
    midway = {"started": 0, "seen": 500, "deadline": 1000, "signal": None, "cause": None}
    attempt = dataclasses.replace(run.attempts()[0], **midway | fields)
    cause = endings.cause_of(attempt, None, is_requeued, "")
    assert endings.ending_of(run.description, attempt, cause)[0] == ending
    assert endings.goes_on(run.description, attempt, cause) == goes_on
