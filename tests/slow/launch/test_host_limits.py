"""Limits of the host: deep folders, open files, the template's queue, and being killed."""

import asyncio
import contextlib
import os
import signal
import socket
import sys

import psutil
import pytest
from support.clusters import on, running, wait_replaced, workers
from support.processes import RIG, titled, wait_gone

from dask_rig import LocalRigCluster, OptionError, RigWorker
from dask_rig.launch import prestart
from dask_rig.process.templates import TemplatePool, TemplateSpec


def dig():
    from distributed import get_worker

    os.chdir(scratch := get_worker().local_directory)
    for _ in range(1200):
        os.mkdir("deeper")
        os.chdir("deeper")
    os.chdir("/")
    return os.getpid(), scratch


def test_a_worker_with_deep_scratch_and_an_odd_name_is_replaced(tmp_path, caplog, monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    name = "a\x1b[2J"
    with running(workers=[{"name": name}], local_directory=tmp_path) as (_, client):
        assert on(client, name, os.getenv, "NUMBA_NUM_THREADS") == "1"
        address, (pid, scratch) = workers(client)[name]["address"], on(client, name, dig)
        os.kill(pid, signal.SIGKILL)
        wait_replaced(client, name, address)
        assert not os.path.exists(scratch)
        _, scratch = on(client, name, dig)
    assert not os.path.exists(scratch)
    assert any(r"worker a\x1b[2J was killed" in line for line in caplog.messages)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"local_directory": "/folder" * 580}, "local_directory of at most"),
        ({"processes": False}, "processes=False.*distributed.LocalCluster"),
        ({"processes": 4}, "give n_workers"),
        ({"protocol": "inproc"}, "distributed.LocalCluster"),
        ({"host": "inproc://"}, "distributed.LocalCluster"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(given, complaint):
    with pytest.raises(OptionError, match=complaint):
        LocalRigCluster(1, dashboard_address=None, **given)


def test_a_scheduler_in_threads_is_refused():
    with pytest.raises(OptionError, match=r"distributed\.LocalCluster"):
        RigWorker("inproc://127.0.0.1/1/1")


def test_few_open_files_are_raised_or_refused(commands):
    output = commands.script("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (16, 64))
        from dask_rig import LocalRigCluster, OptionError
        from distributed import Client

        try:
            LocalRigCluster(8, dashboard_address=None)
        except OptionError as error:
            print(error)
        with LocalRigCluster(2, dashboard_address=None) as cluster, Client(cluster) as client:
            print(client.submit(resource.getrlimit, resource.RLIMIT_NOFILE).result(30))
    """)
    assert "only 64 files" in output and "ulimit -Hn" in output and "(64, 64)" in output


def test_no_request_to_fork_is_dropped_while_the_template_is_busy():
    async def main():
        pool = TemplatePool(prestart.start_template, None, print)
        template = pool.acquire("test", TemplateSpec(frozenset(), (), imports=False))
        await template.wait_ready()
        (process,) = titled("dask-rig template")
        # Each keeper takes one order, which is empty, and exits.
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.sendall(bytes(8 * 501))
            process.suspend()
            descriptors = contextlib.nullcontext([theirs.fileno()] * 3)
            forks = asyncio.gather(*(template.fork(descriptors) for _ in range(500)))
            await asyncio.wait([forks], timeout=0.1)
            template.dismiss()
            process.resume()
            await asyncio.wait_for(asyncio.gather(forks, template.ended), 60)
            assert len(theirs.recv(8 * 501)) == 8
        await pool.close()

    asyncio.run(main())


@pytest.mark.parametrize("watcher_survives", [True, False])
def test_keys_do_not_outlive_a_killed_client(commands, tmp_path, watcher_survives):
    from distributed import Security

    from dask_rig.network.keys import KeyFiles

    source = """
        import pathlib, time
        from dask_rig.network.secret_paths import private_folder

        folder = private_folder(pathlib.Path("keys").absolute())
        print("made", flush=True)
        time.sleep(60)
    """
    client = commands.start(sys.executable, commands.write("client.py", source))
    client.wait_for("made")
    (theirs,), (watcher,) = (tmp_path / "keys").iterdir(), psutil.Process(client.pid).children()
    in_memory = Security(tls_ca_file="one line\nand another", require_encryption=False)
    KeyFiles(in_memory, theirs.parent).remove()
    assert list(theirs.parent.iterdir()) == [theirs]
    if not watcher_survives:
        watcher.kill()
    os.killpg(client.pid, signal.SIGKILL)
    client.wait(10)
    wait_gone([watcher], 10)
    assert theirs.exists() != watcher_survives
    KeyFiles(in_memory, theirs.parent).remove()
    assert not list(theirs.parent.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        [*RIG, "run", "script.py"],
        [sys.executable, "-m", "dask_cuda.cli", "--scheduler-file", "scheduler.json"],
    ],
)
def test_a_malformed_config_file_gets_one_line(commands, command):
    commands.write("script.py", "")
    path = commands.write("dask.yaml", "rig:\n  env: [unclosed\n  name: x\n")
    process = commands.start(*command, env={**os.environ, "DASK_CONFIG": str(path)})
    assert process.wait(60) == 2
    (line,) = process.output.splitlines()
    assert str(path) in line and "line 3" in line
