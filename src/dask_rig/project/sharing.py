"""Making a program's own modules importable in its scheduler, and in every worker that joins.

Ranks and other children of a worker inherit its `sys.path`.
"""

import asyncio
import contextlib
import hashlib
import importlib
import os
import pickle
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Scheduler, Worker, WorkerPlugin

from dask_rig import extension
from dask_rig._upstream.distributed import SchedulerRpc
from dask_rig.errors import OptionError, RigWarning
from dask_rig.project.roots import import_roots
from dask_rig.project.sources import read_sources

_NAME = "dask-rig-project"
_SHARING_SECONDS = 300.0


@dataclass(frozen=True)
class _Folder:
    """One entry of the program's `sys.path`."""

    path: str
    files: dict[str, bytes]
    read_at: float

    def is_on_this_host(self) -> bool:
        """Through a shared disk, where data files lie beside it. An older checkout is not it."""
        missing = []
        for name, content in self.files.items():
            try:
                path = Path(self.path, name)
                if not self._is_edited(path) and path.read_bytes() != content:
                    return False
            except OSError:
                missing.append(path)
        if missing and len(missing) == len(self.files):
            return False
        # Removing a file changes its folder.
        kept = (next(filter(os.path.isdir, path.parents)) for path in missing)
        return os.path.isdir(self.path) and all(map(self._is_edited, kept))

    def _is_edited(self, path: Path) -> bool:
        return path.stat().st_mtime > self.read_at

    def unpack(self, parent: str) -> str:
        target = tempfile.mkdtemp(prefix="project-", dir=parent)
        for name, content in self.files.items():
            Path(target, name).parent.mkdir(parents=True, exist_ok=True)
            Path(target, name).write_bytes(content)
        return target


class _Project(WorkerPlugin):
    def __init__(self) -> None:
        self._sender, self._folders = _this_process(), list[_Folder]()
        for root in import_roots():
            read_at, files = time.time(), {}
            try:
                files = read_sources(root, modules_only=True)
            except OptionError as error:
                text = f"{error}. Its modules will import only on hosts that share this disk"
                warnings.warn(text, RigWarning, stacklevel=1)
            self._folders.append(_Folder(str(root), files, read_at))
        contents = [(folder.path, folder.files) for folder in self._folders]
        self.digest = hashlib.sha256(repr(contents).encode()).hexdigest()

    def setup(self, worker: Worker) -> None:
        """It does not yield, so that no task or later plugin can come first."""
        self.install(lambda: worker.local_directory)

    def install(self, scratch: Callable[[], str]) -> None:
        if self._sender == _this_process():
            return
        paths = [
            folder.path if is_here else folder.unpack(scratch())
            for folder in self._folders
            if (is_here := folder.is_on_this_host()) or folder.files
        ]
        sys.path[:] = [*paths, *(entry for entry in sys.path if entry not in paths)]
        importlib.invalidate_caches()


def _this_process() -> tuple[str, int, str]:
    return socket.gethostname(), os.getpid(), repr(sys.orig_argv)


class ProjectModules(extension.Part):
    """The scheduler imports them too, since it unpickles each graph."""

    name = _NAME

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._digest, self._scratch = "", contextlib.ExitStack()

    def handlers(self) -> Mapping[str, Callable[..., Any]]:
        return {"rig_share_project": self._share}

    async def _share(self, pickled: bytes) -> None:
        project: _Project = pickle.loads(pickled)
        if project.digest != self._digest:
            project.install(self._new_folder)
            self._digest = project.digest
            await self.scheduler.register_worker_plugin(
                None, bytes(pickled), _NAME, idempotent=False
            )

    def _new_folder(self) -> str:
        return self._scratch.enter_context(tempfile.TemporaryDirectory(prefix="dask-rig-"))

    async def close(self) -> None:
        self._scratch.close()


async def share(scheduler: SchedulerRpc) -> None:
    """Through an rpc. The files are read now, and workers that join later get the same."""
    pickled = pickle.dumps(await asyncio.to_thread(_Project))
    async with asyncio.timeout(_SHARING_SECONDS):
        await extension.ensure_installed(scheduler, ProjectModules)
        await scheduler.rig_share_project(pickled=pickled)
