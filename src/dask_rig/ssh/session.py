"""One process on one host, for as long as we stay connected to it."""

import asyncio
import collections
import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import asyncssh
from distributed.deploy.spec import ProcessInterface

from dask_rig.background import Background
from dask_rig.options.command_line import pack
from dask_rig.process import ssh_session
from dask_rig.scaling.backend import tail
from dask_rig.ssh.command import command_for
from dask_rig.ssh.connections import Connector
from dask_rig.ssh.hosts import Host

_COMMAND_SECONDS, _EXIT_SECONDS = 30.0, 10.0
_KEPT_LINES = 10_000


class Session(ProcessInterface):
    """Runs `dask_rig.cli.ssh_host` with these settings."""

    def __init__(self, connector: Connector, host: Host, settings: Mapping[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.host = host
        self.connection: Any = None
        self._connector, self._settings = connector, settings
        self._process: Any = None
        self._lines: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
        self._is_echoing = self._has_greeted = False
        self._tasks: list[asyncio.Future[None]] = []
        self._background = Background(f"the connection to {host.label}")

    async def start(self) -> None:
        self.connection = await self._connector.connect(self.host)
        command, script = command_for(self.host, "dask_rig.cli.ssh_host")
        settings = {"stderr": asyncssh.STDOUT, "errors": "replace", "request_pty": False}
        async with asyncio.timeout(_COMMAND_SECONDS):
            self._process = await self.connection.create_process(command, **settings)
        work = self._read_output(), self._send_input(script)
        self._tasks = list(map(self._background.start, work))
        await super().start()  # type: ignore[no-untyped-call]

    async def _send_input(self, script: str) -> None:
        with contextlib.suppress(OSError, asyncssh.Error):
            self._process.stdin.write(script + pack(self._settings))
            while True:
                self._process.stdin.write("\n")
                await asyncio.sleep(ssh_session.BEAT_SECONDS)

    async def _read_output(self) -> None:
        with contextlib.suppress(OSError, asyncssh.Error):
            while line := await self._process.stdout.readline():
                self._on_line(line.rstrip("\r\n"))
            await self._process.wait_closed()

    def _on_line(self, line: str) -> None:
        if not self._has_greeted and line.endswith(ssh_session.GREETING):
            self._has_greeted = True
            return
        self._lines.append(line)
        if self._is_echoing:
            self.echo()

    def echo(self) -> None:
        """Print its output from now on. Until then it is kept, to explain a failure."""
        self._is_echoing = True
        while self._lines:
            print(f"[{self.host.label}] {self._lines.popleft()}", file=sys.stderr)

    @property
    def ending(self) -> str | None:
        """How it ended, if it has."""
        if not self._tasks or not self._tasks[0].done():
            return None
        code = self._process.returncode
        return "the connection dropped" if code is None else f"exit status {code}"

    def explain(self) -> str:
        output = "\n".join(self._lines)
        if self._process.returncode and not self._has_greeted:
            fix = "Correct the prologue, or give" if self.host.prologue else "Give"
            output += f"\n{fix} a remote_python (--remote-python) that has dask-rig installed."
        return tail("its output", output)

    async def close(self) -> None:
        if self._tasks:
            self._tasks[1].cancel()
            with contextlib.suppress(OSError, asyncssh.Error):
                self._process.stdin.write_eof()
            await asyncio.wait(self._tasks, timeout=_EXIT_SECONDS)
            self._background.cancel()
        if self.connection is not None:
            self.connection.close()
        await super().close()  # type: ignore[no-untyped-call]
