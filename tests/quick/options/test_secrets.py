"""A token among the options shows in no repr, message or job script."""

import traceback

import dask.config
import pytest
from support.leaks import assert_hidden, files_open_to_others, new_secret
from support.queues import described

from dask_rig import OptionError, Options, jobqueue
from dask_rig.options import resolve
from dask_rig.ssh import SSHCluster, read_hostfile
from dask_rig.ssh.hosts import parse_hosts

SECRET = new_secret()
HOLDERS = {
    "env": {"TOKEN": SECRET},
    "workers": [{"env": {"TOKEN": SECRET}}],
    "config": {"storage.token": SECRET},
    "preload": f"import hub; hub.login({SECRET!r})",
    "preload_argv": ["--token", SECRET],
    "preload_nanny": f"https://example.invalid/setup.py?key={SECRET}",
    "worker_kwargs": {"startup_information": {"token": SECRET}},
}


def test_reprs():
    options = Options(**HOLDERS, security={"tls_worker_key": SECRET})
    hosts = parse_hosts([{"host": "a", **HOLDERS}], {"password": SECRET}, None, f"T={SECRET}")
    assert_hidden(SECRET, options, hosts)
    assert options.env == {"TOKEN": SECRET}


@pytest.mark.parametrize(
    "given",
    [
        {"env": {"TOKEN": SECRET, "CUDA_VISIBLE_DEVICES": "0"}},
        {"env": {"TOKEN": f"{SECRET}\0"}},
        {"env": {f"TOKEN={SECRET}": ""}},
        {"env": ["TOKEN", SECRET]},
        {"env": SECRET},
        {"env": {"TOKEN": SECRET}, "ENV": {"TOKEN": "other"}},
        {"workers": f'[{{"env": {{"TOKEN": "{SECRET}"}}]'},
        {"workers": {"env": SECRET}},
        {"config": [SECRET]},
    ],
)
def test_errors(given):
    for attempt in (lambda: resolve(given), lambda: SSHCluster("a", **given)):
        with pytest.raises(OptionError) as caught:
            attempt()
        assert_hidden(SECRET, *traceback.format_exception(caught.value))


def test_errors_in_files(tmp_path):
    for section in ([SECRET], {"env": [SECRET]}):
        with dask.config.set(rig=section), pytest.raises(OptionError) as caught:
            resolve({})
        assert_hidden(SECRET, caught.value)
    (tmp_path / "hosts").write_text(f"a env=AUTH=Bearer {SECRET}")
    with pytest.raises(OptionError, match="line 1: word 3 should look like option=value"):
        read_hostfile(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("cls", "nodes"),
    [
        *((jobqueue.SLURMCluster, n) for n in (1, 2)),
        *((jobqueue.PBSCluster, n) for n in (1, 2)),
        *((jobqueue.LSFCluster, n) for n in (1, 2)),
        (jobqueue.SGECluster, 1),
        (jobqueue.HTCondorCluster, 1),
    ],
)
def test_job_scripts(tmp_path, cls, nodes):
    usual = {"nodes_per_job": nodes, "shared_temp_directory": str(tmp_path)}
    clusters = [
        described(cls, **usual, **{name: value})
        for name, value in HOLDERS.items()
        if name != "preload_argv"
    ]
    flags = ["--env", f"TOKEN={SECRET}", "--preload", "setup", "--token", SECRET]
    clusters.append(described(cls, **usual, worker_extra_args=flags))
    with dask.config.set({"rig.env.TOKEN": SECRET}):
        clusters.append(described(cls, **usual))
    for cluster in clusters:
        assert "--options-file" in cluster.job_script()
        assert_hidden(SECRET, cluster.job_script(), repr(cluster))
    assert not list(tmp_path.iterdir())


def test_a_prologue_is_only_in_a_script_that_others_cannot_read(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    usual = {"job_script_prologue": [f"export T={SECRET}"], "shared_temp_directory": str(tmp_path)}
    assert_hidden(SECRET, described(jobqueue.HTCondorCluster, **usual).job_script())
    cluster = described(jobqueue.PBSCluster, nodes_per_job=2, **usual)
    assert cluster.job_script().count(SECRET) == 1
    with cluster._make_job().job_file() as path, open(path) as file:
        assert f"\nexport T={SECRET}\n" in file.read()
        assert_hidden(SECRET, files_open_to_others(tmp_path))
