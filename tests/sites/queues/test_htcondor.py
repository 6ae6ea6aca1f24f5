"""HTCondorCluster on a real HTCondor, as the user nobody, with simulated GPUs inside the jobs."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from queue_life import Site, places_in, told
from support import ROOT
from support.labs import lab_running, simulated_host, unpacked, uuid_on
from support.processes import Commands, free_ports

pytestmark = pytest.mark.timeout(600)

AS_NOBODY = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]


def needed_by(name, extra=""):
    for requirement in map(Requirement, metadata.requires(name) or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            yield metadata.distribution(requirement.name).name
            yield from needed_by(requirement.name)


def copy_of_python(folder):
    """With dask-rig and what it needs, since any of ours may lie where only root can read."""
    library = Path(sysconfig.get_path("stdlib"))
    unneeded = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc")
    shutil.copytree(library, folder / "lib" / library.name, ignore=unneeded)
    for shared in library.parent.glob("libpython3*.so*"):
        shutil.copy(shared, folder / "lib")
    packages = folder / "lib" / library.name / "site-packages"
    for own in ("src/dask_rig", "tests/support"):
        shutil.copytree(ROOT / own, packages / Path(own).name)
    # The tests' tasks ask the driver through cuda-bindings.
    names = {*needed_by("dask-rig", "jobqueue"), "cuda-bindings", *needed_by("cuda-bindings")}
    for needed in map(metadata.distribution, names):
        for file in needed.files:
            if not {"..", "tests"} & set(file.parts) and file.locate().exists():
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file.locate(), packages / file)
    (folder / "bin").mkdir()
    return shutil.copy(os.path.realpath(sys.executable), folder / "bin" / "python")


@pytest.fixture(scope="module")
def pool():
    """Its folder, its Python, and the variables for its user and for jobs."""
    unpacked("htcondor")
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory(prefix="condor-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        python = copy_of_python(folder / "python")
        machine = simulated_host(folder, "m")
        driver = shutil.copytree(machine["LD_LIBRARY_PATH"].split(":")[0], folder / "driver")
        machine["LD_LIBRARY_PATH"] = f"{driver}:{folder}/python/lib"
        subprocess.run(["chown", "-R", "nobody", *folder.iterdir()], check=True)
        gpus = " ".join(uuid_on("m", index)[:12] for index in range(4))
        settings = {"CONDOR_LAB_PORT": free_ports(1), "CONDOR_LAB_GPUS": gpus}
        with lab_running("condor-lab", folder, **settings) as variables:
            yield folder, python, variables | {"LD_LIBRARY_PATH": f"{folder}/python/lib"}, machine


@pytest.fixture
def run(pool):
    folder, python, variables, machine = pool
    home = Path(tempfile.mkdtemp(dir=folder))
    shutil.chown(home, "nobody")
    both = {"PYTHONPATH": "", "HOME": str(home)}

    def run(story, directives, prologue=(), **options):
        exports = [f"export {name}={value}" for name, value in (machine | both).items()]
        options.update(job_script_prologue=[*exports, *prologue], job_extra_directives=directives)
        listing = ["condor_q", "-af", "ClusterId"]
        options, details = {"disk": "100MB", **options}, ["condor_q", "-long"]
        described = Site("HTCondorCluster", options, ["condor_rm"], listing, "no match", details)
        env = os.environ | variables | both
        return told(commands, [*AS_NOBODY, python], story, described, env)

    with Commands(home) as commands:
        yield run


def test_placement_scaling_and_a_lost_job_with_no_shared_disk(run, pool):
    directives = {"should_transfer_files": "YES"}
    output = run("scaling", directives, cores=2, gpus_per_job=2, gpu_type="Simulated GPU")
    places = places_in(output)
    assert [found[:2] for found in places] == sorted([uuid_on("m", n), 2**30] for n in range(4))
    assert all(key.startswith(f"{pool[0]}/var/execute/") for _, _, key in places)


def test_pools_follow_a_pipeline_with_no_shared_disk(run):
    pools = {"gpu": {"gpus_per_job": 1}, "cpu": {}}
    run("pools", {"should_transfer_files": "YES"}, pools=pools, max_jobs=2)


def test_results_outlive_the_walltime(run):
    run("walltime", {"allowed_execute_duration": 45}, renew_ahead="1m")


def test_a_job_that_fails_at_once_says_why(run):
    output = run("failure", {}, prologue=["echo no such module >&2", "exit 3"])
    assert "raised job" in output and "no such module" in output


def test_a_job_whose_id_was_lost_is_found_and_its_ad_has_no_secret(run):
    run("lost_answer", {"should_transfer_files": "YES"})
