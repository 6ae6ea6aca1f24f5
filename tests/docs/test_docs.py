"""The manual's snippets run, and its links lead somewhere. docs/contributing.md has the tags."""

import json
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from support.simulator import simulated

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "dropin/README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
FENCE = re.compile(r"^```(\w*) ?(.*)\n((?s:.*?))^```$", re.MULTILINE)
ON_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}

# What the snippets call the user's own files.
OWN_FILES = {
    "script.py": "from distributed import Client\nassert Client().submit(abs, -3).result() == 3",
    "train.py": "import os\nassert int(os.environ['RANK']) < int(os.environ['WORLD_SIZE'])",
    "hosts.txt": "alpha\nbeta",
}


class Snippet(NamedTuple):
    place: str
    language: str
    tags: list[str]
    text: str
    files: dict[str, str]


def snippets(*languages):
    found = []
    for page in PAGES:
        source = page.read_text()
        files = {
            tag.removeprefix("file="): text
            for _, tag, text in FENCE.findall(source)
            if tag.startswith("file=")
        }
        for fence in FENCE.finditer(source):
            line = source.count("\n", 0, fence.start()) + 1
            place = f"{page.relative_to(ROOT)}:{line}"
            if fence[1] in languages and not re.search(r"\b(notest|file=)", fence[2]):
                found.append(Snippet(place, fence[1], fence[2].split(), fence[3], files))
    assert found, languages
    return pytest.mark.parametrize("snippet", found, ids=[each.place for each in found])


@pytest.fixture
def environ(snippet, request, tmp_path, commands):
    """A user's shell, on the site that the snippet's tags ask for."""
    for name, text in (OWN_FILES | snippet.files).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        commands.write(name, text)
    variables = {}
    for tag in snippet.tags:
        kind, _, value = tag.partition("=")
        match kind:
            case "sim":
                variables |= simulated(tmp_path, value)
            case "clone":
                (tmp_path / "tests").symlink_to(ROOT / "tests")
            case "slurm":
                request.getfixturevalue("slurm")
            case "ssh":
                (tmp_path / ".ssh").mkdir()
                config = request.getfixturevalue("sshd").config("alpha", "beta")
                (tmp_path / ".ssh/config").symlink_to(config)
            case "scheduler":
                address = request.getfixturevalue("scheduler").scheduler.address
                commands.write("scheduler.json", json.dumps({"address": address}))
                variables["SCHEDULER"] = address
            case _:
                pytest.fail(f"unknown tag {tag!r}")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return {**os.environ, **variables, "HOME": str(tmp_path), "PATH": path}


@snippets("python")
def test_python(snippet, environ, commands):
    across_hosts = r"\b((?:SLURM|SSH)Cluster\(.*?)\)"
    source = re.sub(across_hosts, rf"\1, scheduler_options={ON_LOOPBACK})", snippet.text)
    assert "Traceback" not in commands.script(source, env=environ)


@snippets("sh")
def test_shell(snippet, environ, commands):
    text = snippet.text.replace("dask-rig run ", "dask-rig run --host 127.0.0.1 ")
    text = text.replace("dask-rig submit ", "dask-rig submit --set host=127.0.0.1 ")
    text = text.replace("tcp://scheduler:8786", '"$SCHEDULER"')
    script = commands.write("snippet.sh", text.replace("#!/bin/bash", "#!/bin/bash -e"))
    if "#SBATCH" in text:
        command = ["sbatch", "--wait", "--output", commands.folder / "job.txt", script]
    else:
        command = ["bash", "-e", script]
    process = commands.start(*command, env=environ)
    status = process.wait(150)
    said = process.output + "".join(map(Path.read_text, commands.folder.glob("job.txt")))
    assert (status, "Traceback" in said) == (0, False), said
    assert "dask-rig submit" not in text or "night: finished" in said, said


@snippets("yaml")
def test_config(snippet, environ, commands):
    config = commands.write("rig.yaml", snippet.text)
    plans = [
        commands.rig("plan", "--machine", "eight-gpus", "--json", env=environ | variables)
        for variables in ({}, {"DASK_CONFIG": str(config)})
    ]
    assert [done.returncode for done in plans] == [0, 0], plans[1].stderr
    assert plans[0].stdout != plans[1].stdout


@snippets("json")
def test_machine_description(snippet, commands):
    done = commands.rig("plan", "--machine", commands.write("node.json", snippet.text))
    assert done.returncode == 0, done.stderr


def prose_of(page):
    return FENCE.sub("", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=[str(page.relative_to(ROOT)) for page in PAGES])
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/(\S+)\)", prose_of(PAGES[0]), re.MULTILINE))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}
