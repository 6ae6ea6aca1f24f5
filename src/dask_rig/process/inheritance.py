"""Making a fork of the template look like a process that the launcher had just started."""

import contextlib
import importlib
import os
import sys
import tempfile
import time
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Inheritance:
    environ: dict[str, str] = field(repr=False)
    sys_path: list[str]
    argv: list[str]
    directory: str | None
    cpus: tuple[int, ...]
    umask: int | None

    @classmethod
    def of_this_process(cls, environ: dict[str, str], cpus: tuple[int, ...]) -> "Inheritance":
        try:
            directory = os.getcwd()
        except FileNotFoundError:
            directory = None
        # os.umask can only be read by changing it, which other threads would see.
        with open("/proc/self/status") as status:
            umask = next((int(line[6:], 8) for line in status if line.startswith("Umask:")), None)
        return cls(environ, list(map(str, sys.path)), list(sys.argv), directory, cpus, umask)

    def adopt(self, set_by_imports: dict[str, str]) -> None:
        os.environ.clear()
        os.environ.update({**set_by_imports, **self.environ})
        sys.path[:] = self.sys_path
        sys.argv[:] = self.argv
        if self.directory is not None:
            os.chdir(self.directory)
        if self.umask is not None:
            os.umask(self.umask)
        # The grant may have shrunk since it was probed; then we stay where we are.
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, self.cpus)
        # These cache what they read from the environment or the disk.
        tempfile.tempdir = None
        time.tzset()
        importlib.invalidate_caches()


def renew_random_state() -> None:
    """Of the shared libraries, only `random` reseeds itself in a fork."""
    import multiprocessing

    multiprocessing.current_process().authkey = os.urandom(32)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
