"""What a worker can inherit from the template, it does not do after the fork."""

import subprocess
import sys

import pytest
from support.clusters import running

TEMPLATE = """
import sys
import dask_rig.process.template_main
from dask_rig._upstream import patches
from dask_rig.worker.warm_up import warm_up
warm_up()
print(patches.failure_of.cache_info().currsize, *sys.modules)
"""
NOT_FOR_WORKERS = {"launch", "deploy", "monitor", "pipeline", "scaling", "doctor", "cli"}


@pytest.mark.sim("one")
def test_a_worker_imports_and_checks_nothing_after_the_fork():
    def state():
        import sys

        checked = sys.modules["dask_rig._upstream.patches"].failure_of.cache_info().currsize
        return checked, list(sys.modules)

    checked, *inherited = subprocess.check_output(
        [sys.executable, "-c", TEMPLATE], text=True
    ).split()
    assert not {f"dask_rig.{package}" for package in NOT_FOR_WORKERS}.intersection(inherited)
    with running(cpu_workers=1) as (_, client):
        states = list(client.run(state).values())
    assert len(states) == 2
    for now_checked, modules in states:
        # The template also has the array libraries that this process has imported.
        new = set(modules).difference(inherited)
        assert {name for name in new if name.startswith(("dask_rig", "distributed"))} == set()
        assert now_checked == int(checked)
