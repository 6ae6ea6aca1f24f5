"""The progress bar of `write`, in a real terminal and in a real Jupyter kernel."""

import os
import pty
import select
import subprocess
import sys
import termios

import pytest
from support.processes import wait_until

# Its last partition waits until the test has seen the others in the bar.
PROGRAM = """
import os, time
import dask, dask.bag as db
from distributed import Client
from dask_rig import write

def last_waits(number):
    while number == 3 and not os.path.exists("seen"):
        time.sleep(0.05)
    return number

settings = dict(processes=False, threads_per_worker=2, protocol="tcp", host="127.0.0.1")
with Client(dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False}, **settings):
    write(db.range(4, 4).map(last_waits), "[red]<b>out")
print("its own line")
"""
SUMMARY = "4 rows in 4 of 4 partitions"


def test_in_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 300))
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "300", "PYTHONIOENCODING": "utf-8"}
    settings = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": theirs, "cwd": tmp_path}
    drawn = bytearray()

    def screen():
        while select.select([ours], [], [], 0)[0]:
            drawn.extend(os.read(ours, 65536))
        return drawn.decode(errors="replace")

    with subprocess.Popen([sys.executable, "-c", PROGRAM], env=env, **settings) as process:
        try:
            wait_until(lambda: "3 of 4" in screen() or process.poll() is not None, 120, screen)
            assert "[red]<b>out: 3 of 4 partitions" in screen()
            (tmp_path / "seen").touch()
            wait_until(lambda: screen() and process.poll() is not None, 120, screen)
            during, _, after = screen().rpartition("\x1b[2K")
            assert (process.returncode, process.stdout.read()) == (0, b"its own line\n")
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert "━" in during and "rows/s" in during and " left" in during
    # The cursor is back, and the summary has taken the bar's place.
    assert "\x1b[?25h" in during and SUMMARY in after and "━" not in after


def test_in_a_jupyter_kernel(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import start_new_kernel

    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    shown = []

    def note(message):
        if message["msg_type"] in ("display_data", "update_display_data"):
            shown.append(message["content"])
            if "3 of 4" in message["content"]["data"]["text/plain"]:
                (tmp_path / "seen").touch()

    manager, kernel = start_new_kernel(startup_timeout=120, cwd=str(tmp_path))
    try:
        reply = kernel.execute_interactive(PROGRAM, output_hook=note, timeout=120)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert len({each["transient"]["display_id"] for each in shown}) == 1
    bars = [each["data"].get("text/html", "") for each in shown]
    assert any('<progress value="3" max="4">' in bar and "&lt;b&gt;out" in bar for bar in bars)
    assert SUMMARY in shown[-1]["data"]["text/plain"] and not bars[-1]
