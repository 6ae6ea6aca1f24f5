"""The `shared_sim` marker: a module's tests run in one process, on one simulated machine.

A process stays on the first machine that it sees, so they cannot run in pytest's own. Unlike
those marked `sim`, they pay once for imports, and for the clusters of a `machine_fixture`.
"""

import functools
import os
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe

import pytest
from _pytest.runner import runtestprotocol

from support import ROOT
from support.simulator import simulated

_CONNECTION = "RIG_TESTS_CONNECTION"
_TEST_SECONDS, _EXIT_SECONDS = 170, 60


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "shared_sim(machine, *flags, **env): as sim, with one process for the module"
    )


def machine_fixture(function):
    """A generator that is set up once, in the process that runs the module's tests."""

    @functools.wraps(function)
    def set_up():
        yield from function() if _CONNECTION in os.environ else [None]

    return pytest.fixture(set_up, scope="module")


@pytest.fixture(scope="module", autouse=True)
def machine_process(request, tmp_path_factory):
    marker = request.node.get_closest_marker("shared_sim")
    if marker is None or _CONNECTION in os.environ or "RIG_TESTS_ON_SIMULATOR" in os.environ:
        yield None
        return
    scratch, (ours, theirs) = tmp_path_factory.mktemp("machine"), Pipe()
    env = simulated(scratch, *marker.args, **marker.kwargs)
    env.update({_CONNECTION: str(theirs.fileno()), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    command += ["--basetemp", scratch / "inner", request.path]
    with theirs, open(scratch / "log", "w") as log:
        output = {"stdout": log, "stderr": log}
        process = subprocess.Popen(command, env=env, cwd=ROOT, pass_fds=[theirs.fileno()], **output)
    yield ours, process, scratch / "log"
    ours.close()
    try:
        process.wait(_EXIT_SECONDS)
    finally:
        process.kill()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    shared = pyfuncitem.funcargs.get("machine_process")
    if shared is None or pyfuncitem.get_closest_marker("sim"):
        return None
    connection, process, log = shared
    try:
        connection.send(pyfuncitem.name)
        if not connection.poll(_TEST_SECONDS):
            process.kill()
            raise TimeoutError
        outcome, text = connection.recv()
    except (OSError, EOFError) as error:
        outcome, text = "failed", f"the module's process gave {error!r}\n{log.read_text()}"
    if outcome == "skipped":
        pytest.skip(text)
    if outcome == "failed":
        pytest.fail(text, pytrace=False)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """In the module's process: run each test that is asked for."""
    if _CONNECTION not in os.environ:
        return None
    connection = Connection(int(os.environ[_CONNECTION]))
    os.set_inheritable(connection.fileno(), False)
    items = {item.name: item for item in session.items}
    while True:
        try:
            item = items[connection.recv()]
        except EOFError:
            return True
        # With its module as the next, only the test's own fixtures are torn down.
        reports = runtestprotocol(item, nextitem=item.parent)
        worst = next((report for report in reports if not report.passed), reports[0])
        output = "".join(f"\n--- {title} ---\n{text}" for title, text in worst.sections)
        connection.send((worst.outcome, worst.longreprtext + output))
