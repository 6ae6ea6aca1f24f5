"""Which of a project's files are sent or copied."""

import os
import subprocess
import sys
import time

import pytest

from dask_rig.errors import name_the_host
from dask_rig.project import sources
from dask_rig.project.sharing import _Folder
from dask_rig.project.snapshot import take_snapshot
from dask_rig.project.sources import TooLargeError, read_sources


def make(root, *names, text=""):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_only_source_is_read(tmp_path):
    wanted = ["main.py", "pkg/__init__.py", "pkg/kernel.cu", "src/spaced/module.py"]
    make(tmp_path, *wanted, "my-tools/tool.py", "ext/__init__.py", "ext/_c.cpython-311-x86_64.so")
    make(tmp_path, ".env", "pkg/.env", "pkg/key.pem", "id_rsa", "pkg/token.json", "data/a.csv")
    make(tmp_path, "env/pyvenv.cfg", "env/lib/x.py", ".hidden/x.py", "dask_rig/__init__.py")
    (tmp_path / "disguised.py").symlink_to("id_rsa")
    (tmp_path / "pkg/loop").symlink_to("..")
    os.mkfifo(tmp_path / "pipe.py")
    assert list(read_sources(tmp_path, modules_only=True)) == wanted
    others = {"my-tools/tool.py", "ext/__init__.py", "dask_rig/__init__.py"}
    assert read_sources(tmp_path).keys() == {*wanted, *others}


def test_ignore_files_mean_what_they_do_to_git(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    names = ["a.py", "local_x.py", "local_kept.py", "build/b.py", "top.py", "mine.py", "odd .py"]
    make(tmp_path, *(f"{folder}{name}" for folder in ("", "app/", "app/sub/") for name in names))
    rules = (
        "\ufefflocal_*.py\r\n!local_kept.py\r\n# a.py\r\nbuild/\r\n!build/b.py\r\n/top.py\r\n!\r\n"
    )
    (tmp_path / ".gitignore").write_bytes(rules.encode())
    make(tmp_path, "app/sub/.gitignore", text="!local_x.py\nodd\\ .py\n")
    make(tmp_path, ".git/info/exclude", text="mine.py\n")
    for root in (tmp_path, tmp_path / "app"):
        command = ["git", "ls-files", "-z", "--others", "--exclude-standard", "*.py"]
        listed = subprocess.check_output(command, cwd=root, text=True).split("\0")[:-1]
        assert sorted(read_sources(root)) == sorted(listed)


def test_a_home_is_not_a_project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    make(tmp_path, ".git/HEAD", "helper.py", "pkg/__init__.py", "other/main.py", "other/util.py")
    assert list(read_sources(tmp_path)) == ["helper.py", "pkg/__init__.py"]
    make(tmp_path, ".gitignore", text="*")
    assert {"main.py", "util.py"} < take_snapshot(tmp_path / "other/main.py").files.keys()


def test_much_source_is_refused_and_much_data_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_MAX_ENTRIES", 700)
    make(tmp_path, "main.py", *(f"images/{n}.jpg" for n in range(1000)))
    assert list(read_sources(tmp_path)) == ["main.py"]
    make(tmp_path, "generated/table.py")
    os.truncate(tmp_path / "generated/table.py", 2**40)
    with pytest.raises(TooLargeError, match=r"over 32 MiB of source; .* \.gitignore"):
        read_sources(tmp_path)
    make(tmp_path, ".rigignore", text="generated")
    assert list(read_sources(tmp_path)) == ["main.py"]


def test_a_snapshot_copies_source_links_data_and_leaves_keys(tmp_path, monkeypatch):
    project, copy = tmp_path / "project", tmp_path / "copy"
    make(project, "pyproject.toml", "jobs/go.py", "src/pkg/__init__.py", "src/pkg/vocab.txt")
    make(project, ".env", "jobs/prod.env", "src/pkg/tls.key", "id_ed25519", "credentials.json")
    make(project, "data/a.csv", "jobs/local.py")
    make(project, ".gitignore", text="local.py")
    monkeypatch.setattr(sys, "path", ["bin", str(project / "src"), str(tmp_path), *sys.path])
    snapshot = take_snapshot(project / "jobs/go.py")
    snapshot.save(copy)
    make(project, "src/pkg/__init__.py", "src/pkg/vocab.txt", text="edited")
    assert (snapshot.script, snapshot.import_roots) == ("jobs/go.py", ["src"])
    assert (copy / "src/pkg/__init__.py").read_text() == ""
    assert (copy / "src/pkg/vocab.txt").read_text() == "edited"
    assert {str(p.relative_to(copy)) for p in copy.rglob("*") if p.is_symlink()} == {
        *(".gitignore", "data", "jobs/local.py", "pyproject.toml", "src/pkg/vocab.txt")
    }
    assert list(read_sources(copy)) == ["jobs/go.py", "src/pkg/__init__.py"]


def test_a_shared_folder_is_told_from_an_older_checkout(tmp_path):
    make(tmp_path, "a.py", "b.py", text="old")
    before, after = time.time() - 60, time.time() + 60

    def is_here(read_at, **files):
        contents = {f"{name}.py": text.encode() for name, text in files.items()}
        return _Folder(str(tmp_path), contents, read_at).is_on_this_host()

    assert is_here(after, a="old", b="old")
    assert not is_here(after, a="old", b="new") and not is_here(after, a="old", c="new")
    # The user has edited or removed a file since the cluster started.
    assert is_here(before, a="old", b="older") and is_here(before, a="old", c="removed")
    assert not is_here(before, c="another project")


def test_a_missing_module_is_placed_once_even_as_a_cause():
    error = RuntimeError("the step failed")
    error.__cause__ = cause = ModuleNotFoundError("No module named 'x'", name="x")
    assert name_the_host(error) and not name_the_host(error)
    assert str(cause).startswith("No module named 'x' on the host ") and cause.name == "x"
    assert str(cause).count(sys.executable) == 1
