"""Fixtures, the `sim` and `gpu` markers, and the check that no test leaves a process behind."""

import functools
import gc
import os
import re
import subprocess
import sys

import psutil
import pytest
from support import ROOT
from support.processes import Commands, wait_until
from support.simulator import simulated

INNER_RUN = "RIG_TESTS_ON_SIMULATOR"

# So that the suite runs from the source tree, child processes included.
PATHS = [str(ROOT / name) for name in ("src", "dropin/src", "tests", "examples")]
PATHS += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
# Child processes cache their bytecode and buffer their output, as they do for most users.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.pop("PYTHONUNBUFFERED", None)
# No test may look for a cloud's metadata, or use its user's account.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")

pytest_plugins = ["support.labs", "support.stores"]


def pytest_collection_finish():
    """Every full garbage collection would otherwise walk all that the test files import."""
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A process stays on the first machine that it sees, so a `sim` test gets its own."""
    marker = pyfuncitem.get_closest_marker("sim")
    if marker is None or INNER_RUN in os.environ:
        return None
    scratch = pyfuncitem.funcargs["tmp_path"]
    env = simulated(scratch, *marker.args, **marker.kwargs)
    env.update({INNER_RUN: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    flags = ["-q", "-p", "no:cacheprovider", "--basetemp", scratch / "inner", "--tb=short"]
    flags += ["--simulated-cuda"] * pyfuncitem.config.option.simulated_cuda
    command = [sys.executable, "-m", "pytest", *flags, pyfuncitem.nodeid]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=120)
    if not done.returncode and "1 skipped" in done.stdout:
        pytest.skip(done.stdout.partition("SKIPPED")[2].splitlines()[0])
    if done.returncode or "1 passed" not in done.stdout:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
    return True


@functools.cache
def has_real_gpu():
    from dask_rig import probe

    return "GPUSIM_STATE" not in os.environ and bool(probe().gpus)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # With the test's own folder, since its functions reach workers by name.
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*PATHS, str(item.path.parent)]))
    _preload_only_what_its_module_imports(item.path)
    if not item.get_closest_marker("gpu"):
        return
    if not item.config.option.simulated_cuda:
        if not has_real_gpu():
            pytest.skip("needs a real NVIDIA GPU")
    elif item.get_closest_marker("kernels"):
        pytest.skip("needs a real NVIDIA GPU, not the simulator")
    else:
        item.add_marker(pytest.mark.sim("two", "--memory", "2GiB"))


def _preload_only_what_its_module_imports(path):
    """Workers start with the libraries that their program has imported, and pytest is one program.

    Each cluster would otherwise take seconds, and hundreds of MiB, for what other tests import.
    """
    from dask_rig.launch import prestart

    named = re.findall(r"^(?:import|from) ([\w.]+)", path.read_text(), re.MULTILINE)
    own = tuple(name for name in prestart.SHAREABLE if name in (*named, "numpy"))
    prestart.imported_here = lambda: tuple(name for name in own if name in sys.modules)


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail any test that skips, but for real-GPU tests"
    )
    parser.addoption(
        "--simulated-cuda",
        action="store_true",
        help="run the gpu tests on the simulator; start pytest under tests/gpusim-runtime",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = item.get_closest_marker("kernels" if item.config.option.simulated_cuda else "gpu")
    if report.skipped and item.config.option.no_skips and not may_skip:
        report.outcome, report.longrepr = (
            "failed",
            f"only real-GPU tests may skip: {report.longrepr}",
        )
    return report


def pytest_ignore_collect(collection_path, config):
    """A GPU host need not have what the other tests import."""
    if config.option.markexpr.split()[:1] == ["gpu"] and collection_path.name.startswith("test_"):
        return collection_path.parent.name != "gpu" or None
    return None


@pytest.fixture(autouse=True)
def no_process_is_left(tmp_path):
    def ours():
        found = psutil.Process().children(recursive=True)
        return {p for p in found if not _is_resource_tracker(p)}

    before = ours()
    yield
    from dask_rig.launch import prestart

    prestart.discard_spare()
    wait_until(lambda: not _strays(ours(), before), 5, lambda: _strays(ours(), before))


def _strays(now, before):
    """A shared cluster's own processes may have been replaced by others under them."""
    roots = {p.pid for p in before}
    strays = []
    for process in now - before:
        try:
            if not roots & {parent.pid for parent in process.parents()}:
                strays.append(process.cmdline())
        except psutil.ZombieProcess:
            strays.append(f"zombie {process.pid}")
        except psutil.NoSuchProcess:
            pass
    return strays


def _is_resource_tracker(process):
    try:
        return "resource_tracker" in " ".join(process.cmdline())
    except psutil.Error:
        return False


@pytest.fixture(autouse=True, scope="session")
def own_runs(tmp_path_factory):
    """So that the tests' clusters stay out of their user's `dask-rig list`."""
    os.environ["DASK_RIG_RUNS"] = str(tmp_path_factory.mktemp("runs"))


@pytest.fixture
def commands(tmp_path):
    """Starts commands and scripts, and ends whichever are still running."""
    with Commands(tmp_path) as started:
        yield started


@pytest.fixture
def scheduler():
    """A client of a scheduler that has no workers."""
    from distributed import Client, LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with (
        LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **settings) as cluster,
        Client(cluster) as client,
    ):
        yield client
