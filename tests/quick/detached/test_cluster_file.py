"""From a cluster file and flags to the settings of a submitted run."""

import re

import pytest
from click.testing import CliRunner
from support import ROOT

from dask_rig.cli import submit
from dask_rig.detached.cluster_file import read_cluster_file
from dask_rig.detached.settings import Settings, settings_from
from dask_rig.jobqueue.queues.slurm import _seconds_of

STORED = (ROOT / "tests/data/cluster-v1.yaml").read_text("utf-8")
HEAD = "version: 1\nscheduler: slurm\n"
SIZE = f"{HEAD}cores: 2\nmemory: 4GB\n"
ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_version_1_file_opens_whole(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text(STORED, encoding, newline="\r\n")
    pools = {
        "gpu": {"queue": "gpu", "gpus_per_job": 2, "cores": 8, "memory": "64GB", "max_jobs": 4},
        "cpu": {"queue": "2024", "cores": 32, "memory": "64GB", "min_jobs": 1, "max_jobs": 1},
    }
    cluster = {
        "account": "0123",
        "walltime": "12:00:00",
        "job_script_prologue": ["module load café"],
        "pools": pools,
    }
    driver = {"queue": "long", "memory": "16GB"}
    settings = settings_from(read_cluster_file(tmp_path / "c.yaml"), {}, {})
    assert settings == Settings("slurm", cluster, driver, 300)


def test_flags_replace_the_file_even_in_its_pool():
    file = {
        "scheduler": "pbs",
        "pools": {"a": {"cores": 2, "min_jobs": "3"}},
        "driver": {"cores": 1},
    }
    found = settings_from(file, {"scheduler": "SGE", "cores": 4}, {"cores": 8})
    pools = {"a": {"min_jobs": 3, "max_jobs": 3}}
    assert found == Settings("sge", {"cores": 4, "pools": pools}, {"cores": 8}, 60)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", "", "is not a cluster file"),
        ("cores: 2", "", "has no version"),
        ("version: 2", "", "has version 2, and this dask-rig reads 1"),
        (f"{HEAD}pools:\n\tgpu: {{}}", "", "line 4: YAML allows no tab"),
        ("version:\xa01\ncores: 2", "", "line 2: .* no-break spaces"),
        (f"{SIZE}max_jobs: 1\nmax-jobs: 2", "", "line 6: max_jobs is given twice"),
        (f"{HEAD}a: !!python/name:os.system", "", "line 3: could not determine a constructor"),
        (HEAD + ALIASES, "", "aliases stand for too much"),
        (HEAD + "#" * 2**18, "", "over 256 KiB"),
        ("version: 1\nscheduler: slrum", "", "did you mean 'slurm'"),
        (f"{HEAD}pools: {{gpu: {{cores:2}}}}", "", "put a space after the colon"),
        (f"{HEAD}pools: [gpu]", "", "should give each pool a name"),
        (f"{SIZE}pools: {{a: , b: }}", "--queue x", "several pools; give it in the file"),
        (f"{HEAD}cores: 2", "", "missing its memory"),
        (f"{SIZE}partition: a", "", "cannot have partition; write queue"),
        (f"{SIZE}gpus: 2", "", "write gpus_per_job"),
        (f"{SIZE}queue: [a, b]", "", "give one piece of text"),
        (f"{SIZE}pools: {{a: {{memroy: 1GB}}}}", "", "in the pool a: .* 'memory'"),
        (f"{SIZE}scheduler_options: 5", "", "takes a mapping"),
        (SIZE, "--name ../up", "bad name"),
        (SIZE, "script.py", "--cluster would go to the script"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_slip_gets_one_error_and_leaves_nothing(tmp_path, monkeypatch, text, flags, message):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "DASK_RIG_RUNS", "PATH"):
        monkeypatch.setenv(name, str(tmp_path / name))
    (tmp_path / "c.yaml").write_text(text, "utf-8")
    (tmp_path / "script.py").touch()
    done = CliRunner().invoke(submit.main, f"{flags} --cluster c.yaml script.py")
    assert done.exit_code == 2 and re.fullmatch(f"Error: .*{message}.*\n", done.output), done.output
    assert not (tmp_path / "DASK_RIG_RUNS").exists()


def test_slurms_ways_to_write_a_time():
    hours = {"90": 1.5, "90:00": 1.5, "1:30:00": 1.5, "1-2": 26, "1-2:30": 26.5, "1-00:30:00": 24.5}
    assert {text: _seconds_of(text) / 3600 for text in hours} == hours
    assert _seconds_of("infinite") == _seconds_of("0") == float("inf")
