"""What a worker can inherit from the template, it does not do after the fork."""

import asyncio
import os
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


def test_a_restart_returns_without_waiting_for_dasks_next_look(monkeypatch):
    class SlowLooks:
        """Stands in for asyncio in Dask's scheduler module."""

        def __getattr__(self, name):
            return getattr(asyncio, name)

        def sleep(self, seconds):
            return asyncio.sleep(3600 if seconds == 0.2 else seconds)

    with running(n_workers=2) as (_, client):
        before = client.run(os.getpid)
        monkeypatch.setattr("distributed.scheduler.asyncio", SlowLooks())
        client.restart(timeout=60)
        after = client.run(os.getpid)
    assert len(after) == 2 and set(after.values()).isdisjoint(before.values())


def test_a_restart_says_when_workers_do_not_return():
    with (
        running(n_workers=1, nanny=False) as (_, client),
        pytest.raises(TimeoutError, match="1 of 1 workers have not returned"),
    ):
        client.restart(timeout=1)
