"""Starting commands, and waiting for things."""

import os
import socket
import subprocess
import sys
import textwrap
import time

import psutil

# A shell starts background jobs with SIGINT ignored, and that is inherited.
_WITH_DEFAULT_SIGNALS = ["env", "--default-signal=INT,HUP"]
RIG = [sys.executable, "-m", "dask_rig"]


def wait_until(condition, seconds=30, describe=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"not so after {seconds} s: {describe()}"
        time.sleep(0.02)
    return outcome


def is_running(process):
    """An orphan's zombie is for init to reap, which a container's may never do."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_gone(processes, seconds=3):
    def alive():
        return [process for process in processes if is_running(process)]

    wait_until(lambda: not alive(), seconds, alive)


def titled(prefix, under=None):
    found = []
    for process in psutil.Process(under).children(recursive=True):
        try:
            if " ".join(process.cmdline()).startswith(prefix):
                found.append(process)
        except psutil.Error:
            pass
    return found


def free_ports(count):
    """The first of that many in a row. Below the ephemeral range, and apart per process."""
    for first in range(12000 + os.getpid() % 180 * 100, 32000, count):
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    raise AssertionError("no free ports")


class Started(subprocess.Popen):
    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, text, seconds=60):
        def seen():
            ended = self.poll() is not None
            assert text in self.output or not ended, self.output
            return text in self.output

        wait_until(seen, seconds, lambda: self.output)


class Commands:
    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for process in self._started:
            process.kill()
            process.wait(10)

    def start(self, *command, env=None):
        log = self.folder / f"output-{len(self._started)}.txt"
        with log.open("w") as file:
            process = Started(
                [*_WITH_DEFAULT_SIGNALS, *map(str, command)],
                env=env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        process.log = log
        self._started.append(process)
        return process

    def worker(self, *arguments, env=None):
        return self.start(*RIG, "worker", "--no-dashboard", *arguments, env=env)

    def rig(self, *arguments, env=None):
        """Runs to its end."""
        command = [*RIG, *map(str, arguments)]
        settings = {"capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(command, env=env, cwd=self.folder, **settings)

    def write(self, name, source):
        path = self.folder / name
        path.write_text(textwrap.dedent(source))
        return path

    def script(self, source, *arguments, env=None):
        """Runs to its end, which must be a good one, and returns its output."""
        process = self.start(sys.executable, self.write("script.py", source), *arguments, env=env)
        assert process.wait(150) == 0, process.output
        # Where RMM is installed, workers say that it cannot run on the simulator.
        lines = process.output.splitlines(keepends=True)
        return "".join(line for line in lines if "could not set up rmm" not in line)
