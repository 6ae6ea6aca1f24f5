"""A fork of the template must be as good as a fresh process."""

import os
import random
import sys
import tempfile

import dask.config
import pytest
from distributed import Environ, UploadDirectory
from distributed.diagnostics.plugin import InstallPlugin
from support.clusters import events, on, on_each, running, workers
from support.processes import titled, wait_until
from support.simulator import current_uuid, simulated


def at_exec(name):
    with open("/proc/self/environ") as file:
        return dict(entry.split("=", 1) for entry in file.read().split("\0") if entry).get(name)


def test_importing_is_lazy_and_the_caller_is_left_as_it_was(commands):
    source = """
        import copy, ctypes, os, sys
        import dask_rig, dask_rig.cli, psutil
        assert not {"dask", "distributed", "numpy", "pynvml", "rich"} & set(sys.modules)
        assert not psutil.Process().children()

        environ = dict(os.environ)
        from dask_rig import LocalRigCluster
        (spare,) = psutil.Process().children()
        import dask.config
        config = copy.deepcopy(dask.config.config)
        with LocalRigCluster(1, dashboard_address=None, env={"A": "b"}, config={"x.y": 1}):
            assert psutil.Process().children() == [spare]
            assert dict(os.environ) == environ and dask.config.config == config
            is_subreaper = ctypes.c_int(7)
            ctypes.CDLL(None).prctl(37, ctypes.byref(is_subreaper), 0, 0, 0)
            assert is_subreaper.value == 0
        assert not psutil.Process().children()
    """
    assert commands.script(source) == ""


def test_a_refusal_discards_the_early_template(commands):
    source = """
        import psutil
        from dask_rig import LocalRigCluster, OptionError
        try:
            LocalRigCluster(n_workers=10**6)
        except OptionError:
            print(psutil.Process().children())
    """
    assert commands.script(source).strip() == "[]"


def test_random_state_differs_between_workers_and_lives():
    def draws():
        import multiprocessing

        import numpy
        import torch

        key = bytes(multiprocessing.current_process().authkey)
        return [random.random(), numpy.random.random(), torch.rand(1).item(), key]

    with running(n_workers=2, pre_import="torch, numpy.random, pandas") as (_, client):
        (template,) = titled("dask-rig template")
        assert any("libtorch" in mapped.path for mapped in template.memory_maps())
        assert template.num_threads() == 1
        seen = list(on_each(client, draws).values())
        client.restart()
        seen += on_each(client, draws).values()
        assert [len(set(kind)) for kind in zip(*seen, strict=True)] == [4] * 4
        # Hashes, though, must agree, or workers would partition data differently.
        assert len(set(on_each(client, hash, "text").values())) == 1
        assert not events(client, "template-unsafe")


def test_each_fork_gets_the_launchers_present_state(tmp_path, monkeypatch):
    def state():
        import late_module

        found = os.getcwd(), os.environ["LATE"], tempfile.gettempdir(), late_module.VALUE
        return *found, dask.config.get("custom.key"), dask.config.get("custom.own")

    with dask.config.set({"custom.key": "kept"}):
        context = running(n_workers=1, config={"custom.own": 5})
        _, client = context.__enter__()
    try:
        template = titled("dask-rig template")
        (tmp_path / "late_module.py").write_text("VALUE = 42")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("LATE", "yes")
        monkeypatch.setenv("TMPDIR", str(tmp_path))
        client.restart()
        assert on(client, "cpu0", state) == (str(tmp_path), "yes", str(tmp_path), 42, "kept", 5)
        assert titled("dask-rig template") == template
    finally:
        context.__exit__(None, None, None)


def test_variables_that_count_at_exec_get_their_own_template():
    unlike = [{"env": {"OMP_NUM_THREADS": 2, "OPENBLAS_NUM_THREADS": 2}}, {}, {"env": {"A": "b"}}]
    with running(workers=unlike) as (_, client):
        assert on_each(client, at_exec, "OMP_NUM_THREADS") == {
            "cpu0": "2",
            "cpu1": "1",
            "cpu2": "1",
        }
        assert set(on_each(client, at_exec, "MALLOC_TRIM_THRESHOLD_").values()) == {"65536"}
        assert set(on_each(client, os.getenv, "RAPIDS_NO_INITIALIZE").values()) == {"1"}
        assert len(titled("dask-rig template")) == 2
        assert not events(client, "template-unsafe")


def test_plugins_that_restart_workers_take_effect(tmp_path, monkeypatch):
    site, uploaded = tmp_path / "site", tmp_path / "uploaded"
    for folder in (site / "scipy", uploaded):
        folder.mkdir(parents=True)
    # It stands for a shared library, of which pip replaces a part.
    (site / "scipy" / "__init__.py").write_text("from scipy.part import VERSION")
    (site / "scipy" / "part.py").write_text("VERSION = 1")
    (uploaded / "uploaded_module.py").write_text("VALUE = 'uploaded'")
    monkeypatch.syspath_prepend(site)

    def read(module, name):
        return getattr(__import__(module), name)

    options = {"pre_import": "scipy", "local_directory": tmp_path}
    with running(n_workers=2, **options) as (_, client):
        client.register_plugin(Environ({"MALLOC_ARENA_MAX": 3, "PLAIN": "x"}))
        assert set(on_each(client, at_exec, "MALLOC_ARENA_MAX").values()) == {"3"}
        assert set(on_each(client, os.getenv, "PLAIN").values()) == {"x"}

        def install():
            (site / "scipy" / "part.py").write_text("VERSION = 22")

        client.register_plugin(InstallPlugin(install, restart_workers=True))
        assert set(on_each(client, read, "scipy", "VERSION").values()) == {22}

        client.register_plugin(UploadDirectory(uploaded, restart_workers=True, update_path=True))
        assert set(on_each(client, read, "uploaded_module", "VALUE").values()) == {"uploaded"}

        (site / "scipy" / "__init__.py").write_text("VERSION = 'upgraded by hand'")
        client.restart()
        assert set(on_each(client, read, "scipy", "VERSION").values()) == {"upgraded by hand"}
        wait_until(lambda: len(titled("dask-rig template")) == 1)


def test_only_known_libraries_are_shared(commands):
    commands.write(
        "own_module.py", "import os; PID, MASK = os.getpid(), os.environ['CUDA_VISIBLE_DEVICES']"
    )
    source = """
        import os, sys, dask.bag
        from support.clusters import on_each, running

        def look():
            module = sys.modules["own_module"]
            return module.MASK, module.PID == os.getpid(), "dask.bag" in sys.modules

        with running(pre_import="own_module") as (cluster, client):
            print(sorted(on_each(client, look).values()))
    """
    output = commands.script(source, env=simulated(commands.folder, "two"))
    assert output.strip() == "[('0', True, True), ('1', True, True)]"


@pytest.mark.sim("two")
@pytest.mark.parametrize(
    ("on_import", "reason"),
    [
        ("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)", "initialised CUDA"),
        ("import pynvml; pynvml.nvmlInit()", "initialised NVML"),
        ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", "threads"),
    ],
)
def test_an_unsafe_template_falls_back_to_exec(tmp_path, monkeypatch, caplog, on_import, reason):
    (tmp_path / "scipy.py").write_text(on_import)
    monkeypatch.syspath_prepend(tmp_path)
    with running(pre_import="scipy") as (_, client):
        assert len(set(on_each(client, current_uuid).values())) == 2
        assert on_each(client, at_exec, "CUDA_VISIBLE_DEVICES") == {"gpu0": "0", "gpu1": "1"}
    assert caplog.text.count(reason) == 1


def test_spawn_execs_each_worker():
    with running(n_workers=1, multiprocessing_method="spawn", env={"OWN": "x"}) as (_, client):
        assert on(client, "cpu0", at_exec, "OWN") == "x"
        assert not on(client, "cpu0", lambda: hasattr(sys.modules["__main__"], "__file__"))
        assert len(titled("dask-rig worker [cpu0]")) == 1
        client.restart()
        assert list(workers(client)) == ["cpu0"]


def test_exit_handlers_run_and_output_is_flushed(commands):
    source = """
        import atexit
        from support.clusters import on, running

        with running(n_workers=1) as (cluster, client):
            on(client, "cpu0", lambda: atexit.register(print, "goodbye", end="") and None)
    """
    assert commands.script(source) == "goodbye"
