"""The table of patches, and the function that applies one."""

import re
import runpy
import types

import pytest
from distributed import SpecCluster
from distributed.core import ConnectionPool
from distributed.deploy import Cluster
from support import ROOT

from dask_rig import LocalRigCluster
from dask_rig._upstream import patches
from dask_rig._upstream.departed_peers import dial_briefly
from dask_rig._upstream.patches import Has, Patch, Uses
from dask_rig.doctor.dask_version import check_patches
from dask_rig.errors import LaunchError
from dask_rig.import_hooks import when_imported


@pytest.fixture(autouse=True)
def errors_are_forgotten(monkeypatch):
    monkeypatch.setattr(patches, "_errors", {})


def row(purpose, *checks):
    return Patch("worker", "`thing`", "Because.", purpose, checks)


def doubled(usual):
    return lambda: 2 * usual()


@pytest.mark.parametrize("name", patches.table())
def test_each_check_passes_with_the_installed_libraries(name):
    assert patches.failure_of(patches.table()[name]) is None


def test_attributes_and_items_are_wrapped():
    owner, handlers = types.SimpleNamespace(one=lambda: 1), {"task-one": lambda: 1}
    fine = row("correctness", Has("shutil:copy", "src dst"), Uses("shutil:copy", "copyfile"))
    assert patches.apply(fine, owner, one=doubled)
    assert patches.apply(fine, handlers, **{"task-one": doubled})
    assert (owner.one(), handlers["task-one"]()) == (2, 2)


def test_a_module_is_not_wrapped_twice_by_one_patch():
    module = types.ModuleType("module")
    module.one = lambda: 1
    for _ in range(3):
        patches.apply(row("speed"), module, one=doubled)
    assert module.one() == 2


FAILING = [
    (Has("shutil:gone"), "shutil:gone is missing"),
    (Has("no_such_module:name"), "no_such_module:name is missing"),
    (Has("shutil:copy", "src target"), "shutil:copy does not take target"),
    (Uses("shutil:copy", "copyfile rmtree"), "shutil:copy does not use rmtree"),
]


@pytest.mark.parametrize(("check", "cause"), FAILING)
def test_a_failed_check_is_an_error_for_correctness_and_switches_off_for_speed(check, cause):
    owner = types.SimpleNamespace(one=lambda: 1)
    with pytest.raises(LaunchError, match=rf"{cause}.*; .*distributed 2026\.7\.1 to 20"):
        patches.apply(row("correctness", check), owner, one=doubled)
    assert not patches.apply(row("speed", check), owner, one=doubled)
    assert owner.one() == 1


def test_nothing_is_replaced_if_one_of_the_targets_is_gone():
    handlers = {"one": lambda: 1}
    assert not patches.apply(row("speed"), handlers, one=doubled, two=doubled)
    with pytest.raises(LaunchError, match="there is no two"):
        patches.apply(row("correctness"), handlers, one=doubled, two=doubled)
    assert handlers.keys() == {"one"}
    assert handlers["one"]() == 1


def test_a_newer_dask_stops_the_start_or_loses_a_patch_and_doctor_says_which(monkeypatch):
    assert [finding.level for finding in check_patches()] == ["ok"]
    # The other checks keep their results, since this process may have applied their patches.
    for name in ("CLUSTER_RECONCILING", "DEPARTED_PEERS"):
        monkeypatch.setattr(patches, name, getattr(patches, name)._replace(reason="Unchecked."))
    monkeypatch.delattr(SpecCluster, "_update_worker_status")
    monkeypatch.setattr(Cluster, "_update_worker_status", lambda self, change: None)
    monkeypatch.setattr(ConnectionPool, "remove", lambda self, address: None)
    needed, for_speed = check_patches()
    assert needed.level == "problem" and "_update_worker_status does not take op" in needed.message
    assert for_speed.level == "warning" and "for speed, and is switched off" in for_speed.message
    pool = ConnectionPool()
    dial_briefly(pool)
    assert pool.connect.__func__ is ConnectionPool.connect
    with pytest.raises(LaunchError, match="versions that it is tested with: distributed"):
        LocalRigCluster(0, gpus="none", host="127.0.0.1", dashboard_address=None)


def test_a_needed_patch_that_failed_during_an_import_stops_the_start():
    when_imported("shutil", lambda: patches.apply(row("correctness", Has("shutil:gone"))))
    with pytest.raises(LaunchError, match="shutil:gone is missing"):
        LocalRigCluster(0, gpus="none", host="127.0.0.1", dashboard_address=None)


def test_every_patch_is_applied_somewhere_and_is_in_the_docs():
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    assert set(re.findall(r"\bpatches\.([A-Z_]{2,})\b", source)) == set(patches.table())
    generator = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    page = generator["CHANGES"].read_text()
    assert generator["changes"]() == page, "run `make docs`"
    assert all(patch.reason in page for patch in patches.table().values())


def test_a_patch_of_an_optional_package_is_checked_only_where_that_is_installed():
    broken = row("correctness", Has("shutil:gone"))
    assert patches.failure_of(broken._replace(needs=("shutil",)))
    assert not patches.failure_of(broken._replace(needs=("no_such_package",)))
